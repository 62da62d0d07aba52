"""The operands of the kernels, and the sizes of what passes between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# In the order of `Format` in native/formats.h.
DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """A matrix with a row for each replica, whose columns are leaves packed side by side.

    Attributes:
        pieces: Arrays of shape `[r, m]`, which one below the other are the rows. Each has `dtype`
            or the unsigned integer type of that width. Results have the type of the first.
        sizes: The number of columns of each leaf; they add up to `m`. The portable path works
            on neighbours of one size together.
        dtype: What the bits mean: float32, bfloat16, float16 or float64.
    """

    pieces: tuple[jax.Array, ...]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})

    def holding(self, *pieces: jax.Array) -> Block:
        """The same leaves with other rows."""
        return dataclasses.replace(self, pieces=pieces)

    def sizes_within(self, columns: range) -> tuple[int, ...]:
        """How many of these columns each leaf has."""
        edges = np.cumsum([0, *self.sizes]).clip(columns.start, columns.stop)
        return tuple(np.diff(edges).tolist())

    @property
    def rows(self) -> int:
        return sum(piece.shape[0] for piece in self.pieces)

    @property
    def columns(self) -> int:
        return self.pieces[0].shape[1]


def count_leaves(blocks: Sequence[Block]) -> int:
    return sum(len(block.sizes) for block in blocks)


def sum_rows(rows: jax.Array) -> jax.Array:
    """The sum over a short leading axis, by adding halves.

    That fuses into one pass in a fixed order, where XLA's CPU reduction is many times slower.
    """
    odd: list[jax.Array] = []
    while (count := len(rows)) > 1:
        first, second, *rest = lax.split(rows, [count // 2] * 2 + [1] * (count % 2))
        rows, odd = first + second, odd + rest
    return functools.reduce(jnp.add, odd, rows)[0]


def partial_words(rows: int) -> int:
    """Two words for each entry of the upper triangle, and an exponent for each row."""
    return rows * (rows + 1) + rows


def weight_words(rows: int) -> int:
    """Two words and an exponent for each row."""
    return 3 * rows


def checked(blocks: Sequence[Block]) -> list[Block]:
    """`blocks` with hashable, canonical fields. Raises ValueError if they do not fit together."""
    blocks = [Block(tuple(b.pieces), tuple(map(int, b.sizes)), np.dtype(b.dtype)) for b in blocks]
    for index, block in enumerate(blocks):
        dtype = np.dtype(block.dtype)
        if dtype not in DTYPES:
            raise ValueError(
                f"Block {index} has dtype {dtype}; use one of {', '.join(map(str, DTYPES))}."
            )
        if min(block.sizes, default=0) < 0:
            raise ValueError(f"Block {index} has a negative size among {block.sizes}.")
        columns, wire = sum(block.sizes), np.dtype(f"u{dtype.itemsize}")
        for piece in block.pieces:
            if piece.ndim != 2 or piece.shape[1] != columns or piece.dtype not in (dtype, wire):
                raise ValueError(
                    f"Block {index} has a piece of type {piece.dtype}{list(piece.shape)}; its "
                    f"sizes and dtype call for {dtype}[rows, {columns}] or {wire}[rows, {columns}]."
                )
        if not block.rows:
            raise ValueError(f"Block {index} has no rows.")
        if (len(block.pieces), block.rows) != (len(blocks[0].pieces), blocks[0].rows):
            raise ValueError(
                f"Block {index} has {block.rows} rows in {len(block.pieces)} pieces, but block 0 "
                f"has {blocks[0].rows} in {len(blocks[0].pieces)}; all blocks of a call must agree."
            )
    return blocks
