"""Tells the leaves that all replicas share from those of which each has its own part.

A sparse table is a third kind: the replicas of a device share it, but each device has its own part.
So it is with a sharded optimizer, though the function that is traced sees its leaves whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, is_per_replica, named_leaves
from fnpar.collectives import DATA_AXIS
from fnpar.sparse import is_stored
from fnpar.step.layout import Layout
from fnpar.step.sharding import Sliced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """A tree's shared leaves, and how to put the replicas' own back among them."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    is_own: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    slices: tuple[Sliced | None, ...] = dataclasses.field(metadata={"static": True})
    """For each of `leaves`, how it is split if it is a sharded optimizer's."""
    by_device: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    """For each of `leaves`, whether it is a table's, whose leading axis the devices divide."""

    def mapped(self, whole: Callable[[Any], Any], divided: Callable[[Any], Any]) -> Shared:
        pairs = zip(self.leaves, self.by_device, strict=True)
        return dataclasses.replace(self, leaves=[(divided if y else whole)(x) for x, y in pairs])

    def specs(self) -> Shared:
        leaves = [
            over_data(own.cut.dimension) if own else over_data(0) if is_table else PartitionSpec()
            for own, is_table in zip(self.slices, self.by_device, strict=True)
        ]
        return dataclasses.replace(self, leaves=leaves)

    def sliced(self, first: int = 0) -> dict[int, Sliced]:
        """`slices` by their places, counted from `first`."""
        return {i: own for i, own in enumerate(self.slices, first) if own}


def split(tree: PyTree) -> tuple[Shared, list[Any]]:
    leaves, structure = flatten(tree)
    kinds = list(_kinds(tree, {}))
    shared = [x for x, (own, _) in zip(leaves, kinds, strict=True) if not own]
    own = [x for x, (own, _) in zip(leaves, kinds, strict=True) if own]
    slices = tuple(sliced for own, sliced in kinds if not own)
    nodes = jax.tree.leaves(tree, is_leaf=is_stored)
    marks = (is_stored(node) for node in nodes for _ in jax.tree.leaves(node))
    by_device = tuple(mark for mark, (own, _) in zip(marks, kinds, strict=True) if not own)
    return Shared(shared, structure, tuple(own for own, _ in kinds), slices, by_device), own


def _kinds(tree: PyTree, sliced: dict[Any, Sliced]) -> Iterator[tuple[bool, Sliced | None]]:
    """For each leaf, whether it differs between replicas, and its entry of `Shared.slices`."""

    def has_slices(node: Any) -> bool:
        layout = getattr(node, "layout", None)
        return not sliced and isinstance(layout, Layout) and bool(layout.sliced)

    for path, node in jax.tree.leaves_with_path(tree, lambda x: is_per_replica(x) or has_slices(x)):
        if has_slices(node):
            yield from _kinds(node, {leaf.path: leaf for leaf in node.layout.sliced})
        else:
            yield from [(is_per_replica(node), sliced.get(path))] * len(jax.tree.leaves(node))


def over_data(dimension: int) -> PartitionSpec:
    return PartitionSpec(*[None] * dimension, DATA_AXIS)


def merge(shared: Shared, own: list[Any]) -> PyTree:
    sources = iter(shared.leaves), iter(own)
    return shared.structure.unflatten(next(sources[is_own]) for is_own in shared.is_own)


def require_shared(shared: Shared) -> Shared:
    """An unchecked `shard_map` would let the copies drift apart, and show the first."""

    @jax.custom_batching.custom_vmap
    def identity(leaves: list[Any]) -> list[Any]:
        return leaves

    @identity.def_vmap
    def refuse(_: int, batched: list[list[bool]], leaves: list[Any]) -> Any:
        flags = merge(dataclasses.replace(shared, leaves=batched[0]), [False] * sum(shared.is_own))
        if paths := [path for path, differs in named_leaves(flags) if differs]:
            shown = ", ".join(f"state{path.removeprefix('[0]')}" for path in paths[:3])
            raise UsageError(
                f"The step makes {shown} depend on one replica's own data or callback, but all "
                "replicas must share one value. Give gradients and model state to apply_gradients, "
                "average other values with fnpar.collectives.mean(value, fnpar.REPLICA_AXES), or "
                "create them wrapped in fnpar.PerReplica."
            )
        return leaves, batched[0]

    return dataclasses.replace(shared, leaves=identity(shared.leaves))
