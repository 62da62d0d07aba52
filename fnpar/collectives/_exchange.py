"""Carries out a schedule: moves rows between devices and calls the kernels on them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import kernels
from fnpar.collectives import _buckets as buckets
from fnpar.collectives._axes import Axes
from fnpar.collectives._buckets import from_wire, to_wire
from fnpar.collectives._devices import Devices
from fnpar.collectives._schedule import Reduction, Stage, plan
from fnpar.collectives._slices import mean_of_runs, reduce_slices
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
    devices = axes.devices.size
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
                _exchange, stages=tuple(stages), devices=axes.devices, kernel=kernel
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
                leaves = [mean_of_runs(leaf, run) for leaf in leaves]
            else:
                blocks = [Block((leaf,), (leaf.shape[1],), leaf.dtype) for leaf in leaves]
                leaves = kernels.adasum(blocks, group=run, kernel=kernel)
    return leaves


def _gather(leaves: Leaves, *, axes: Axes, group_size: int, kernel: KernelChoice) -> Leaves:
    """One round, in which every device gets every row."""
    with jax.named_scope("fnpar/all_gather"):
        packed = to_wire(lax.concatenate(leaves, 1))
        rows = axes.devices.all_gather(packed)
    if not axes.contiguous:
        arrived = axes.mesh + axes.mapped
        grid = rows.reshape(*map(lax.axis_size, arrived), -1)
        rows = grid.transpose(*map(arrived.index, axes.names), -1).reshape(rows.shape)
    whole = buckets.split(from_wire(rows, leaves[0].dtype), [leaf.shape[1] for leaf in leaves])
    return reduce_stacked(whole, group_size, kernel)


# Jitted so that buckets of equal shapes, which most models repeat, are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("stages", "devices", "kernel"))
def _exchange(
    leaves: Leaves, *, stages: tuple[Stage, ...], devices: Devices, kernel: KernelChoice
) -> Leaves:
    if stages == (Stage(2, (Reduction("adasum", 2),)),) and len(leaves[0]) == 1:
        return _swap(leaves, devices, kernel)
    return _deal(leaves, stages, devices, 1, kernel)


def _swap(leaves: Leaves, partners: Devices, kernel: KernelChoice) -> Leaves:
    """Two devices trade whole vectors: an all-reduce's bytes in one round."""
    sizes = tuple(leaf.shape[1] for leaf in leaves)
    with jax.named_scope("fnpar/swap"):
        mine = lax.concatenate(leaves, 1)
        theirs = partners.swap(to_wire(mine))
    with jax.named_scope("fnpar/pair"):
        block = Block((mine, theirs), sizes, mine.dtype)
        (row,) = kernels.pair([block], partners.index() == 1, kernel=kernel)
    return buckets.split(row, sizes)


def _deal(
    leaves: Leaves, stages: Sequence[Stage], devices: Devices, sharing: int, kernel: KernelChoice
) -> Leaves:
    """All-to-all, reduce the slices, run the later stages on the result, and all-gather.

    After earlier stages, runs of `sharing` devices hold slices of the same rows.
    """
    (count, reductions), *later = stages
    dtype = leaves[0].dtype
    group, sharing = devices.split(count, sharing), sharing * count
    with jax.named_scope("fnpar/all_to_all"):
        parts, widths = buckets.stripe([to_wire(leaf) for leaf in leaves], count)
        dealt = group.all_to_all(parts)
    # XLA's CPU all-to-all fills a buffer for each sender, and joining them would be one more copy.
    pieces = tuple(dealt) if buckets.on_cpu() else (dealt.reshape(-1, dealt.shape[2]),)
    row = reduce_slices(Block(pieces, widths, dtype), reductions, devices.split(sharing), kernel)
    if later:
        slices = buckets.split(from_wire(row, dtype), widths)
        row = lax.concatenate(_deal(slices, later, devices, sharing, kernel), 0)
    with jax.named_scope("fnpar/all_gather"):
        whole = group.all_gather(to_wire(row.reshape(-1))).reshape(count, -1)
        return buckets.unstripe(from_wire(whole, dtype), widths, [x.shape[1] for x in leaves])
