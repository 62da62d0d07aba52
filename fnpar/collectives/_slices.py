"""Reduces rows on one device, which may hold only some of their columns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fnpar import kernels
from fnpar.collectives._buckets import from_wire
from fnpar.collectives._counts import Counts, carried
from fnpar.collectives._devices import ALONE, Devices
from fnpar.collectives._schedule import Reduction
from fnpar.kernels import Block, KernelChoice, sum_rows


@dataclasses.dataclass(frozen=True)
class Reducer:
    """A leaf's dot products are added over all the devices that hold a part of it."""

    kernel: KernelChoice
    sharers: Devices = ALONE
    """Those among which an exchange has dealt the columns out."""
    shards: Devices = ALONE
    """Those among which each replica is split in the first place."""
    layers: tuple[int, ...] = ()
    """How many layers of one size lie side by side in each of the leaves at hand."""
    cutters: Devices = ALONE
    """Those that hold consecutive runs of one stack's cells, which then stand for `layers`."""
    cells: int = 1
    """How many such cells make a layer."""

    def block(self, pieces: Sequence[jax.Array], widths: Sequence[int], dtype: DTypeLike) -> Block:
        """The leaves at hand side by side. To the kernels, each of their layers is a leaf."""
        return _packed(pieces, widths, self.layers, dtype)

    def reduce(
        self, blocks: Sequence[Block], reductions: Sequence[Reduction], counts: Counts
    ) -> list[jax.Array]:
        """Each block's remaining rows, possibly still as the integers that came off the wire."""
        for reduction in reductions:
            kind, run = reduction
            if kind == "mean":
                results = [_mean_of_runs(block, run) for block in blocks]
            elif self.sharers.size == self.shards.size == self.cells == 1:
                with jax.named_scope("fnpar/adasum"):
                    results = kernels.adasum(blocks, counts, group=run, kernel=self.kernel)
            else:
                results = self._adasum_of_parts(blocks, run, counts)
            blocks = [block.holding(x) for x, block in zip(results, blocks, strict=True)]
            counts = None if counts is None else carried(counts, reduction)
        return [lax.concatenate(block.pieces, 0) for block in blocks]

    def reduce_leaves(
        self, leaves: Sequence[jax.Array], reductions: Sequence[Reduction], counts: Counts
    ) -> list[jax.Array]:
        blocks = [
            _packed([leaf], [leaf.shape[1]], [count], leaf.dtype)
            for leaf, count in zip(leaves, self.layers, strict=True)
        ]
        return self.reduce(blocks, reductions, counts) if blocks else []

    def reduce_waves(
        self, whole: Block, waves: Sequence[Block], partials: jax.Array, counts: Counts
    ) -> jax.Array:
        """The Adasum of a block like `whole`, from runs of its columns and their Gram matrices."""
        weights = self._weights(partials, [whole], whole.rows, counts)
        with jax.named_scope("fnpar/weighted_sum"):
            weights = jnp.tile(weights, (len(waves), 1))
            rows = kernels.weighted_sum(weights, waves, kernel=self.kernel)
        return lax.concatenate(rows, 0)[None]

    def _adasum_of_parts(
        self, wholes: Sequence[Block], run: int, counts: Counts
    ) -> list[jax.Array]:
        blocks = [block for whole in wholes for block in _runs(whole, run)]
        with jax.named_scope("fnpar/gram"):
            partial = kernels.gram(blocks, kernel=self.kernel)
        weights = self._weights(partial[None], wholes, run, counts)
        with jax.named_scope("fnpar/weighted_sum"):
            rows = kernels.weighted_sum(weights, blocks, kernel=self.kernel)
        runs = len(blocks) // len(wholes)
        return [jnp.stack(rows[start : start + runs]) for start in range(0, len(rows), runs)]

    @jax.named_scope("fnpar/solve")
    def _weights(
        self, partials: jax.Array, wholes: Sequence[Block], run: int, counts: Counts
    ) -> jax.Array:
        """For each run of rows, from the matrices of the columns on this device."""
        blocks = len(wholes) * -(-wholes[0].rows // run)
        partials = self._by_layer(self.shards.share(partials), blocks)
        counts = _by_leaf(counts, wholes, run, partials.shape[1])
        return self._by_cell(self._solve(partials, wholes, run, counts), blocks)

    def _by_layer(self, partials: jax.Array, blocks: int) -> jax.Array:
        """From the matrices of this device's cells to those of all cells, as parts of layers."""
        if self.cells == 1:
            return partials
        parts, _, words = partials.shape
        every = self.cutters.share(partials.reshape(1, parts, blocks, -1, words))
        every = jnp.moveaxis(every, 0, 2).reshape(parts, blocks, -1, self.cells, words)
        return jnp.moveaxis(every, 3, 0).reshape(self.cells * parts, -1, words)

    def _by_cell(self, weights: jax.Array, blocks: int) -> jax.Array:
        if self.cells == 1:
            return weights
        words = weights.shape[1]
        every = jnp.repeat(weights, self.cells, 0).reshape(blocks, self.cutters.size, -1, words)
        return lax.dynamic_index_in_dim(every, self.cutters.index(), 1).reshape(-1, words)

    def _solve(
        self, partials: jax.Array, blocks: Sequence[Block], run: int, counts: Counts
    ) -> jax.Array:
        wide = any(block.dtype == jnp.float64 for block in blocks)
        solve = functools.partial(kernels.solve, rows=run, wide=wide, kernel=self.kernel)
        (_, leaves, words), devices = partials.shape, self.sharers.size
        payload = sum(piece.nbytes for block in blocks for piece in block.pieces)
        if 1 in (leaves, devices) or devices * partials.nbytes <= payload // 32:
            return solve(self.sharers.share(partials), counts)
        # Everyone's matrices would be a burden to everyone: each device solves some leaves.
        padded = jnp.pad(partials, ((0, 0), (0, -leaves % devices), (0, 0)))
        shares = padded.reshape(len(partials), devices, -1, words).swapaxes(0, 1)
        received = self.sharers.all_to_all(shares).reshape(-1, *shares.shape[2:])
        if counts is not None:
            counts = jnp.pad(counts, ((0, -leaves % devices), (0, 0)))
            counts = counts.reshape(devices, -1, counts.shape[1])[self.sharers.index()]
        return self.sharers.share(solve(received, counts))[:leaves]


def _packed(
    pieces: Sequence[jax.Array], widths: Sequence[int], layers: Sequence[int], dtype: DTypeLike
) -> Block:
    pairs = zip(widths, layers, strict=True)
    sizes = tuple(width // count for width, count in pairs for _ in range(count))
    return Block(tuple(pieces), sizes, dtype)


def _mean_of_runs(block: Block, run: int) -> jax.Array:
    wide = jnp.promote_types(block.dtype, jnp.float32)
    pieces = [from_wire(piece, block.dtype).astype(wide) for piece in block.pieces]
    if len(pieces) == block.rows == run:  # Without joining the pieces first.
        total = functools.reduce(jnp.add, pieces)
    else:
        total = sum_rows(lax.concatenate(pieces, 0).reshape(-1, run, block.columns).swapaxes(0, 1))
    return (total / run).astype(block.dtype)


def _by_leaf(counts: Counts, wholes: Sequence[Block], run: int, leaves: int) -> Counts:
    """`[leaves, run]`, for the leaves of the blocks that `_runs` makes of `wholes`."""
    if counts is None:
        return None
    runs = jnp.pad(counts, (0, -len(counts) % run)).reshape(-1, run)
    layers = [len(x.sizes) for x in wholes] if len(wholes) > 1 else [leaves // len(runs)]
    return jnp.concatenate([jnp.repeat(runs, count, 0) for count in layers])


def _runs(block: Block, run: int) -> list[Block]:
    """A block for each run of rows. Zero rows, which Adasum passes over, fill the last one."""
    if block.rows == run:
        return [block]
    rows = lax.concatenate(block.pieces, 0)
    rows = jnp.pad(rows, ((0, -len(rows) % run), (0, 0)))
    return [block.holding(x) for x in jnp.split(rows, len(rows) // run)]
