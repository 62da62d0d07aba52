"""Sums over each of many leaves, in few operations. Compiling takes its time by the operation."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Up to this many values, a copy into a stack takes less time than a kernel of its own.
_SMALL = 4096


def layer_sums(
    terms: Callable[..., Sequence[jax.Array]],
    trees: Sequence[Sequence[jax.Array]],
    marks: Sequence[bool],
    *,
    is_sharded: bool = False,
) -> jax.Array:
    """A row for each of the `terms`, with a column for its sum over each layer.

    `terms` gets a leaf of each of the `trees`, in at least float32. A leaf is one layer, unless it
    is marked as a stack of them. With `is_sharded` it may be in slices, which a copy would gather.
    """
    leaves = list(zip(*trees, strict=True))
    groups: dict[Hashable, list[int]] = {}
    mesh = jax.sharding.get_abstract_mesh()
    is_split = any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
    for i, (own, mark) in enumerate(zip(leaves, marks, strict=True)):
        is_alone = is_sharded or is_split or mark or math.prod(jnp.shape(own[0])) > _SMALL
        groups.setdefault(i if is_alone else tuple(map(jax.typeof, own)), []).append(i)
    sums = [
        _sums(terms, leaves[first], marks[first])
        if not others
        else _sums(terms, [_stacked([x[i] for i in (first, *others)]) for x in trees], True)
        for first, *others in groups.values()
    ]
    counts = [len(own[0]) if mark else 1 for own, mark in zip(leaves, marks, strict=True)]
    order = list(itertools.chain(*groups.values()))
    widest = jnp.result_type(*{x.dtype for x in sums})
    found = lax.concatenate([x.astype(widest) for x in sums], 1)
    if order == sorted(order):
        return found
    return found[:, np.argsort(np.repeat(order, np.take(counts, order)), kind="stable")]


def _stacked(leaves: list[jax.Array]) -> jax.Array:
    if not jnp.ndim(leaves[0]):
        return jnp.stack(leaves)
    return lax.concatenate(leaves, 0).reshape(len(leaves), *leaves[0].shape)


@functools.partial(jax.jit, static_argnums=(0, 2))  # So that leaves of one shape are traced once.
def _sums(
    terms: Callable[..., Sequence[jax.Array]], arrays: Sequence[jax.Array], is_stack: bool
) -> jax.Array:
    values = terms(*(x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in arrays))
    sums = [x.sum(tuple(range(is_stack, x.ndim))) for x in values]
    return jnp.stack(sums).reshape(len(sums), len(arrays[0]) if is_stack else 1)
