"""Moves rows between devices, a bucket at a time, and has them reduced.

`combine` picks the schedule, and `_exchange` carries it out. What a device then computes on its
rows is in `_slices.py`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import kernels
from fnpar.collectives import _buckets as buckets
from fnpar.collectives._axes import Axes
from fnpar.collectives._buckets import from_wire, to_wire
from fnpar.collectives._counts import Counts, by_stage, member_factors, scale
from fnpar.collectives._devices import Devices
from fnpar.collectives._layers import count_layers
from fnpar.collectives._schedule import Reduction, Stage, plan
from fnpar.collectives._slices import Reducer
from fnpar.collectives._stacks import Stacks
from fnpar.kernels import Block, KernelChoice

# Up to this many bytes over all replicas, one round of latency outweighs the redundant traffic,
# and every device simply gathers everything.
GATHER_BYTES = 64 * buckets.KIB
# Every device gets the matrices of all cells of a cut layer, which a shorter layer does not repay.
_CUT_LAYER = 4096

Leaves = list[jax.Array]


def combine(
    leaves: Leaves,
    axes: Axes,
    counts: Counts = None,
    *,
    group_size: int,
    bucket_bytes: int | None,
    kernel: KernelChoice,
) -> Leaves:
    """The mean within runs of `group_size` replicas, then Adasum across the runs, leaf by leaf.

    `counts` are those of all replicas.
    """
    devices = axes.devices
    size = bucket_bytes or buckets.default_bucket_bytes(devices.size)
    stacks = Stacks.of(leaves, count_layers(leaves, axes.stacked), size)
    joined = axes.varying(stacks.join(leaves))
    if counts is not None:
        factor = member_factors(counts, group_size)[axes.index()]
        joined = [scale(x, factor) for x in joined]
    rows, layers = list(map(axes.local_rows, joined)), stacks.layers
    reducer = Reducer(kernel, shards=Devices.along(axes.shards), layers=layers)
    if devices.size == 1:
        return stacks.part(axes.invariant(reduce_stacked(rows, counts, group_size, reducer)))
    # A mean needs no matrices, so it is never worth more than an all-reduce's bytes.
    tree_bytes = axes.tree_bytes or sum(x.nbytes for x in leaves)
    is_tiny = axes.size * tree_bytes <= GATHER_BYTES and group_size < axes.size
    if is_tiny or not axes.contiguous:
        exchange = functools.partial(_gather, counts=counts, axes=axes, group_size=group_size)
    else:
        stages = plan(axes.rows, devices.size, group_size)
        own = [None] * len(stages) if counts is None else by_stage(counts, stages, devices.index())
        exchange = functools.partial(_exchange, counts=own, stages=stages, devices=devices)
    assigned = buckets.assign(rows, size, stacks.latest(axes.ready or [0] * len(leaves)))
    held = [[rows[i] for i in bucket] for bucket in assigned] + [[]]
    for n, bucket in enumerate(assigned):
        for_bucket = dataclasses.replace(reducer, layers=tuple(layers[i] for i in bucket))
        if not axes.ready:
            held[n], _ = exchange(held[n], [], reducer=for_bucket)
            continue
        # A bucket is dealt out after the last one was, and after the result of the one before.
        if n >= 2:
            held[n], held[n - 2] = lax.optimization_barrier((held[n], held[n - 2]))
        held[n], held[n + 1] = exchange(held[n], held[n + 1], reducer=for_bucket)
    results = dict(zip(itertools.chain(*assigned), itertools.chain(*held), strict=True))
    return stacks.part(axes.invariant([results[i] for i in range(len(rows))]))


def reduce_stacked(leaves: Leaves, counts: Counts, group_size: int, reducer: Reducer) -> Leaves:
    """Reduces `[rows, size]` leaves that hold every replica to one row."""
    if not leaves:
        return []
    (stage,) = plan(len(leaves[0]), 1, group_size)
    return reducer.reduce_leaves(leaves, stage.reductions, counts)


def _gather(
    leaves: Leaves,
    following: Leaves,
    *,
    counts: Counts,
    axes: Axes,
    group_size: int,
    reducer: Reducer,
) -> tuple[Leaves, Leaves]:
    """One round, in which every device gets every row."""
    with jax.named_scope("fnpar/all_gather"):
        rows = axes.devices.all_gather(to_wire(lax.concatenate(leaves, 1)))
    if not axes.contiguous:
        arrived = axes.mesh + axes.mapped
        grid = rows.reshape(*map(lax.axis_size, arrived), -1)
        rows = grid.transpose(*map(arrived.index, axes.names), -1).reshape(rows.shape)
    widths = [leaf.shape[1] for leaf in leaves]
    block = reducer.block([rows], widths, leaves[0].dtype)
    (row,) = reducer.reduce([block], plan(axes.size, 1, group_size)[0].reductions, counts)
    return buckets.split_columns(from_wire(row, block.dtype), widths), following


# Jitted so that buckets of equal shapes, which most models repeat, are traced and lowered once.
@functools.partial(jax.jit, static_argnames=("stages", "devices", "reducer"))
def _exchange(
    leaves: Leaves,
    following: Leaves,
    *,
    counts: Sequence[Counts],
    stages: tuple[Stage, ...],
    devices: Devices,
    reducer: Reducer,
) -> tuple[Leaves, Leaves]:
    """The results, and `following`, which is held back until the leaves have been dealt out."""
    local, *later = stages

    def exchange(leaves: Leaves, following: Leaves) -> tuple[Leaves, Leaves]:
        leaves = reducer.reduce_leaves(leaves, local.reductions, counts[0])
        one_pair = later == [Stage(2, (Reduction("adasum", 2),))] and len(leaves[0]) == 1
        if one_pair and reducer.shards.size == 1:
            return _swap(leaves, counts[1], devices, reducer), following
        return _deal(leaves, following, counts[1:], later, devices, reducer)

    def never(leaves: Leaves, following: Leaves) -> tuple[Leaves, Leaves]:
        return [jnp.zeros_like(x[0]) for x in leaves], following

    if not buckets.on_cpu():
        return exchange(leaves, following)
    return lax.cond(_always(devices), exchange, never, leaves, following)


def _always(devices: Devices) -> jax.Array:
    """True, for a branch that XLA's CPU scheduler is to run as a unit.

    It would take all the work through one phase before it starts the next, by which time the first
    has left the cache.
    """
    return lax.axis_index(devices.names) < devices.total


def _swap(leaves: Leaves, counts: Counts, partners: Devices, reducer: Reducer) -> Leaves:
    """Two devices trade whole vectors: an all-reduce's bytes in one round."""
    widths = [leaf.shape[1] for leaf in leaves]
    with jax.named_scope("fnpar/swap"):
        mine = lax.concatenate(leaves, 1)
        theirs = partners.swap(to_wire(mine))
    with jax.named_scope("fnpar/pair"):
        block = reducer.block([mine, theirs], widths, mine.dtype)
        swapped = partners.index() == 1
        if counts is not None:
            counts = jnp.where(swapped, counts[::-1], counts)
        (row,) = kernels.pair([block], swapped, counts, kernel=reducer.kernel)
    return buckets.split_columns(row, widths)


def _deal(
    leaves: Leaves,
    following: Leaves,
    counts: Sequence[Counts],
    stages: Sequence[Stage],
    devices: Devices,
    reducer: Reducer,
) -> tuple[Leaves, Leaves]:
    """All-to-all, reduce the slices, run the later stages on the result, and all-gather."""
    (count, reductions), *later = stages
    dtype, group, layers = leaves[0].dtype, devices.split(count), reducer.layers
    sizes = [leaf.shape[1] for leaf in leaves]
    is_stack = len(leaves) == 1 < layers[0] and reducer.sharers.size == reducer.cutters.size == 1
    is_cut = is_stack and (layers[0] % count == 0 or sizes[0] >= layers[0] * _CUT_LAYER)
    if is_cut:
        # A stack that travels alone is cut into runs of layers or of their cells, as it lies.
        common = math.gcd(layers[0], count)
        leaves = [buckets.fill_layers(leaves[0], layers[0], count // common)]
        reducer = dataclasses.replace(
            reducer, layers=(layers[0] // common,), cutters=group, cells=count // common
        )
    else:
        stride = reducer.sharers.stride if reducer.sharers.size > 1 else group.stride
        sharers = dataclasses.replace(group, size=reducer.sharers.size * count, stride=stride)
        reducer = dataclasses.replace(reducer, sharers=sharers)
    parts, widths = buckets.stripe(list(map(to_wire, leaves)), count, [1] if is_cut else layers)
    sent = reducer.block([parts.reshape(-1, parts.shape[2])], widths, dtype)
    waves = [range(sent.columns)]
    is_native = buckets.on_cpu() and kernels.resolve(reducer.kernel) == "native"
    if is_native and reductions == (Reduction("adasum", sent.rows),):
        waves = buckets.waves(parts, max(devices.total, jax.sharding.get_abstract_mesh().size))
    if len(waves) > 1:
        row = _deal_in_waves(sent, waves, counts[0], group, reducer)
    else:
        with jax.named_scope("fnpar/all_to_all"):
            if is_native:
                parts = kernels.cut(sent.pieces[0], count, waves[0], kernel=reducer.kernel)
            dealt = group.all_to_all(parts)
        if following:
            dealt, following = lax.optimization_barrier((dealt, following))
        # On a CPU each sender fills a buffer of its own, and joining them would be one more copy.
        pieces = tuple(dealt) if buckets.on_cpu() else (dealt.reshape(-1, sent.columns),)
        (row,) = reducer.reduce([sent.holding(*pieces)], reductions, counts[0])
    if later:
        slices = buckets.split_columns(from_wire(row, dtype), widths)
        others = devices.split(devices.size // count, count)
        row = lax.concatenate(_deal(slices, [], counts[1:], later, others, reducer)[0], 0)
    with jax.named_scope("fnpar/all_gather"):
        whole = from_wire(group.all_gather(to_wire(row.reshape(-1))), dtype)
        if is_cut:
            return [whole.reshape(layers[0], -1)[:, : sizes[0] // layers[0]].reshape(-1)], following
        return buckets.unstripe(whole.reshape(count, -1), widths, sizes, layers), following


def _deal_in_waves(
    sent: Block, waves: Sequence[range], counts: Counts, group: Devices, reducer: Reducer
) -> jax.Array:
    """A wave stays in the cache while it is cut out, dealt, and read for its dot products."""

    def deal(columns: range, send: Callable[[jax.Array], jax.Array]) -> tuple[Block, jax.Array]:
        with jax.named_scope("fnpar/all_to_all"):
            dealt = send(kernels.cut(sent.pieces[0], group.size, columns, kernel=reducer.kernel))
        block = Block(tuple(dealt), sent.sizes_within(columns), sent.dtype)
        with jax.named_scope("fnpar/gram"):
            return block, kernels.gram([block], kernel=reducer.kernel)

    def as_unit(columns: range) -> tuple[Block, jax.Array]:
        taken, never = (
            functools.partial(deal, columns, x) for x in (group.all_to_all, jnp.asarray)
        )
        return lax.cond(_always(group), taken, never)

    blocks, partials = zip(*map(as_unit, waves), strict=True)
    return reducer.reduce_waves(sent, blocks, jnp.stack(partials), counts)
