"""The kernels in plain JAX operations, for any back end.

Arithmetic is in float32, or float64 for float64 blocks. A matrix is that of rows divided by powers
of two, whose exponents travel with it. Long rows are read as they are, and scaled first only if
their squares then turn out to lie beyond the range of the type.

Neighbouring leaves of one size are worked on together, so the program grows with the number of
such runs. Under `kernel="auto"` it is traced even where it will not run, so the work on a block
sits in a `jit` that blocks of one shape share.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fnpar.kernels.blocks import Block, count_leaves, sum_rows

# Added to stored exponents, so that a word of zero stands for a row of zeros.
_EXPONENT_OFFSET = 2048
# Up to this many products of values on the grid add up exactly in float32.
_SHORT, _GRID = 4096, 32
# Short rows are filled up with zeros to at most this many times their values.
_MOST_GROWTH = 4
# With fewer rows, XLA's CPU back end adds up a matrix product term by term, slowly and inexactly.
_MATMUL_ROWS = 4
# A squared norm below this many roundings of the terms that made it is noise.
_NOISE_ROUNDINGS = 2

Run = list[jax.Array]
"""Leaves of one size, as `[rows, leaves, size]` for each piece of their block."""
Scaled = tuple[jax.Array, jax.Array]
"""Matrices `[2, leaves, n, n]` as two terms to be added, and the rows' exponents `[leaves, n]`."""


def gram(blocks: Sequence[Block]) -> jax.Array:
    # One float64 block widens all, as `solve` judges rounding noise by one precision.
    dtype = np.result_type(*{_working_dtype(block) for block in blocks})
    terms, exponents = zip(*(x for block in blocks for x in _block_gram(block, dtype)), strict=True)
    return _to_words(jnp.concatenate(terms, 1), jnp.concatenate(exponents))


def solve(
    partials: jax.Array, counts: jax.Array | None = None, *, rows: int, wide: bool
) -> jax.Array:
    weights, shifts = _solve_tree(*_added(partials, rows, wide), counts)
    # Two float32 halves serve blocks of any dtype, so `weighted_sum` need not be told `wide`.
    high = lax.reduce_precision(weights, exponent_bits=8, mantissa_bits=23)
    halves = jnp.concatenate([high, weights - high], axis=1).astype(jnp.float32)
    return jnp.concatenate([_view(halves, jnp.uint32), shifts.astype(jnp.uint32)], axis=1)


def weighted_sum(weights: jax.Array, blocks: Sequence[Block]) -> list[jax.Array]:
    return list(map(_block_sum, lax.split(weights, [len(x.sizes) for x in blocks]), blocks))


def adasum(
    blocks: Sequence[Block], counts: jax.Array | None = None, *, group: int
) -> list[jax.Array]:
    runs, odd = divmod(blocks[0].rows, group)
    if (runs, odd) == (1, 0):
        return [x[None] for x in _whole_tree(blocks, counts)]
    rows = [
        x.holding(jnp.concatenate([_view(y, x.pieces[0].dtype) for y in x.pieces])) for x in blocks
    ]
    whole = jax.tree.map(
        lambda x: x[: runs * group].reshape(runs, group, *x.shape[1:]), (rows, counts)
    )
    results = lax.map(lambda run: _whole_tree(*run), whole)
    if not odd:
        return results
    last = _whole_tree(*jax.tree.map(lambda x: x[runs * group :], (rows, counts)))
    return [jnp.concatenate([x, y[None]]) for x, y in zip(results, last, strict=True)]


def pair(
    blocks: Sequence[Block], swapped: jax.Array, counts: jax.Array | None = None
) -> list[jax.Array]:
    def in_order(step: int) -> list[jax.Array]:
        ordered = [block.holding(*block.pieces[::step]) for block in blocks]
        rows = _whole_tree(ordered, None if counts is None else counts[::step])
        return [_view(x, block.pieces[0].dtype) for x, block in zip(rows, blocks, strict=True)]

    return lax.cond(swapped, lambda: in_order(-1), lambda: in_order(1))


def _whole_tree(blocks: Sequence[Block], counts: jax.Array | None) -> list[jax.Array]:
    wide = any(block.dtype == jnp.float64 for block in blocks)
    if counts is not None:
        counts = lax.broadcast(counts, [count_leaves(blocks)])
    return weighted_sum(solve(gram(blocks)[None], counts, rows=blocks[0].rows, wide=wide), blocks)


def _runs(block: Block, dtype: DTypeLike) -> list[Run]:
    shapes = [(len(list(same)), size) for size, same in itertools.groupby(block.sizes)]
    widths = [leaves * size for leaves, size in shapes]
    pieces = [lax.split(_view(x, block.dtype).astype(dtype), widths, 1) for x in block.pieces]
    return [
        [x.reshape(len(x), *shape) for x in run]
        for shape, *run in zip(shapes, *pieces, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=1)
def _block_gram(block: Block, dtype: DTypeLike) -> list[Scaled]:
    """For each long run, and each group of short ones."""

    def long_runs() -> list[Run]:
        return [run for run in _runs(block, dtype) if run[0].shape[2] > _SHORT]

    @jax.named_scope("fnpar/rare")
    def rescued() -> list[Scaled]:
        return [(_one_term(_dots([x])), exponents) for x, exponents in map(_scaled, long_runs())]

    found: list[Scaled] = []
    if plain := list(map(_plain_gram, long_runs())):
        found, verdicts = map(list, zip(*plain, strict=True))
        found = lax.cond(jnp.stack(verdicts).all(), lambda: found, rescued)
    long = iter(found)
    groups = _short_together(_runs(block, dtype))
    return [next(long) if x[0][0].shape[2] > _SHORT else _short_gram(x) for x in groups]


def _short_together(runs: Sequence[Run]) -> list[list[Run]]:
    """Short neighbours form a group, for as long as filling them up to one size costs little."""
    groups: list[list[Run]] = []
    leaves = size = columns = 0
    for run in runs:
        _, more, own = run[0].shape
        leaves, size, columns = leaves + more, max(size, own), columns + more * own
        if not groups or size > _SHORT or leaves * size > _MOST_GROWTH * columns:
            groups.append([])
            leaves, size, columns = more, own, more * own
        groups[-1].append(run)
    return groups


@jax.jit
def _plain_gram(run: Run) -> tuple[Scaled, jax.Array]:
    """Also whether nothing overflowed, and all that may have underflowed is below a rounding."""
    matrix = _dots(run)
    squares, info = _diagonal(matrix), jnp.finfo(matrix.dtype)
    in_range = (squares >= run[0].shape[2] * info.tiny / info.eps) & (squares <= info.max / 2)
    scale, exponents = _scale(jnp.sqrt(squares))
    return (_one_term(matrix * scale[:, :, None] * scale[:, None]), exponents), in_range.all()


@jax.jit
def _short_gram(runs: Sequence[Run]) -> Scaled:
    """Short rows are the ones that cancel by chance, which magnifies each rounding in their matrix.

    Products of values on a coarse grid add up exactly, and what the grid leaves out is small.
    """
    size = max(run[0].shape[2] for run in runs)
    filled = [
        jnp.pad(x, ((0, 0), (0, 0), (0, size - x.shape[2]))) for x in map(jnp.concatenate, runs)
    ]
    rows, exponents = _scaled([jnp.concatenate(filled, 1)])
    coarse = lax.round(rows * _GRID) / _GRID
    rest = _matmul(rows - coarse, (rows + coarse) / 2)
    return jnp.stack([_matmul(coarse, coarse), rest + rest.mT]), exponents


def _scaled(run: Run) -> tuple[jax.Array, jax.Array]:
    """The rows with their largest values near 1, and the exponents."""
    rows = jnp.concatenate(run)
    scale, exponents = _scale(abs(rows).max(2, initial=0))
    return rows * scale[..., None], exponents.T


def _scale(magnitude: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(magnitude.dtype)
    bits = _view(abs(magnitude), np.dtype(f"i{info.bits // 8}"))
    exponents = (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)
    exponents = jnp.clip(exponents, info.minexp, -info.minexp)
    stored = jnp.where(magnitude == 0, 0, exponents + _EXPONENT_OFFSET)
    return _power_of_two(-exponents, magnitude.dtype), stored


def _dots(run: Run) -> jax.Array:
    """All products between the rows, as `[leaves, n, n]`."""
    if (n := sum(map(len, run))) >= _MATMUL_ROWS:
        rows = jnp.concatenate(run)
        return _matmul(rows, rows)
    each = [row for piece in run for row in jnp.unstack(piece)]
    dots = {(i, j): (each[i] * each[j]).sum(1) for i in range(n) for j in range(i, n)}
    return jnp.stack([dots[min(at), max(at)] for at in np.ndindex(n, n)], 1).reshape(-1, n, n)


def _matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    if left.shape[1] == 1:  # XLA would copy the rows to put a batch axis first, even one of 1.
        return lax.dot_general(left[:, 0], right[:, 0], (((1,), (1,)), ((), ())), "highest")[None]
    return lax.dot_general(left, right, (((2,), (2,)), ((1,), (1,))), "highest")


def _one_term(matrix: jax.Array) -> jax.Array:
    return jnp.stack([matrix, jnp.zeros_like(matrix)])


@jax.jit
def _to_words(terms: jax.Array, exponents: jax.Array) -> jax.Array:
    """The two words of each entry fill the two triangles of an `[n, n + 1]` matrix.

    In float32 they are its two terms, so that a sum over slices is rounded only once.
    """
    n = terms.shape[2]
    wide = terms.dtype == jnp.float64
    upper, lower = jnp.unstack(
        _view(terms.sum(0) if wide else terms, jnp.uint32), axis=-1 if wide else 0
    )
    upper, lower = (
        jnp.pad(upper, ((0, 0), (0, 0), (1, 0))),
        jnp.pad(lower.mT, ((0, 0), (0, 0), (0, 1))),
    )
    words = jnp.where(np.tri(n, n + 1, dtype=bool), lower, upper).reshape(-1, n * (n + 1))
    return jnp.concatenate([words, exponents.astype(jnp.uint32)], 1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _added(partials: jax.Array, n: int, wide: bool) -> tuple[jax.Array, jax.Array]:
    """The sum of the slices' matrices at each row's largest exponent, and those exponents."""
    words = partials[..., :-n].reshape(*partials.shape[:2], n, n + 1)
    words = jnp.stack([words[..., 1:], words[..., :-1].mT], -1 if wide else 0)
    terms = _view(words, jnp.float64)[None] if wide else _view(words, jnp.float32)
    terms = jnp.where(np.tri(n, dtype=bool), terms.mT, terms)
    exponents = partials[..., -n:].astype(jnp.int32)
    largest = exponents.max(0)
    scale = _power_of_two(exponents - largest, terms.dtype)
    totals = (terms * scale[..., None] * scale[..., None, :]).sum(1)
    return sum_rows(totals), largest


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
    bounds = jnp.sqrt(_diagonal(matrix))
    noise = _NOISE_ROUNDINGS * jnp.finfo(matrix.dtype).eps
    while nodes > 1:
        pairs = (leaves, nodes // 2, 2)
        norms = _diagonal(matrix).reshape(pairs)
        dots = _diagonal(_alternate(_alternate(matrix, 1)[0], 2)[1])[..., None]
        bounds, node_exponents = bounds.reshape(pairs), node_exponents.reshape(pairs)
        larger = node_exponents.max(axis=2)
        scales = _power_of_two(node_exponents - larger[..., None], matrix.dtype)
        vanishes = (norms <= noise * bounds**2).any(axis=2, keepdims=True)
        overlap = jnp.where(vanishes, 0, dots / (2 * jnp.where(vanishes, 1, norms)))
        own = scales
        if counts is not None:
            shares, counts = _shares(counts.reshape(pairs))
            own, overlap = scales * shares, overlap * shares.min(axis=2, keepdims=True)
        factors = jnp.where(jnp.isfinite(norms), own - overlap * jnp.flip(scales, 2), jnp.nan)
        bounds, node_exponents = (abs(factors) * bounds).sum(axis=2), larger
        factors = factors.reshape(leaves, nodes)
        weights *= jnp.repeat(factors, weights.shape[1] // nodes, axis=1)
        # One side at a time: what cancels has then done so before the second round of products.
        matrix = jnp.add(*_alternate(matrix * factors[:, :, None], 1))
        matrix = jnp.add(*_alternate(matrix * factors[:, None], 2))
        nodes //= 2
    return weights[:, :rows], node_exponents - exponents


def _shares(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each count over the larger of its pair, and that larger one."""
    larger = pairs.max(axis=-1, keepdims=True)
    # A back end's quotient of two equal numbers need not be exactly 1.
    return jnp.where(pairs < larger, pairs / jnp.where(larger > 0, larger, 1), 1), larger


@jax.jit
def _block_sum(weights: jax.Array, block: Block) -> jax.Array:
    dtype = _working_dtype(block)
    high, low, shifts = jnp.split(weights.T[..., None], 3)
    value = sum(_view(x, jnp.float32).astype(dtype) for x in (high, low))
    # A weight may lie beyond the range of the type, so it is applied as two factors.
    shifts = shifts.astype(jnp.int32)
    lift = jnp.minimum(shifts, jnp.finfo(dtype).maxexp - 2)
    factors = jnp.stack([_power_of_two(lift, dtype), value * _power_of_two(shifts - lift, dtype)])
    # Or XLA would work them out again for every value that they multiply.
    factors = lax.optimization_barrier(factors)
    runs = _runs(block, dtype)
    sums = map(_run_sum, runs, lax.split(factors, [run[0].shape[1] for run in runs], 2))
    return _view(jnp.concatenate(list(sums)).astype(block.dtype), block.pieces[0].dtype)


@jax.jit
def _run_sum(run: Run, factors: jax.Array) -> jax.Array:
    pairs = zip(run, lax.split(factors, list(map(len, run)), 1), strict=True)
    return functools.reduce(jnp.add, (sum_rows(x * f[0] * f[1]) for x, f in pairs)).reshape(-1)


@functools.partial(jax.jit, static_argnums=1)
def _power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Exact; zero below the normal range, and the largest power above it."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 2)
    return _view(biased.astype(f"i{info.bits // 8}") << info.nmant, dtype)


def _diagonal(matrices: jax.Array) -> jax.Array:
    flat = matrices.reshape(len(matrices), -1)
    return lax.slice_in_dim(flat, 0, None, matrices.shape[1] + 1, 1)


def _alternate(x: jax.Array, axis: int) -> list[jax.Array]:
    return [lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1)]


def _working_dtype(block: Block) -> np.dtype:
    return np.dtype(np.float64 if block.dtype == jnp.float64 else np.float32)


def _view(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)
