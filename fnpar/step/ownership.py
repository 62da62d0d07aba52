"""Tells the leaves that all replicas share from those of which each has its own part.

A sparse table is a third kind: the replicas of a device share it, but each device has its own part.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, is_per_replica, named_leaves
from fnpar.collectives import DATA_AXIS
from fnpar.sparse import is_stored
from fnpar.step.layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """A tree's shared leaves, and how to put the replicas' own back among them."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    is_own: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    cuts: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    """For each of those, the dimension that is dealt out, or None if it has a replica axis."""
    by_device: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    """For each of `leaves`, whether it is a table's, whose leading axis the devices divide."""

    def mapped(self, whole: Callable[[Any], Any], divided: Callable[[Any], Any]) -> Shared:
        pairs = zip(self.leaves, self.by_device, strict=True)
        return dataclasses.replace(self, leaves=[(divided if y else whole)(x) for x, y in pairs])

    def specs(self) -> Shared:
        return self.mapped(lambda _: PartitionSpec(), lambda _: over_data(0))


def split(tree: PyTree) -> tuple[Shared, list[Any]]:
    leaves, structure = flatten(tree)
    kinds = list(_kinds(tree, {}))
    shared = [x for x, (own, _) in zip(leaves, kinds, strict=True) if not own]
    own = [x for x, (own, _) in zip(leaves, kinds, strict=True) if own]
    cuts = tuple(cut for own, cut in kinds if own)
    nodes = jax.tree.leaves(tree, is_leaf=is_stored)
    marks = (is_stored(node) for node in nodes for _ in jax.tree.leaves(node))
    by_device = tuple(mark for mark, (own, _) in zip(marks, kinds, strict=True) if not own)
    return Shared(shared, structure, tuple(own for own, _ in kinds), cuts, by_device), own


def _kinds(tree: PyTree, dealt: dict[Any, int]) -> Iterator[tuple[bool, int | None]]:
    """For each leaf, whether it differs between replicas, and its entry of `Shared.cuts`."""

    def has_slices(node: Any) -> bool:
        layout = getattr(node, "layout", None)
        return not dealt and isinstance(layout, Layout) and bool(layout.dealt_along())

    for path, node in jax.tree.leaves_with_path(tree, lambda x: is_per_replica(x) or has_slices(x)):
        if has_slices(node):
            yield from _kinds(node, node.layout.dealt_along())
        else:
            kind = is_per_replica(node) or path in dealt, dealt.get(path)
            yield from [kind] * len(jax.tree.leaves(node))


def as_rows(x: jax.Array, cut: int | None, count: int) -> jax.Array:
    """`x` with a leading axis of `count` replicas."""
    if cut is None:
        return x
    shape = *x.shape[:cut], count, x.shape[cut] // count, *x.shape[cut + 1 :]
    return jnp.moveaxis(x.reshape(shape), cut, 0)


def joined(rows: jax.Array, cut: int | None) -> jax.Array:
    return rows if cut is None else lax.collapse(jnp.moveaxis(rows, 0, cut), cut, cut + 2)


def over_data(cut: int | None) -> PartitionSpec:
    return PartitionSpec(*[None] * (cut or 0), DATA_AXIS)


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
                f"The step makes {shown} depend on one replica's own data, but all replicas must "
                "share one value. Give gradients and model state to apply_gradients, average other "
                "values with fnpar.collectives.mean(value, fnpar.REPLICA_AXES), or create them "
                "wrapped in fnpar.PerReplica."
            )
        return leaves, batched[0]

    return dataclasses.replace(shared, leaves=identity(shared.leaves))
