"""Cuts a leaf into chunks by its shape alone, and finds them in a device's shard of it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.collectives import Devices

Shape = tuple[int, ...]


def chunk_shape(shape: Shape, chunk: int | None, *, is_stack: bool) -> Shape:
    """A tile of at most `chunk` values within one layer, about square in the last two dimensions.

    A dimension's tiles are as equal as they can be, so that the last needs next to no padding.
    """
    if is_stack:
        return 1, *chunk_shape(shape[1:], chunk, is_stack=False)
    if chunk is None or not shape:
        return shape
    sides: list[int] = []
    most = max(math.isqrt(chunk), chunk // math.prod(shape[:-1]))
    for length in reversed(shape):
        sides.insert(0, _covering(length, _covering(length, most)))
        most = chunk // math.prod(sides)
    return tuple(sides)


def count_chunks(shape: Shape, sides: Shape) -> int:
    return math.prod(map(_covering, shape, sides))


@dataclasses.dataclass(frozen=True)
class Grid:
    """The chunks that a device has a part in.

    Where chunks cross the edges of shards, the fewest neighbours that hold whole chunks form a
    pool, and all of them count the pool's chunks as theirs. A *piece* is a block that lies in one
    chunk and one shard. A *position* numbers the values of a chunk, row by row.
    """

    shard: Shape
    sides: Shape
    """A chunk's shape."""
    pools: tuple[Devices, ...]
    """Along each dimension."""

    @classmethod
    def of(
        cls, shard: Shape, sides: Shape, split: Sequence[tuple[Hashable, ...]], *, in_groups: bool
    ) -> Grid:
        """`split` has each dimension's mesh axes. Pools are smaller only `in_groups`."""

        def pool(length: int, side: int, devices: Devices) -> Devices:
            run = math.lcm(length, side) // length
            is_enough = devices.size % run == 0 and (in_groups or run == 1)
            return devices.split(run) if is_enough else devices

        return cls(shard, sides, tuple(map(pool, shard, sides, map(Devices.along, split))))

    @property
    def counts(self) -> Shape:
        """The chunks along each dimension."""
        lengths = (length * pool.size for length, pool in zip(self.shard, self.pools, strict=True))
        return tuple(map(_covering, lengths, self.sides))

    @property
    def chunks(self) -> int:
        return math.prod(self.counts)

    @property
    def pool(self) -> tuple[Devices, ...]:
        """The devices that share these chunks, by dimension; empty if this one has them alone."""
        return tuple(pool for pool in self.pools if pool.size > 1)

    @property
    def piece(self) -> Shape:
        each = zip(self.shard, self.sides, self.pools, strict=True)
        return tuple(math.gcd(n, side) if pool.size > 1 else side for n, side, pool in each)

    def pieces(self, x: jax.Array) -> jax.Array:
        """The shard with a row for each piece, padded with zeros."""
        pairs = list(zip(self._pieces_along, self.piece, strict=True))
        edges = [
            (0, n * side - length) for (n, side), length in zip(pairs, self.shard, strict=True)
        ]
        x = jnp.pad(x.reshape(self.shard), edges).reshape(
            [length for pair in pairs for length in pair]
        )
        x = x.transpose(*range(0, x.ndim, 2), *range(1, x.ndim, 2))
        return x.reshape(-1, math.prod(self.piece))

    def locate(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From indices into the rows of `pieces` to each row's chunk, and their positions in it."""
        pieces = _digits(jnp.arange(len(indices), dtype=jnp.int32), self._pieces_along)
        chunks: Any = 0
        positions: Any = 0
        for i, within in enumerate(_digits(indices, self.piece)):
            start = self._start(i) + pieces[i] * self.piece[i]
            chunks = chunks * self.counts[i] + start // self.sides[i]
            positions = positions * self.sides[i] + (start % self.sides[i])[:, None] + within
        return chunks, positions

    @functools.partial(jax.jit, static_argnums=0)
    def in_shard(self, positions: jax.Array) -> tuple[jax.Array, ...]:
        """From a row of positions for each chunk to an index into the shard.

        It is out of bounds for a value of another shard, and for a position past the chunk's end.
        """
        chunks = _digits(jnp.arange(len(positions), dtype=jnp.int32), self.counts)
        is_used, index = positions < math.prod(self.sides), []
        for i, within in enumerate(_digits(positions, self.sides)):
            at = chunks[i][:, None] * self.sides[i] + within - self._start(i)
            index.append(jnp.where(is_used & (at >= 0), at, self.shard[i]))
        return tuple(index)

    @property
    def _pieces_along(self) -> Shape:
        return tuple(map(_covering, self.shard, self.piece))

    def _start(self, dimension: int) -> Any:
        pool = self.pools[dimension]
        return pool.index() * self.shard[dimension] if pool.size > 1 else 0


def _covering(length: int, side: int) -> int:
    return -(-length // side)


def _digits(numbers: jax.Array, shape: Shape) -> list[jax.Array]:
    digits: list[jax.Array] = []
    for length in reversed(shape):
        digits.insert(0, lax.rem(numbers, jnp.int32(length)))
        numbers = lax.div(numbers, jnp.int32(length))
    return digits
