"""Carries out a schedule: moves rows between devices and calls the kernels on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import _compat, kernels
from fnpar.collectives import _buckets as buckets
from fnpar.collectives._axes import Axes
from fnpar.collectives._buckets import from_wire, to_wire
from fnpar.collectives._schedule import Reduction, Stage, plan
from fnpar.kernels import Block, KernelChoice

# Up to this many bytes over all replicas, one round of latency outweighs the redundant traffic,
# and every device simply gathers everything.
GATHER_BYTES = 64 * buckets.KIB

Leaves = list[jax.Array]


def combine(
    leaves: Leaves, axes: Axes, *, group_size: int, bucket_bytes: int | None, kernel: KernelChoice
) -> Leaves:
    """The mean within runs of `group_size` replicas, then Adasum across the runs, leaf by leaf."""
    filled = [i for i, leaf in enumerate(leaves) if leaf.size]
    devices = axes.devices
    gather = not axes.contiguous or axes.size * sum(x.nbytes for x in leaves) <= GATHER_BYTES
    rows = [axes.local_rows(axes.varying(leaves[i])) for i in filled]
    if devices == 1 or not filled:
        flat = reduce_stacked(rows, group_size, kernel)
    else:
        if gather:
            exchange = functools.partial(_gather, axes=axes, group_size=group_size, kernel=kernel)
        else:
            local, *stages = plan(len(rows[0]), devices, group_size)
            rows = _reduce_locally(rows, local.reductions, kernel)
            exchange = functools.partial(
                _exchange, stages=tuple(stages), ring=_Devices(axes.mesh, devices), kernel=kernel
            )
        flat = list(rows)
        for bucket in buckets.assign(rows, bucket_bytes or buckets.default_bucket_bytes(devices)):
            for i, leaf in zip(bucket, exchange([rows[i] for i in bucket]), strict=True):
                flat[i] = leaf
    combined = list(leaves)
    for i, leaf in zip(filled, flat, strict=True):
        combined[i] = leaf
    return axes.invariant(
        [
            new.reshape(old.shape) if old.size else jnp.zeros(old.shape, old.dtype)
            for new, old in zip(combined, leaves, strict=True)
        ]
    )


def reduce_stacked(leaves: Leaves, group_size: int, kernel: KernelChoice) -> Leaves:
    """Reduces `[rows, size]` leaves that hold every replica to one row."""
    if not leaves:
        return []
    (stage,) = plan(len(leaves[0]), 1, group_size)
    return _reduce_locally(leaves, stage.reductions, kernel)


def _reduce_locally(
    leaves: Leaves, reductions: Sequence[Reduction], kernel: KernelChoice
) -> Leaves:
    with jax.named_scope("fnpar/reduce_locally"):
        for kind, run in reductions:
            if kind == "mean":
                leaves = [_mean_of_runs(leaf, run) for leaf in leaves]
            else:
                blocks = [Block((leaf,), (leaf.shape[1],), leaf.dtype) for leaf in leaves]
                leaves = kernels.adasum(blocks, group=run, kernel=kernel)
    return leaves


def _mean_of_runs(rows: jax.Array, run: int) -> jax.Array:
    wide = jnp.promote_types(rows.dtype, jnp.float32)
    return (rows.reshape(-1, run, rows.shape[1]).sum(1, dtype=wide) / run).astype(rows.dtype)


def _gather(leaves: Leaves, *, axes: Axes, group_size: int, kernel: KernelChoice) -> Leaves:
    """One round, in which every device gets every row."""
    with jax.named_scope("fnpar/all_gather"):
        packed = to_wire(lax.concatenate(leaves, 1))
        rows = lax.all_gather(packed, axes.mesh, tiled=True)
    if not axes.contiguous:
        arrived = axes.mesh + axes.mapped
        grid = rows.reshape(*map(lax.axis_size, arrived), -1)
        rows = grid.transpose(*map(arrived.index, axes.names), -1).reshape(rows.shape)
    whole = buckets.split(from_wire(rows, leaves[0].dtype), [leaf.shape[1] for leaf in leaves])
    return reduce_stacked(whole, group_size, kernel)


@dataclasses.dataclass(frozen=True)
class _Devices:
    """The `count` devices along mesh axes; runs of `sharing` hold slices of the same rows."""

    names: tuple[Hashable, ...]
    count: int
    sharing: int = 1

    def groups(self, size: int, stride: int = 1) -> list[list[int]] | None:
        """Groups of `size` devices that are `stride` apart, as `axis_index_groups`."""
        if size == self.count:
            return None
        span = size * stride
        starts = (run + offset for run in range(0, self.count, span) for offset in range(stride))
        return [list(range(start, start + span, stride)) for start in starts]


# Jitted so that buckets of equal shapes, which most models repeat, are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("stages", "ring", "kernel"))
def _exchange(
    leaves: Leaves, *, stages: tuple[Stage, ...], ring: _Devices, kernel: KernelChoice
) -> Leaves:
    if ring.count == 2 and stages[0].reductions == (("adasum", 2),) and len(leaves[0]) == 1:
        return _swap(leaves, ring, kernel)
    return _deal(leaves, stages, ring, kernel)


def _swap(leaves: Leaves, ring: _Devices, kernel: KernelChoice) -> Leaves:
    """Two devices trade whole vectors: an all-reduce's bytes in one round."""
    sizes = tuple(leaf.shape[1] for leaf in leaves)
    with jax.named_scope("fnpar/swap"):
        mine = lax.concatenate(leaves, 1)
        theirs = lax.ppermute(to_wire(mine), ring.names, [(0, 1), (1, 0)])
    with jax.named_scope("fnpar/pair"):
        swapped = lax.axis_index(ring.names) == 1
        (row,) = kernels.pair([Block((mine, theirs), sizes, mine.dtype)], swapped, kernel=kernel)
    return buckets.split(row, sizes)


def _deal(leaves: Leaves, stages: Sequence[Stage], ring: _Devices, kernel: KernelChoice) -> Leaves:
    """All-to-all, reduce the slices, run the later stages on the result, and all-gather."""
    (devices, reductions), *later = stages
    dtype = leaves[0].dtype
    groups = ring.groups(devices, ring.sharing)
    ring = dataclasses.replace(ring, sharing=ring.sharing * devices)
    with jax.named_scope("fnpar/all_to_all"):
        parts, widths = buckets.stripe([to_wire(leaf) for leaf in leaves], devices)
        dealt = _compat.all_to_all(parts, ring.names, groups)
    # XLA's CPU all-to-all fills a buffer for each sender, and joining them would be one more copy.
    pieces = tuple(dealt) if buckets.on_cpu() else (dealt.reshape(-1, dealt.shape[2]),)
    for kind, run in reductions:
        if kind == "mean":
            pieces = (_mean_of_runs(from_wire(lax.concatenate(pieces, 0), dtype), run),)
        else:
            pieces = (_adasum_of_slices(Block(pieces, widths, dtype), run, ring, kernel),)
    (row,) = pieces
    if later:
        slices = _deal(buckets.split(from_wire(row, dtype), widths), later, ring, kernel)
        row = lax.concatenate(slices, 0)
    with jax.named_scope("fnpar/all_gather"):
        whole = lax.all_gather(to_wire(row.reshape(-1)), ring.names, axis_index_groups=groups)
        return buckets.unstripe(from_wire(whole, dtype), widths, [x.shape[1] for x in leaves])


def _adasum_of_slices(block: Block, run: int, ring: _Devices, kernel: KernelChoice) -> jax.Array:
    """Reduces each run of rows, of which this device has only some columns."""
    blocks = _runs(block, run)
    with jax.named_scope("fnpar/gram"):
        partial = kernels.gram(blocks, kernel=kernel)
    with jax.named_scope("fnpar/solve"):
        solve = functools.partial(
            kernels.solve, rows=run, wide=block.dtype == jnp.float64, kernel=kernel
        )
        groups = ring.groups(ring.sharing)
        payload = sum(piece.nbytes for piece in block.pieces)
        if ring.sharing * partial.nbytes <= payload // 32 or len(partial) == 1:
            weights = solve(lax.all_gather(partial, ring.names, axis_index_groups=groups))
        else:
            # Everyone's matrices would be a burden to everyone: each device solves some leaves.
            padded = jnp.pad(partial, ((0, -len(partial) % ring.sharing), (0, 0)))
            shares = padded.reshape(ring.sharing, -1, partial.shape[1])
            solved = solve(_compat.all_to_all(shares, ring.names, groups))
            weights = lax.all_gather(solved, ring.names, axis_index_groups=groups, tiled=True)
    with jax.named_scope("fnpar/weighted_sum"):
        count = len(partial)
        return jnp.stack(
            kernels.weighted_sum(weights[:count], blocks, overwrite=True, kernel=kernel)
        )


def _runs(block: Block, run: int) -> list[Block]:
    """A block for each run of rows. Zero rows, which Adasum passes over, fill the last one."""
    if sum(map(len, block.pieces)) == run:
        return [block]
    rows = lax.concatenate(block.pieces, 0)
    rows = jnp.pad(rows, ((0, -len(rows) % run), (0, 0)))
    return [Block((x,), block.sizes, block.dtype) for x in jnp.split(rows, len(rows) // run)]
