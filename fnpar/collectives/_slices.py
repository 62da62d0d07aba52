"""Reduces rows of which each device of a group holds only some columns."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import kernels
from fnpar.collectives._buckets import from_wire
from fnpar.collectives._devices import Devices
from fnpar.collectives._schedule import Reduction
from fnpar.kernels import Block, KernelChoice


def reduce_slices(
    block: Block, reductions: Sequence[Reduction], sharers: Devices, kernel: KernelChoice
) -> jax.Array:
    """This device's columns of the reduced rows; `sharers` hold the others."""
    for kind, run in reductions:
        if kind == "mean":
            rows = mean_of_runs(from_wire(lax.concatenate(block.pieces, 0), block.dtype), run)
        else:
            rows = _adasum_of_runs(block, run, sharers, kernel)
        block = Block((rows,), block.sizes, block.dtype)
    (rows,) = block.pieces
    return rows


def mean_of_runs(rows: jax.Array, run: int) -> jax.Array:
    wide = jnp.promote_types(rows.dtype, jnp.float32)
    return (rows.reshape(-1, run, rows.shape[1]).sum(1, dtype=wide) / run).astype(rows.dtype)


def _adasum_of_runs(block: Block, run: int, sharers: Devices, kernel: KernelChoice) -> jax.Array:
    blocks = _runs(block, run)
    with jax.named_scope("fnpar/gram"):
        partial = kernels.gram(blocks, kernel=kernel)
    with jax.named_scope("fnpar/solve"):
        solve = functools.partial(
            kernels.solve, rows=run, wide=block.dtype == jnp.float64, kernel=kernel
        )
        leaves, payload = len(partial), sum(piece.nbytes for piece in block.pieces)
        if leaves == 1 or sharers.size * partial.nbytes <= payload // 32:
            weights = solve(sharers.all_gather(partial[None]))
        else:
            # Everyone's matrices would be a burden to everyone: each device solves some leaves.
            padded = jnp.pad(partial, ((0, -leaves % sharers.size), (0, 0)))
            shares = padded.reshape(sharers.size, -1, partial.shape[1])
            weights = sharers.all_gather(solve(sharers.all_to_all(shares)))[:leaves]
    with jax.named_scope("fnpar/weighted_sum"):
        return jnp.stack(kernels.weighted_sum(weights, blocks, overwrite=True, kernel=kernel))


def _runs(block: Block, run: int) -> list[Block]:
    """A block for each run of rows. Zero rows, which Adasum passes over, fill the last one."""
    if block.rows == run:
        return [block]
    rows = lax.concatenate(block.pieces, 0)
    rows = jnp.pad(rows, ((0, -len(rows) % run), (0, 0)))
    return [Block((x,), block.sizes, block.dtype) for x in jnp.split(rows, len(rows) // run)]
