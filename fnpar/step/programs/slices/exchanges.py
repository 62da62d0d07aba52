"""The first half of an exchange, after which each device has its slice of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar import collectives
from fnpar.collectives import STEP_AXES, Shard, holding, scale
from fnpar.step.programs.slices.values import (
    DEVICES,
    LOCAL,
    Value,
    as_rows,
    split_by,
    within_replica,
)
from fnpar.step.sharding import Cut

Leaves = list[jax.Array]
Combine = Callable[[Leaves, Any, Any], Leaves]
"""`(leaves, axis_name, weight)`"""

_ROWS = "fnpar_rows"


def summed(value: Value, factor: jax.Array | None, cut: Cut | None, spec: PartitionSpec) -> Value:
    """A reduce-scatter. What is the same on all replicas need not travel."""
    if not value.varies:
        total = lax.axis_size(STEP_AXES) if factor is None else collectives.sum(factor, STEP_AXES)
        return jax.tree.map(lambda x: _widened(x) * total, value)
    x = value.whole if factor is None else scale(value.whole, factor)
    wide, rows = collectives.sum(_widened(x), LOCAL), lax.axis_size(LOCAL)
    if cut is None:
        return Value(within_replica(lambda x: collectives.sum(x, DEVICES), (spec,), spec)(wide))

    def scatter(sent: jax.Array) -> jax.Array:
        if x.dtype == wide.dtype:
            return lax.psum_scatter(sent, DEVICES)
        # Short floats travel as they are, but are added in float32.
        return rows * _widened(_dealt((sent / rows).astype(x.dtype))).sum(0)

    part = within_replica(scatter, (PartitionSpec(None, *spec),), spec)(as_rows(cut, wide))
    return Value(None, part, cut, spec)


def combined(
    leaves: Leaves,
    weight: jax.Array | None,
    cuts: Sequence[Cut | None],
    specs: Sequence[PartitionSpec],
    combine: Combine,
    stacked: Sequence[bool],
) -> list[Value]:
    """Each device gets its slice of every replica's leaves, and combines those as shards."""
    specs, count = list(specs), lax.axis_size(LOCAL)
    is_subtree = count & (count - 1) == 0

    def shards(leaves: Leaves, cuts: Sequence[Cut | None]) -> tuple[Shard, ...]:
        found = []
        for x, cut, spec, is_stack in zip(leaves, cuts, specs, stacked, strict=True):
            within = (DEVICES,) * bool(cut and (cut.dimension or not is_stack))
            split = (DEVICES,) * bool(cut) + split_by(spec)
            found.append(Shard(x.shape, split, within + split_by(spec, is_stack=is_stack)))
        return tuple(found)

    def on_device(leaves: Leaves, weight: Any) -> Leaves:
        with holding(shards(leaves, [None] * len(leaves))):
            return combine(leaves, LOCAL, weight)

    def over_devices(rows: Leaves, weight: Any) -> Leaves:
        arrived = [
            _dealt(x) if cut else lax.all_gather(x[0], DEVICES)
            for x, cut in zip(rows, cuts, strict=True)
        ]
        weights = None if weight is None else lax.all_gather(weight, DEVICES)
        if count == 1 or not is_subtree:
            arrived, weights = jax.tree.map(
                lambda x: lax.collapse(lax.all_gather(x, LOCAL, axis=1), 0, 2), (arrived, weights)
            )

        def as_replica(leaves: Leaves, weight: Any) -> Leaves:
            with holding(shards(leaves, cuts)):
                return combine(leaves, _ROWS, weight)

        return [x[0] for x in jax.vmap(as_replica, axis_name=_ROWS)(arrived, weights)]

    whole = PartitionSpec()
    if is_subtree and count > 1:  # So that one row travels.
        leaves = within_replica(on_device, (specs, whole), specs)(leaves, weight)
        weight = None if weight is None else lax.all_gather(weight, LOCAL).max()
    rows = [as_rows(cut, x) if cut else x[None] for x, cut in zip(leaves, cuts, strict=True)]
    by_row = [PartitionSpec(None, *spec) for spec in specs]
    parts = within_replica(over_devices, (by_row, whole), specs)(rows, weight)
    triples = zip(parts, cuts, specs, strict=True)
    return [Value(None, x, cut, spec) if cut else Value(x) for x, cut, spec in triples]


def _dealt(rows: jax.Array) -> jax.Array:
    return lax.all_to_all(rows, DEVICES, 0, 0)


def _widened(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))
