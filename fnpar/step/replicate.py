"""Runs a function written for one replica on all of them: `vmap` inside `shard_map`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, by_marker, is_per_replica, named_leaves
from fnpar.collectives import foreign_collectives, require_all_replicas
from fnpar.step.layout import DATA_AXIS, LOCAL_AXIS, Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Shared:
    """A tree's leaves outside `PerReplica` markers, and how to put the others back among them."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    is_own: tuple[bool, ...] = dataclasses.field(metadata={"static": True})


def _split(tree: PyTree) -> tuple[_Shared, list[Any]]:
    prefix = by_marker(tree, per_replica=True, shared=False)
    nodes = jax.tree.leaves(tree, is_leaf=is_per_replica)
    leaves, structure = jax.tree.flatten(tree)
    is_own = tuple(
        flag
        for node, flag in zip(nodes, jax.tree.leaves(prefix), strict=True)
        for _ in jax.tree.leaves(node)
    )
    shared = [x for x, own in zip(leaves, is_own, strict=True) if not own]
    own = [x for x, own in zip(leaves, is_own, strict=True) if own]
    return _Shared(shared, structure, is_own), own


def _merge(shared: _Shared, own: list[Any]) -> PyTree:
    sources = iter(shared.leaves), iter(own)
    return shared.structure.unflatten(next(sources[is_own]) for is_own in shared.is_own)


def map_replicas(
    function: Callable[[PyTree, PyTree, jax.Array], PyTree],
    layout: Layout,
    tree: PyTree,
    batch: PyTree = None,
) -> PyTree:
    """Calls `function(tree, batch, replica index)` for every replica, with `REPLICA_AXES` bound.

    Leaves under `PerReplica` markers, in `tree` and in the result, have a leading replica axis
    that the function does not see. Each replica gets its slice of the leading axis of `batch`.
    All else is shared, and a result that is not the same on all replicas is refused. So is a
    collective that would miss some of them.
    """
    count = layout.per_device

    @jax.jit  # So that `function` is traced once, though it may be mapped twice.
    def one(shared: _Shared, own: list[Any], batch: PyTree, index: jax.Array) -> Any:
        return _split(function(_merge(shared, own), layout.split_batch(batch), index))

    def guarded(*args: Any) -> Any:
        shared, own = one(*args)
        if count > 1:
            # Before `vmap` has rewritten those over all replicas into ones over the devices.
            for name, axes in foreign_collectives(jax.make_jaxpr(one)(*args)):
                named = tuple(axis for axis in axes if not isinstance(axis, int))
                if set(named) <= set(layout.mesh.axis_names):
                    require_all_replicas(named, f"The step's jax.lax.{name}, or what uses it,")
        return _require_shared(shared), own

    def vmap(body: Callable[..., Any], axis: int | None) -> Callable[..., Any]:
        in_axes = (None, axis, axis, axis)
        return jax.vmap(body, in_axes, (None, 0), axis_name=LOCAL_AXIS, axis_size=count)

    def on_device(shared: _Shared, own: list[Any], batch: PyTree) -> Any:
        batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
        indices = lax.axis_index(DATA_AXIS) * count + jnp.arange(count, dtype=jnp.int32)
        rows = own, batch, indices
        if count > 1:
            return vmap(guarded, 0)(shared, *rows)
        # With one replica a device, no operand is batched, so the program is as the user wrote it.
        # Batching it abstractly still finds results that differ, unless some operation has no rule.
        try:
            jax.eval_shape(vmap(guarded, 0), shared, *rows)
        except NotImplementedError as error:
            if layout.replicas > 1:
                warnings.warn(
                    "fnpar cannot check that this step keeps params and extras the same on all "
                    f"replicas, because vmap cannot batch it: {error}",
                    stacklevel=2,
                )
        return vmap(one, None)(shared, *jax.tree.map(lambda x: x[0], rows))

    whole, split = PartitionSpec(), PartitionSpec(DATA_AXIS)
    # Unchecked, so that jax.grad gives this replica's gradient rather than the sum over all.
    mapped = jax.shard_map(
        on_device,
        mesh=layout.mesh,
        in_specs=(whole, split, split),
        out_specs=(whole, split),
        axis_names=layout.manual_axes,
        check_vma=False,
    )
    return _merge(*mapped(*_split(tree), batch))


def _require_shared(shared: _Shared) -> _Shared:
    """An unchecked `shard_map` would let the copies drift apart, and show the first."""

    @jax.custom_batching.custom_vmap
    def identity(leaves: list[Any]) -> list[Any]:
        return leaves

    @identity.def_vmap
    def refuse(_: int, batched: list[list[bool]], leaves: list[Any]) -> Any:
        flags = _merge(dataclasses.replace(shared, leaves=batched[0]), [False] * sum(shared.is_own))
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
