"""Leaves whose chunks are alike share one message, so that a program does not grow with them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar.collectives import Axes, Counts, Devices, Part, Reducer, plan
from fnpar.kernels import KernelChoice
from fnpar.rules._compressed import Leaves
from fnpar.rules._top_k.chunks import Grid, chunk_shape, count_chunks
from fnpar.rules._top_k.messages import Format
from fnpar.rules._top_k.selection import select

Chosen = tuple[jax.Array, jax.Array]
Index = tuple[jax.Array, ...]


def count_sent(size: int, sparsity: float) -> int:
    """In float32, as Paddle computes it: 99 of 100,000 values at 0.999."""
    return int(np.clip(int(np.float32(size) * (np.float32(1) - np.float32(sparsity))), 1, size))


@dataclasses.dataclass(frozen=True)
class Policy:
    """What is sent of a leaf."""

    sparsity: float
    chunk: int | None
    bits: int | None

    def pays(self, part: Part, replicas: int) -> bool:
        """Whether gathering all replicas' messages costs no more than an all-reduce of the leaf."""
        sides = self._sides(part)
        words = self._format(count_chunks(part.shape or (1,), sides), sides).words
        return replicas * words <= 2 * math.prod(part.shape)

    def bundles(self, axes: Axes) -> list[Bundle]:
        alike: dict[Hashable, dict[int, Grid]] = {}
        for i, part in enumerate(axes.parts):
            shard, split = part.local or (1,), part.split or ((),)
            # A checked shard_map has no sum within groups of devices.
            grid = Grid.of(shard, self._sides(part), split, in_groups=not axes.checked)
            kind = math.prod(grid.sides), math.prod(grid.piece), grid.pool
            alike.setdefault(kind, {})[i] = grid
        found = []
        for members in alike.values():
            grids = tuple(members.values())
            form = self._format(sum(grid.chunks for grid in grids), grids[0].sides)
            found.append(Bundle(tuple(members), grids, form))
        return found

    def _sides(self, part: Part) -> tuple[int, ...]:
        return chunk_shape(part.shape or (1,), self.chunk, is_stack=part.stacked)

    def _format(self, chunks: int, sides: tuple[int, ...]) -> Format:
        size = math.prod(sides)
        return Format(chunks, size, count_sent(size, self.sparsity), self.bits)


@dataclasses.dataclass(frozen=True)
class Bundle:
    members: tuple[int, ...]
    """The leaves' numbers."""
    grids: tuple[Grid, ...]
    format: Format

    def select(self, shards: Sequence[jax.Array]) -> Chosen:
        """The members' largest values, which all devices of a pool get alike."""
        return select(shards, self.grids, self.format.k)

    def place(self, positions: jax.Array, values: jax.Array) -> list[tuple[Index, jax.Array]]:
        """For each member, where its values belong in the shard, and those values."""
        indices = map(Grid.in_shard, self.grids, self._apart(positions))
        return list(zip(indices, self._apart(values), strict=True))

    def own_share(self, chosen: Chosen) -> jax.Array:
        """The devices of a pool send a part of the message each, so that none travels twice."""
        message = self.format.encode(*chosen)
        for pool in self.grids[0].pool:
            shares = jnp.pad(message, (0, -len(message) % pool.size)).reshape(pool.size, -1)
            message = shares[pool.index()]
        return message

    def joined(self, shares: jax.Array) -> jax.Array:
        """From a row of `own_share` for each replica to a row of its whole message."""
        pools = self.grids[0].pool
        lengths = itertools.accumulate(
            pools, lambda length, pool: -(-length // pool.size), initial=self.format.words
        )
        for pool, length in reversed(list(zip(pools, lengths, strict=False))):
            shares = pool.all_gather(shares.T)[:length].T
        return shares

    def mean(self, messages: jax.Array) -> Leaves:
        """A replica at a time: in one scatter, a GPU would add in another order on each device."""

        def add(totals: Leaves, message: jax.Array) -> tuple[Leaves, None]:
            pairs = zip(totals, self.place(*self.format.decode(message)), strict=True)
            return [added(x, index, values / len(messages)) for x, (index, values) in pairs], None

        zeros = [jnp.zeros_like(messages, jnp.float32, grid.shard) for grid in self.grids]
        return lax.scan(add, zeros, messages)[0]

    def adasum(
        self, messages: jax.Array, parts: Sequence[Part], counts: Counts, kernel: KernelChoice
    ) -> Leaves:
        """On the positions that some replica sent, which are far fewer than the leaf's."""
        sent = jax.vmap(self.format.decode, out_axes=1)(messages)
        positions, rows = jax.vmap(functools.partial(_aligned, self.format.size))(*sent)
        (stage,), results = plan(len(messages), 1, 1), []
        each = zip(self.grids, parts, self._apart(positions), self._apart(rows), strict=True)
        for grid, part, at, own in each:
            # All devices of a pool count its chunks. Adasum is the same if it sees a leaf twice.
            reducer = Reducer(kernel, shards=Devices.along(part.within), layers=(part.layers,))
            flat = own.swapaxes(0, 1).reshape(len(messages), -1)
            (row,) = reducer.reduce_leaves([flat], stage.reductions, counts)
            zeros = jnp.zeros_like(own, shape=grid.shard)
            results.append(added(zeros, grid.in_shard(at), row.reshape(at.shape)))
        return results

    def _apart(self, rows: jax.Array) -> Any:
        return lax.split(rows, [grid.chunks for grid in self.grids])


def added(x: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    sums = jnp.atleast_1d(x).at[index].add(values, mode="drop", unique_indices=True)
    return sums.reshape(x.shape)


def cleared(x: jax.Array, index: Index) -> jax.Array:
    return jnp.atleast_1d(x).at[index].set(0, mode="drop", unique_indices=True).reshape(x.shape)


def _aligned(size: int, positions: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions of a chunk that some replica sent, and a row of each replica's values there."""
    count = min(positions.size, size)
    used, columns = jnp.unique(positions, return_inverse=True, size=count, fill_value=size)
    index = jnp.arange(len(values))[:, None], columns.reshape(positions.shape)
    return used, jnp.zeros_like(values, shape=(len(values), count)).at[index].set(values)
