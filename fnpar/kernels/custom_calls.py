"""The kernels as XLA custom calls, with the signatures of `portable` after the platform.

The handlers take the pieces of all blocks as operands, block by block, and a `layout` attribute
that lists for each block its format, its number of leaves and their sizes. Those whose names begin
with "counted" take the rows' counts as one more operand, before the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnpar.kernels import library
from fnpar.kernels.blocks import DTYPES, Block, count_leaves, partial_words, weight_words


def gram(platform: str, blocks: Sequence[Block]) -> jax.Array:
    rows = blocks[0].rows
    results = [jax.ShapeDtypeStruct((count_leaves(blocks), partial_words(rows)), np.uint32)]
    return _call_on_blocks(platform, "gram", [], blocks, results)[0]


def solve(
    platform: str, partials: jax.Array, counts: jax.Array | None = None, *, rows: int, wide: bool
) -> jax.Array:
    del wide  # The handlers always work in float64.
    leaves = partials.shape[1]
    results = [jax.ShapeDtypeStruct((leaves, weight_words(rows)), np.uint32)]
    results += _scratch(platform, [0] * leaves, 0, rows, rows)
    name, leading = _counted("solve", counts)
    call = jax.ffi.ffi_call(library.target(platform, name), results, vmap_method="sequential")
    return call(*leading, partials, rows=np.int64(rows))[0]


def weighted_sum(platform: str, weights: jax.Array, blocks: Sequence[Block]) -> list[jax.Array]:
    results = [_result(block, 1) for block in blocks]
    return _only_rows(_call_on_blocks(platform, "weighted_sum", [weights], blocks, results))


def adasum(
    platform: str, blocks: Sequence[Block], counts: jax.Array | None = None, *, group: int
) -> list[jax.Array]:
    results = [_result(block, -(-block.rows // group)) for block in blocks]
    name, leading = _counted("adasum", counts)
    return _call_on_blocks(platform, name, leading, blocks, results, group=np.int64(group))


def pair(
    platform: str, blocks: Sequence[Block], swapped: jax.Array, counts: jax.Array | None = None
) -> list[jax.Array]:
    del swapped  # The handlers' arithmetic is symmetric to the bit.
    results = [_result(block, 1) for block in blocks]
    name, leading = _counted("adasum", counts)
    return _only_rows(
        _call_on_blocks(platform, name, leading, blocks, results, overwrite=True, group=np.int64(2))
    )


def _counted(name: str, counts: jax.Array | None) -> tuple[str, list[jax.Array]]:
    return (name, []) if counts is None else (f"counted_{name}", [counts])


def _call_on_blocks(
    platform: str,
    name: str,
    leading: list[jax.Array],
    blocks: Sequence[Block],
    results: list[jax.ShapeDtypeStruct],
    *,
    overwrite: bool = False,
    **attributes: Any,
) -> list[jax.Array]:
    rows, sizes = blocks[0].rows, [size for block in blocks for size in block.sizes]
    call = jax.ffi.ffi_call(
        library.target(platform, name),
        results + _scratch(platform, sizes, len(blocks), rows, attributes.get("group", rows)),
        vmap_method="sequential",
        input_output_aliases=_onto_last_pieces(blocks, len(leading)) if overwrite else None,
    )
    pieces = [piece for block in blocks for piece in block.pieces]
    return list(call(*leading, *pieces, layout=_layout(blocks), **attributes))[: len(results)]


def _scratch(
    platform: str, sizes: Sequence[int], blocks: int, rows: int, group: int
) -> list[jax.ShapeDtypeStruct]:
    """A CUDA handler may not allocate, so XLA provides its working memory as a last result."""
    if platform != "cuda":
        return []
    size = library.cuda_scratch_bytes(sizes, blocks, rows, group)
    return [jax.ShapeDtypeStruct((size,), np.uint8)]


def _layout(blocks: Sequence[Block]) -> np.ndarray:
    entries = ((DTYPES.index(b.dtype), len(b.sizes), *b.sizes) for b in blocks)
    return np.array([number for entry in entries for number in entry], np.int64)


def _result(block: Block, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, block.columns), block.pieces[0].dtype)


def _only_rows(results: Sequence[jax.Array]) -> list[jax.Array]:
    return [jax.lax.squeeze(result, [0]) for result in results]


def _onto_last_pieces(blocks: Sequence[Block], first_operand: int) -> dict[int, int]:
    count = len(blocks[0].pieces)
    return {
        first_operand + (index + 1) * count - 1: index
        for index, block in enumerate(blocks)
        if block.pieces[-1].shape[0] == 1 and block.pieces[-1].dtype == block.pieces[0].dtype
    }
