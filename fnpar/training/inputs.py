"""Checks and conversions of the trees that users put into a `TrainState`."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar._errors import UsageError
from fnpar._trees import PyTree, is_per_replica, named_leaves
from fnpar.cluster import agreement
from fnpar.training.layout import Layout, place

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float, complex)


class InitialValues(NamedTuple):
    params: PyTree
    """None if they come from a function."""
    model_state: PyTree
    extras: PyTree
    seed: Any


def initial_values(
    params: Any, model_state: PyTree, extras: PyTree, seed: int, layout: Layout | None
) -> InitialValues:
    """The arrays that a state is built from, placed on the layout's mesh if there is one."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise UsageError(f"seed={seed!r} must be a whole number from 0 to 2**64 - 1.")
    key_data = np.array(divmod(int(seed), 2**32), np.uint32)
    values = InitialValues(None if _is_function(params) else params, model_state, extras, key_data)
    require_arrays(values, "")
    return jax.tree.map(lambda x: place(x, layout.replicated), values) if layout else values


def initial_params(params: Any, values: InitialValues) -> PyTree:
    if _is_function(params):
        params = params(jax.random.wrap_key_data(values.seed, impl="threefry2x32"))
        require_arrays(params, "params")
    else:
        params = values.params
    if any(map(is_per_replica, jax.tree.leaves(params, is_leaf=is_per_replica))):
        raise UsageError("params cannot hold a PerReplica value; keep it in extras.")
    if not jax.tree.leaves(params):
        raise UsageError(f"params={params!r} holds no array to train.")
    for path, leaf in named_leaves(params):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"Parameter {path} is {dtype}, which has no gradient. Keep counters and random "
                "keys in model_state or extras."
            )
    return params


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
    if jax.tree.structure(new) != jax.tree.structure(old):
        before, after = ({path for path, _ in named_leaves(tree)} for tree in (old, new))
        paths = ", ".join(sorted(before ^ after)[:3]) or f"its containers ({type(new).__name__})"
        raise UsageError(f"The step changes the structure of {name}, at {paths}. {remedy}")
    for (path, a), b in zip(named_leaves(new), jax.tree.leaves(old), strict=True):
        a, b = jax.typeof(a), jax.typeof(b)
        same_dtype = not check_dtypes or a.dtype == b.dtype or a.weak_type
        if a.shape != b.shape or not same_dtype:
            raise UsageError(
                f"The step turns {name}{path} from {b.dtype}{list(b.shape)} into "
                f"{a.dtype}{list(a.shape)}. {remedy}"
            )


def strongly_typed(x: Any, dtype: Any = None) -> jax.Array:
    """A weakly typed leaf would turn strong in the first step, and so compile it twice."""
    kind = jax.typeof(x)
    return lax.convert_element_type(x, dtype or kind.dtype) if kind.weak_type else x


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


def require_same_on_all_processes(
    params: PyTree, model_state: PyTree, extras: PyTree, seed: int
) -> None:
    """JAX takes each process's word that its copy of a replicated array is like the others."""
    if jax.process_count() > 1:
        trees = {"parameters": params, "model state": model_state, "extras": extras}
        facts = {f"initial {name}": _digest(tree) for name, tree in trees.items()}
        agreement.require_same({"seed": str(seed), **facts})


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for path, leaf in named_leaves(tree):
        digest.update(f"{path} {leaf.dtype} {leaf.shape}".encode())
        if leaf.is_fully_replicated:
            local = leaf.addressable_data(0)
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(local) if is_key else local).tobytes())
    return digest.hexdigest()[:16]


def _is_function(params: Any) -> bool:
    """An Equinox module is callable too, but it is a pytree of its arrays."""
    is_leaf = jax.tree_util.all_leaves([params])
    return callable(params) and (is_leaf or isinstance(params, jax.tree_util.Partial))
