"""Finds the k values of largest magnitude in each chunk. Of equal ones, the earlier wins."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.collectives import Devices
from fnpar.rules._top_k.chunks import Grid

# Each round of the search across shards settles this many bits of the threshold.
_DIGIT_BITS = 4


def select(
    shards: Sequence[jax.Array], grids: Sequence[Grid], k: int
) -> tuple[jax.Array, jax.Array]:
    """A row of k rising positions for each chunk of the `grids`, and the values there.

    The grids must agree in their sizes of chunk and of piece, and in their `pool`. Zeros are never
    chosen: a row that has too few others ends with positions just past the chunk's end.
    """
    size, pools = math.prod(grids[0].sides), grids[0].pool
    found = [_candidates(x, grid, k) for x, grid in zip(shards, grids, strict=True)]
    chunks, positions, values = zip(*found, strict=True)
    message = jnp.concatenate(positions), jnp.concatenate(values)
    if pools:
        *firsts, count = itertools.accumulate((x.chunks for x in grids), initial=0)
        owners = jnp.concatenate(list(map(jnp.add, chunks, firsts)))
        message = _across_shards(owners, *message, (count, k), size, pools)
    at, chosen = message
    at, chosen = lax.sort((jnp.where(chosen != 0, at, size), chosen), num_keys=1)
    return at, chosen


@functools.partial(jax.jit, static_argnums=(1, 2))  # So that leaves of one shape are traced once.
def _candidates(x: jax.Array, grid: Grid, k: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each piece: its chunk, and the positions and values of its own k largest."""
    pieces = grid.pieces(x)
    indices = largest(pieces, min(k, pieces.shape[1]))
    return *grid.locate(indices), jnp.take_along_axis(pieces, indices, 1)


def largest(rows: jax.Array, k: int) -> jax.Array:
    """The indices of each row's k largest magnitudes, among which NaN comes first.

    Accelerators sort to find those. But they lie in the k blocks with the largest maxima, so that
    about `2 sqrt(k length)` values of a row are sorted, and the rest are only read once.
    """

    def top(keys: jax.Array) -> jax.Array:  # XLA has faster ways for floats than for integers.
        return lax.top_k(lax.bitcast_convert_type(keys, jnp.float32), k)[1]

    width = 1 << (rows.shape[1] // k).bit_length() // 2
    if width < 4:
        return top(_magnitudes(rows))
    blocks = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % width))).reshape(len(rows), -1, width)
    best = lax.sort(top(_magnitudes(blocks).max(2)))
    shortlist = jnp.take_along_axis(blocks, best[:, :, None], 1)
    found = top(_magnitudes(shortlist).reshape(len(rows), -1))
    return jnp.take_along_axis(best, found // width, 1) * width + found % width


def _magnitudes(x: jax.Array) -> jax.Array:
    """Integers in the order of the magnitudes."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _across_shards(
    chunks: jax.Array,
    positions: jax.Array,
    values: jax.Array,
    shape: tuple[int, int],
    size: int,
    pools: Sequence[Devices],
) -> tuple[jax.Array, jax.Array]:
    """From the candidates of each device's pieces to each chunk's k largest, on all devices.

    The devices find the k-th magnitude by counting, so that only the winners travel.
    """
    count, k = shape

    def by_chunk(counts: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(counts, chunks, count)

    def total(flags: jax.Array) -> jax.Array:
        return _summed(by_chunk(flags.sum(1, dtype=jnp.int32)), pools)

    keys = _magnitudes(values)
    threshold = _kth(keys, chunks, jnp.full(count, k), total, bits=31)[chunks, None]
    above = keys > threshold
    ties = jnp.where((keys == threshold) & (keys > 0), size - positions, 0)
    last = _kth(ties, chunks, k - total(above), total, bits=size.bit_length())[chunks, None]
    chosen = above | (ties >= jnp.maximum(last, 1))

    # A chunk's slots go to its devices in turn, and on each to its pieces in turn.
    taken = chosen.sum(1, dtype=jnp.int32)
    here, order = by_chunk(taken), jnp.argsort(chunks)
    before = jnp.zeros_like(taken).at[order].set(jnp.cumsum(taken[order]) - taken[order])
    before += (_sum_before(here, pools) - (jnp.cumsum(here) - here))[chunks]
    slots = jnp.where(chosen, before[:, None] + jnp.cumsum(chosen, 1, jnp.int32) - 1, k)
    words = jnp.stack([positions, lax.bitcast_convert_type(values, jnp.int32)], -1)
    message = jnp.zeros_like(words, shape=(count, k, 2))
    message = _summed(message.at[chunks[:, None], slots].set(words, mode="drop"), pools)
    return message[..., 0], lax.bitcast_convert_type(message[..., 1], jnp.float32)


def _kth(
    keys: jax.Array,
    chunks: jax.Array,
    wanted: jax.Array,
    total: Callable[[jax.Array], jax.Array],
    *,
    bits: int,
) -> jax.Array:
    """For each chunk, the largest number that as many keys as `wanted` reach; or else 0."""
    digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)

    def narrow(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = found[chunks, None, None] | digits << shift
        reached = total(keys.astype(jnp.uint32)[:, :, None] >= trials) >= wanted[:, None]
        return found | reached.sum(1, dtype=jnp.uint32) << shift, None

    shifts = jnp.arange(0, bits, _DIGIT_BITS, dtype=jnp.uint32)
    start = jnp.zeros_like(keys, jnp.uint32, wanted.shape)
    return lax.scan(narrow, start, shifts, reverse=True)[0].astype(jnp.int32)


def _summed(x: jax.Array, pools: Sequence[Devices]) -> jax.Array:
    for pool in pools:
        (x,) = pool.sum([x])
    return x


def _sum_before(x: jax.Array, pools: Sequence[Devices]) -> jax.Array:
    """The sum of `x` over the devices that come before this one."""
    before = jnp.zeros_like(x)
    for pool in pools:
        every = pool.all_gather(x[None])
        before += jnp.where(jnp.arange(pool.size)[:, None] < pool.index(), every, 0).sum(0, x.dtype)
        x = every.sum(0, x.dtype)
    return before
