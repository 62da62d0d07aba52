"""The random keys in an optimizer's state, which all replicas get alike from its `init`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PyTree
from fnpar.collectives import Axes

UpdateFn = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]


def is_key(path: tuple[Any, ...], x: Any) -> bool:
    """A key of the old style is two plain integers, so it must also be called one."""
    kind = jax.typeof(x)
    if kind.dtype == jnp.uint32 and kind.shape == (2,):
        return bool(re.search("key|rng|seed", jax.tree_util.keystr(path), re.IGNORECASE))
    return jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key)


def with_own_noise(update: UpdateFn, axes: Axes) -> UpdateFn:
    """Folds the replica's index into each key at every step, so copies part after a resize too."""

    def own(path: tuple[Any, ...], x: Any) -> Any:
        if not is_key(path, x):
            return x
        keys = x if x.dtype == jnp.uint32 else x.reshape(-1)
        fold = jax.random.fold_in if x.dtype == jnp.uint32 else _fold_each
        return fold(keys, axes.index()).reshape(x.shape)

    def unless_unused(path: tuple[Any, ...], old: Any, given: Any, new: Any) -> Any:
        return jnp.where((new == given).all(), old, new) if is_key(path, old) else new

    def wrapped(grads: PyTree, old: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        given = jax.tree.map_with_path(own, old)
        updates, new = update(grads, given, params)
        return updates, jax.tree.map_with_path(unless_unused, old, given, new)

    return wrapped if axes.size > 1 else update


def _fold_each(keys: jax.Array, index: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, index)
