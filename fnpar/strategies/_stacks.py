"""Work on each of many leaves, in few operations. Compiling takes its time by the operation."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar.collectives import count_layers, on_cpu, unstack

# Up to this many values, a copy into a stack takes less time than a kernel of its own.
_SMALL = 4096

Leaves = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Small leaves of one type lie in a stack, as a layer each. Any other leaf stays by itself."""

    members: Sequence[Sequence[int]]
    counts: Sequence[int]
    """Each leaf's layers."""

    @classmethod
    def of(cls, trees: Sequence[Leaves], marks: Sequence[bool], *, is_sharded: bool) -> Stacks:
        """With `is_sharded` a leaf may be in slices, which a copy would gather."""
        groups: dict[Hashable, list[int]] = {}
        mesh = jax.sharding.get_abstract_mesh()
        is_split = any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
        for i, (mark, *own) in enumerate(zip(marks, *trees, strict=True)):
            is_alone = is_sharded or is_split or mark or math.prod(jnp.shape(own[0])) > _SMALL
            groups.setdefault(i if is_alone else tuple(map(jax.typeof, own)), []).append(i)
        return cls(list(groups.values()), count_layers(trees[0], marks))

    @property
    def layers(self) -> list[int]:
        return [sum(self.counts[i] for i in stack) for stack in self.members]

    def join(self, leaves: Leaves) -> list[jax.Array]:
        return [_stacked([leaves[i] for i in stack]) for stack in self.members]

    def part(self, stacks: Leaves) -> list[jax.Array]:
        found: dict[int, jax.Array] = {}
        for members, stack in zip(self.members, stacks, strict=True):
            # Or XLA would repeat what makes the stack in the kernel of each leaf.
            parts = unstack(lax.optimization_barrier(stack)) if members[1:] else [stack]
            found.update(zip(members, parts, strict=True))
        return [found[i] for i in range(len(found))]

    def by_leaf(self, columns: jax.Array) -> jax.Array:
        """From a column for each layer in the order of the stacks, to the order of the leaves."""
        return _reordered(columns, self._places)

    def by_stack(self, columns: jax.Array) -> jax.Array:
        return _reordered(columns, np.argsort(self._places))

    @property
    def _places(self) -> Any:
        order = list(itertools.chain(*self.members))
        return np.argsort(np.repeat(order, np.take(self.counts, order)), kind="stable")


def layer_sums(
    terms: Callable[..., Leaves],
    trees: Sequence[Leaves],
    marks: Sequence[bool],
    *,
    is_sharded: bool = False,
) -> jax.Array:
    """A row for each of the `terms`, with a column for its sum over each layer.

    `terms` gets a leaf of each of the `trees`, in at least float32. A leaf is one layer, unless it
    is marked as a stack of them.
    """
    stacks = Stacks.of(trees, marks, is_sharded=is_sharded)
    sums = [
        _sums(terms, arrays, marks[first] or bool(others))
        for (first, *others), *arrays in zip(stacks.members, *map(stacks.join, trees), strict=True)
    ]
    widest = jnp.result_type(*{x.dtype for x in sums})
    return stacks.by_leaf(lax.concatenate([x.astype(widest) for x in sums], 1))


def _stacked(leaves: list[jax.Array]) -> jax.Array:
    if len(leaves) == 1:
        return leaves[0]
    joined = lax.concatenate(leaves, 0) if jnp.ndim(leaves[0]) else jnp.stack(leaves)
    if not on_cpu():  # Or XLA fuses what makes each leaf into a sum, which compiles very slowly.
        joined = lax.optimization_barrier(joined)
    return joined.reshape(len(leaves), *jnp.shape(leaves[0]))


def _reordered(columns: jax.Array, order: Any) -> jax.Array:
    return columns[:, order] if (np.diff(order) < 0).any() else columns


@functools.partial(jax.jit, static_argnums=(0, 2))  # So that leaves of one shape are traced once.
def _sums(terms: Callable[..., Leaves], arrays: Leaves, is_stack: bool) -> jax.Array:
    values = terms(*(x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in arrays))
    sums = [x.sum(tuple(range(is_stack, x.ndim))) for x in values]
    return jnp.stack(sums).reshape(len(sums), len(arrays[0]) if is_stack else 1)
