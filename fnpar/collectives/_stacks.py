"""Joins small leaves into stacks, so that the work on them does not grow with their number.

To all that follows, a stack is one leaf with a layer for each of them. Leaves of nearly one size
share a stack, filled up with zeros, which change neither a mean nor an Adasum.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar.collectives._buckets import on_cpu

_SMALL_VALUES, _FEW_LEAVES = 1 << 14, 4
# A stack may hold one zero for this many values, and a few more.
_VALUES_A_ZERO, _FREE_ZEROS = 16, 256
# Zeros travel, so those beyond the few are also limited to this share of the whole tree.
_SHARE_OF_ZEROS = 0.01


class _Member(NamedTuple):
    position: int
    shape: tuple[int, ...]
    layers: int

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.layers


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Which leaves lie in which stack. A large leaf is one by itself, and an empty leaf in none."""

    leaves: Sequence[Any]
    members: Sequence[Sequence[_Member]]

    @classmethod
    def of(cls, leaves: Sequence[Any], layers: Sequence[int], most_bytes: int) -> Stacks:
        every = [_Member(i, x.shape, layers[i]) for i, x in enumerate(leaves) if x.size]
        small = [x for x in every if math.prod(x.shape) <= _SMALL_VALUES]
        large = [[x] for x in every if math.prod(x.shape) > _SMALL_VALUES]
        stacks, most_zeros = [], _SHARE_OF_ZEROS * sum(x.size for x in leaves)
        for dtype in dict.fromkeys(leaves[x.position].dtype for x in small):
            alike = [x for x in small if leaves[x.position].dtype == dtype]
            stacks += _by_width(alike, most_bytes // dtype.itemsize, most_zeros)
        return cls(leaves, stacks + large)

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(sum(x.layers for x in stack) for stack in self.members)

    def latest(self, ready: Sequence[int]) -> list[int]:
        """When each stack is ready, from when each leaf is."""
        return [max(ready[x.position] for x in stack) for stack in self.members]

    def join(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """The stacks, flat."""

        def rows(alike: Sequence[_Member], width: int) -> jax.Array:
            parts = [leaves[x.position] for x in alike]
            joined = lax.concatenate(parts, 0) if alike[0].shape else jnp.stack(parts)
            if missing := width - alike[0].width:
                joined = jnp.pad(joined.reshape(-1, alike[0].width), ((0, 0), (0, missing)))
            return joined.reshape(-1)

        return [
            lax.concatenate([rows(alike, stack[0].width) for alike in _by_shape(stack)], 0)
            for stack in self.members
        ]

    def part(self, stacks: Sequence[jax.Array]) -> list[jax.Array]:
        """The leaves again."""
        found: dict[int, jax.Array] = {}
        for members, stack in zip(self.members, stacks, strict=True):
            runs, width = _by_shape(members), members[0].width
            pieces = _split(
                stack.reshape(-1), [len(alike) * alike[0].layers * width for alike in runs]
            )
            for alike, piece in zip(runs, pieces, strict=True):
                shape = alike[0].shape
                if alike[0].width < width:
                    piece = piece.reshape(-1, width)[:, : alike[0].width]
                parts = unstack(piece.reshape(len(alike), *shape))
                found.update(zip((x.position for x in alike), parts, strict=True))
        return [
            found[i] if x.size else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(self.leaves)
        ]


def _by_width(
    members: Sequence[_Member], most_values: int, most_zeros: float
) -> list[list[_Member]]:
    stacks: list[list[_Member]] = []
    width = room = zeros = 0
    for member in sorted(members, key=lambda x: (-x.width, x.shape)):
        room += member.layers * width
        zeros += member.layers * (width - member.width)
        allowed = min(room // _VALUES_A_ZERO, most_zeros) + _FREE_ZEROS
        if not stacks or room > most_values or zeros > allowed:
            stacks.append([])
            width, room, zeros = member.width, member.layers * member.width, 0
        stacks[-1].append(member)
    return stacks


def _by_shape(stack: Sequence[_Member]) -> list[list[_Member]]:
    return [list(alike) for _, alike in itertools.groupby(stack, lambda x: (x.shape, x.layers))]


def unstack(x: jax.Array) -> Sequence[jax.Array]:
    """With their places hidden from XLA, one compiled kernel serves all rows, if they are many."""
    if len(x) <= _FEW_LEAVES or not on_cpu():
        return jnp.unstack(x)
    places = lax.optimization_barrier(list(np.arange(len(x), dtype=np.uint32)))
    row = lax.GatherDimensionNumbers(tuple(range(x.ndim - 1)), (0,), (0,))
    shape, mode = (1, *x.shape[1:]), "promise_in_bounds"
    return [lax.gather(x, lax.broadcast(at, [1]), row, shape, mode=mode) for at in places]


def _split(x: jax.Array, sizes: Sequence[int]) -> Sequence[jax.Array]:
    return lax.split(x, sizes) if len(sizes) > 1 else [x]
