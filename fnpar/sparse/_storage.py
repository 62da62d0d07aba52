"""The arrays of a table."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from fnpar.collectives import DATA_AXIS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """Arrays whose leading axis is split over all devices.

    A step sees the part of its own devices, and the replicas on those share it. The last four are
    a keyed table's, with a row for each block and a column for each slot.
    """

    values: Any
    optimizer: dict[str, Any] = dataclasses.field(default_factory=dict)
    high: Any = None
    low: Any = None
    scores: Any = None
    """As of the update `seen`; 0 in a free slot. A block's slots are taken in order."""
    seen: Any = None

    def for_reading(self) -> Stored:
        return dataclasses.replace(self, optimizer={}, seen=None)


class Counts(NamedTuple):
    """What the latest update of a keyed table met."""

    hits: Any
    """The batch's ids that had a row, each as often as it occurred."""
    misses: Any
    admissions: Any
    """Keys that were given a row."""
    evictions: Any
    """Keys that lost theirs to one of those."""


def is_stored(node: Any) -> bool:
    return isinstance(node, Stored)


def all_axes(mesh: Any) -> tuple[str, ...]:
    return DATA_AXIS, *(name for name in mesh.axis_names if name != DATA_AXIS)


def spread(mesh: Any) -> PartitionSpec:
    """The spec of the arrays in `Stored`."""
    return PartitionSpec(all_axes(mesh))
