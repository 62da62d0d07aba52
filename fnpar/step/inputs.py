"""Checks and conversions of the trees that users put into a `TrainState`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, named_leaves

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float, complex)


def require_arrays(tree: PyTree, name: str) -> None:
    for path, leaf in named_leaves(tree):
        if not isinstance(leaf, _ARRAYS) or getattr(leaf, "dtype", None) == np.object_:
            raise TypeError(
                f"{(name + path).lstrip('.')} is a {type(leaf).__name__}, but only arrays and "
                "numbers can be kept on devices. Split the static part of a model off first, with "
                "nnx.split or equinox.partition."
            )


def require_like(new: PyTree, old: PyTree, name: str, *, check_dtypes: bool = True) -> None:
    """A state that changed its form would be compiled for again, and would not restore."""
    remedy = "It must keep the form that it was created with."
    if flatten(new)[1] != flatten(old)[1]:
        before, after = ({path for path, _ in named_leaves(tree)} for tree in (old, new))
        paths = ", ".join(sorted(before ^ after)[:3]) or f"its containers ({type(new).__name__})"
        raise UsageError(f"The structure of {name} changes, at {paths}. {remedy}")
    for (path, a), b in zip(named_leaves(new), jax.tree.leaves(old), strict=True):
        a, b = jax.typeof(a), jax.typeof(b)
        if jnp.issubdtype(a.dtype, jnp.inexact) and not jnp.issubdtype(b.dtype, jnp.inexact):
            raise UsageError(
                f"{name}{path} is {b.dtype}, and would lose the fraction of its new {a.dtype} "
                "value. Create it as a float: 1.0, not 1."
            )
        if a.shape != b.shape or (check_dtypes and a.dtype != b.dtype and not a.weak_type):
            raise UsageError(
                f"{name}{path} turns from {b.dtype}{list(b.shape)} into "
                f"{a.dtype}{list(a.shape)}. {remedy}"
            )


def strongly_typed(x: Any, dtype: Any = None) -> jax.Array:
    """A weakly typed leaf would turn strong in the first step, and so compile it twice."""
    kind = jax.typeof(x)
    return lax.convert_element_type(x, dtype or kind.dtype) if kind.weak_type else x


def bare_shapes(tree: PyTree) -> PyTree:
    """Shapes and dtypes, without shardings."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), tree)


def unshared(new: PyTree, old: PyTree) -> PyTree:
    """`new` with a copy of each array that is not in `old`, so that it is safe to donate."""
    kept = {id(x) for x in jax.tree.leaves(old)}

    def copy(x: Any) -> Any:
        if id(x) in kept:
            kept.remove(id(x))
            return x
        if isinstance(x, jax.Array):
            return jnp.copy(strongly_typed(x))
        return np.asarray(x, jax.typeof(x).dtype) if isinstance(x, int | float) else x

    return jax.tree.map(copy, new)
