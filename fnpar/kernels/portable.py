"""The kernels in plain JAX operations, for any back end.

Arithmetic is in float32, or float64 for float64 blocks. To keep squares within that range, each
row of each leaf is divided by its own power of two, and the exponents travel with the matrices.

Under `kernel="auto"` this code is traced even where it will not run, so the work on a block sits
in a `jit` that blocks of one shape share.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fnpar.kernels.blocks import Block, count_leaves

# Added to stored exponents, so that a word of zero stands for a row of zeros.
_EXPONENT_OFFSET = 2048
# A back end may add up a dot product term by term, which over millions of them loses digits.
_TILE_COLUMNS = 2048
_SMALL_BLOCK_COLUMNS = 1 << 15
_GRID = 32
# A squared norm below this many roundings of the terms that made it is noise.
_NOISE_ROUNDINGS = 2


def gram(blocks: Sequence[Block]) -> jax.Array:
    # One float64 block widens all, as `solve` judges rounding noise by one precision.
    dtype = np.result_type(*{_working_dtype(block) for block in blocks})
    matrices, exponents = zip(*(_block_gram(block, dtype) for block in blocks), strict=True)
    matrix = jnp.concatenate(matrices)
    first, second = np.triu_indices(matrix.shape[1])
    upper = matrix[:, first, second]
    # In float32 the two terms travel apart, so that a sum over slices is rounded only once.
    if upper.dtype == jnp.float64:
        upper = upper.sum(axis=-1)
    words = lax.bitcast_convert_type(upper, jnp.uint32).reshape(len(matrix), 2 * len(first))
    return jnp.concatenate([words, jnp.concatenate(exponents).astype(jnp.uint32)], axis=1)


def solve(
    partials: jax.Array, counts: jax.Array | None = None, *, rows: int, wide: bool
) -> jax.Array:
    first, second = np.triu_indices(rows)
    words = partials[..., :-rows].reshape(*partials.shape[:2], len(first), 2)
    if wide:
        upper = lax.bitcast_convert_type(words, jnp.float64)[..., None]
    else:
        upper = lax.bitcast_convert_type(words, jnp.float32)
    exponents = partials[..., -rows:].astype(jnp.int32)
    largest = exponents.max(axis=0)
    scale = _power_of_two(exponents - largest[None], upper.dtype)
    terms = (upper * scale[..., first, None] * scale[..., second, None]).sum(axis=0)
    upper = terms[..., 0] if wide else terms[..., 0] + terms[..., 1]
    place = np.zeros((rows, rows), np.int32)
    place[first, second] = place[second, first] = np.arange(len(first))
    weights, shifts = _solve_tree(upper[:, place], largest, counts)
    # Two float32 halves serve blocks of any dtype, so `weighted_sum` need not be told `wide`.
    high = lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=23)
    halves = jnp.concatenate([high, weights - high], axis=1).astype(jnp.float32)
    return jnp.concatenate(
        [lax.bitcast_convert_type(halves, jnp.uint32), shifts.astype(jnp.uint32)], axis=1
    )


def weighted_sum(
    weights: jax.Array, blocks: Sequence[Block], *, overwrite: bool = False
) -> list[jax.Array]:
    del overwrite  # XLA reuses the memory of its own operations unasked.
    # A weight may lie beyond the range of the type, so it is applied as two factors.
    high, low, shifts = jnp.split(weights, 3, axis=1)
    factors = {}
    for dtype in dict.fromkeys(_working_dtype(block) for block in blocks):
        value = sum(lax.bitcast_convert_type(x, jnp.float32).astype(dtype) for x in (high, low))
        shift = shifts.astype(jnp.int32)
        lift = jnp.minimum(shift, jnp.finfo(dtype).maxexp - 2)
        both = [_power_of_two(lift, dtype), value * _power_of_two(shift - lift, dtype)]
        factors[dtype] = jnp.stack(both, axis=1)
    results, start = [], 0
    for block in blocks:
        stop = start + len(block.sizes)
        own = lax.slice_in_dim(factors[_working_dtype(block)], start, stop)
        results.append(_block_sum(own, block))
        start = stop
    return results


def adasum(
    blocks: Sequence[Block], counts: jax.Array | None = None, *, group: int
) -> list[jax.Array]:
    if group == blocks[0].rows:
        return [lax.expand_dims(x, [0]) for x in _whole_tree(blocks, counts)]
    if counts is not None:
        counts = jnp.pad(counts, (0, -len(counts) % group)).reshape(-1, group)
    results = jax.vmap(_whole_tree)([_in_groups(block, group) for block in blocks], counts)
    return [_view(x, block.pieces[0].dtype) for x, block in zip(results, blocks, strict=True)]


def pair(
    blocks: Sequence[Block], swapped: jax.Array, counts: jax.Array | None = None
) -> list[jax.Array]:
    if counts is not None:
        counts = jnp.where(swapped, counts[::-1], counts)
    return _whole_tree([_in_order(block, swapped) for block in blocks], counts)


def _whole_tree(blocks: Sequence[Block], counts: jax.Array | None) -> list[jax.Array]:
    wide = any(block.dtype == jnp.float64 for block in blocks)
    if counts is not None:
        counts = lax.broadcast(counts, [count_leaves(blocks)])
    return weighted_sum(solve(gram(blocks)[None], counts, rows=blocks[0].rows, wide=wide), blocks)


@functools.partial(jax.jit, static_argnums=1)
def _in_groups(block: Block, group: int) -> Block:
    """Gives the block a leading axis of groups. Rows of zeros, which change nothing, fill it."""
    groups = -(-block.rows // group)
    rows = jnp.pad(_rows(block), ((0, groups * group - block.rows), (0, 0)))
    return block.holding(rows.reshape(groups, group, block.columns))


@jax.jit
def _in_order(block: Block, swapped: jax.Array) -> Block:
    mine, theirs = (_view(piece, block.pieces[0].dtype) for piece in block.pieces)
    return block.holding(jnp.where(swapped, theirs, mine), jnp.where(swapped, mine, theirs))


@jax.jit
def _solve_tree(
    matrix: jax.Array, exponents: jax.Array, counts: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Each row's weight as `value * 2**shift`, from the Gram matrices of the scaled rows."""
    leaves, rows, _ = matrix.shape
    nodes = 1 << (rows - 1).bit_length()
    fill = (0, nodes - rows)
    matrix = jnp.pad(matrix, ((0, 0), fill, fill))
    node_exponents = jnp.pad(exponents, ((0, 0), fill))
    if counts is not None:
        counts = jnp.pad(counts.astype(matrix.dtype), ((0, 0), fill))
    weights = jnp.ones_like(node_exponents, matrix.dtype)
    # What a node's norm would be had nothing cancelled, which sets its rounding noise.
    bounds = jnp.sqrt(jnp.diagonal(matrix, axis1=1, axis2=2))
    noise = _NOISE_ROUNDINGS * jnp.finfo(matrix.dtype).eps
    while nodes > 1:
        pairs = (leaves, nodes // 2, 2)
        norms = jnp.diagonal(matrix, axis1=1, axis2=2).reshape(pairs)
        dots = jnp.diagonal(matrix[:, ::2, 1::2], axis1=1, axis2=2)[..., None]
        bounds, node_exponents = bounds.reshape(pairs), node_exponents.reshape(pairs)
        larger = node_exponents.max(axis=2)
        scales = _power_of_two(node_exponents - larger[..., None], matrix.dtype)
        vanishes = (norms <= noise * bounds**2).any(axis=2, keepdims=True)
        overlap = jnp.where(vanishes, 0, dots / (2 * jnp.where(vanishes, 1, norms)))
        own = scales
        if counts is not None:
            shares, counts = _shares(counts.reshape(pairs))
            own, overlap = scales * shares, overlap * shares.min(axis=2, keepdims=True)
        factors = jnp.where(jnp.isfinite(norms), own - overlap * scales[..., ::-1], jnp.nan)
        bounds, node_exponents = (abs(factors) * bounds).sum(axis=2), larger
        factors = factors.reshape(leaves, nodes)
        weights *= jnp.repeat(factors, weights.shape[1] // nodes, axis=1)
        # One side at a time: what cancels has then done so before the second round of products.
        for _ in range(2):
            matrix = matrix * factors[:, :, None]
            matrix = (matrix[:, ::2] + matrix[:, 1::2]).mT
        nodes //= 2
    return weights[:, :rows], node_exponents - exponents


def _shares(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each count over the larger of its pair, and that larger one."""
    larger = pairs.max(axis=-1, keepdims=True)
    # A back end's quotient of two equal numbers need not be exactly 1.
    return jnp.where(pairs < larger, pairs / jnp.where(larger > 0, larger, 1), 1), larger


class _Windows(NamedTuple):
    """Leaves of like size, read at once through windows of one width."""

    leaves: np.ndarray
    width: int
    starts: np.ndarray  # of the windows in the block
    spans: np.ndarray  # [leaves, 2]: where each leaf begins and ends within its window

    def read(self, rows: jax.Array) -> jax.Array:
        """`[leaves, n, width]`, with the neighbouring leaves' values still in it."""
        numbers = lax.GatherDimensionNumbers((1, 2), (), (1,))
        shape = (len(rows), self.width)
        return lax.gather(rows, self.starts, numbers, shape, mode="promise_in_bounds")


def _windows(sizes: Sequence[int]) -> Iterator[_Windows]:
    """Sorts leaves by octave of size, so that the operations are few and the waste is bounded."""
    lengths = np.array(sizes, np.int64)
    offsets = np.cumsum(lengths) - lengths
    # Leaves below the mean go together too, and all of a small block's: compiling costs more.
    least = max(int(lengths.sum()), _SMALL_BLOCK_COLUMNS) // len(lengths)
    octaves = np.frexp(np.maximum(lengths, least))[1]
    for octave in np.unique(octaves):
        leaves = np.flatnonzero(octaves == octave)
        width = max(int(lengths[leaves].max()), 1)
        starts = np.minimum(offsets[leaves], lengths.sum() - width)
        begins = offsets[leaves] - starts
        spans = np.stack([begins, begins + lengths[leaves]], axis=1)
        yield _Windows(leaves, width, starts[:, None].astype(np.int32), spans.astype(np.int32))


@jax.jit
def _masked(windows: jax.Array, spans: jax.Array) -> jax.Array:
    """Zeroes what lies outside each window's span."""
    column = lax.broadcasted_iota(jnp.int32, windows.shape, windows.ndim - 1)
    begins, ends = (lax.broadcast_in_dim(x, windows.shape, [0]) for x in spans.T)
    return lax.select((column >= begins) & (column < ends), windows, lax.full_like(windows, 0))


@functools.partial(jax.jit, static_argnums=1)
def _block_gram(block: Block, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    rows = _rows(block).astype(dtype)
    if len(block.sizes) == 1 or not block.columns:
        return _scaled_gram(lax.broadcast(rows, [len(block.sizes)]))
    if block.is_stack:
        return _scaled_gram(_layers(rows, block))
    octaves = list(_windows(block.sizes))
    parts = [_scaled_gram(_masked(w.read(rows), w.spans)) for w in octaves]
    order = np.argsort(np.concatenate([w.leaves for w in octaves]))
    matrices, exponents = (jnp.concatenate(x)[order] for x in zip(*parts, strict=True))
    return matrices, exponents


@jax.jit
def _scaled_gram(leaves: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Gram matrices of `[leaves, n, m]` with each row scaled to about 1, and the exponents.

    Each entry is the sum of two terms, along a last axis.
    """
    scale, exponents = _scale(lax.reduce_max(lax.abs(leaves), [2]))
    scaled = lax.mul(leaves, lax.broadcast_in_dim(scale, leaves.shape, [0, 1]))
    count, rows, columns = leaves.shape
    tiles = -(-columns // _TILE_COLUMNS) or 1
    width = min(columns, _TILE_COLUMNS)
    filling = [(0, 0, 0), (0, 0, 0), (0, tiles * width - columns, 0)]
    scaled = lax.pad(scaled, np.zeros((), leaves.dtype), filling)
    scaled = lax.transpose(lax.reshape(scaled, (count, rows, tiles, width)), (0, 2, 1, 3))
    if columns > _SMALL_BLOCK_COLUMNS:
        dots = _dots(scaled, scaled)
        return jnp.stack([dots, jnp.zeros_like(dots)], axis=-1), exponents
    # Short rows are the ones that cancel by chance, which magnifies each rounding in their matrix.
    # Products of values on a coarse grid add up exactly, and what the grid leaves out is small.
    coarse = lax.round(scaled * _GRID) / _GRID
    rest = _dots(scaled - coarse, (scaled + coarse) / 2)
    return jnp.stack([_dots(coarse, coarse), rest + rest.mT], axis=-1), exponents


def _dots(left: jax.Array, right: jax.Array) -> jax.Array:
    """All products between the rows of two `[leaves, tiles, n, width]`, as `[leaves, n, n]`."""
    numbers = (((3,), (3,)), ((0, 1), (0, 1)))
    return lax.reduce_sum(lax.dot_general(left, right, numbers, lax.Precision.HIGHEST), [1])


@jax.jit
def _scale(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(largest.dtype)
    bits = lax.bitcast_convert_type(jnp.maximum(largest, 0), np.dtype(f"i{info.bits // 8}"))
    exponents = (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)
    exponents = jnp.clip(exponents, info.minexp, -info.minexp)
    stored = jnp.where(largest <= 0, 0, exponents + _EXPONENT_OFFSET)
    return _power_of_two(-exponents, largest.dtype), stored


@jax.jit
def _block_sum(factors: jax.Array, block: Block) -> jax.Array:
    rows = _rows(block).astype(factors.dtype)
    if not block.columns:
        total = rows[0]
    elif len(block.sizes) == 1:
        total = lax.squeeze(_combine(factors, lax.expand_dims(rows, [0])), [0])
    elif block.is_stack:
        total = _combine(factors, _layers(rows, block)).reshape(-1)
    else:
        # Where windows overlap, all but one add zero, so the order of the additions is immaterial.
        total = lax.full_like(rows, 0, shape=[block.columns])
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        for w in _windows(block.sizes):
            sums = _masked(_combine(_take(factors, w.leaves), w.read(rows)), w.spans)
            total = lax.scatter_add(total, w.starts, sums, numbers, mode="promise_in_bounds")
    return _view(total.astype(block.dtype), block.pieces[0].dtype)


@jax.jit
def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds")


@jax.jit
def _combine(factors: jax.Array, leaves: jax.Array) -> jax.Array:
    for index in range(2):
        factor = lax.index_in_dim(factors, index, axis=1, keepdims=False)
        leaves = lax.mul(leaves, lax.broadcast_in_dim(factor, leaves.shape, [0, 1]))
    # Adding halves fuses into one pass. XLA's CPU back end takes 100 times as long for a reduction.
    leftovers: list[jax.Array] = []
    while (rows := leaves.shape[1]) > 1:
        first, second, *odd = lax.split(leaves, [rows // 2] * 2 + [1] * (rows % 2), axis=1)
        leaves, leftovers = lax.add(first, second), leftovers + odd
    return lax.squeeze(functools.reduce(lax.add, leftovers, leaves), [1])


@functools.partial(jax.jit, static_argnums=1)
def _power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Exact; zero below the normal range, and the largest power above it."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 2)
    return lax.bitcast_convert_type(biased.astype(f"i{info.bits // 8}") << info.nmant, dtype)


def _working_dtype(block: Block) -> np.dtype:
    return np.dtype(np.float64 if block.dtype == jnp.float64 else np.float32)


def _rows(block: Block) -> jax.Array:
    return lax.concatenate([_view(piece, block.dtype) for piece in block.pieces], 0)


def _layers(rows: jax.Array, stack: Block) -> jax.Array:
    """`[layers, n, size]`."""
    return rows.reshape(len(rows), len(stack.sizes), -1).swapaxes(0, 1)


def _view(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)
