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
from fnpar._trees import PerReplica, PyTree, by_marker, flatten, is_per_replica, named_leaves
from fnpar.collectives import DATA_AXIS, REPLICA_AXES, STEP_AXES
from fnpar.step.layout import Layout
from fnpar.step.programs import Program, bounds

_DEVICE_AXIS, _LOCAL_AXIS = STEP_AXES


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
    leaves, structure = flatten(tree)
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


class Mapped:
    """`function(tree, batch, replica index)`, traced for one replica. A call runs it for all.

    Leaves under `PerReplica` markers, in `tree` and in the result, have a leading replica axis
    that the function does not see. Each replica gets its slice of the leading axis of `batch`.
    All else is shared, and a result that is not the same on all replicas is refused.

    Args:
        specs: How `(tree, batch)` are split, for a function that asks their types.
        step: If given, the streams stored in an NNX model differ by it and by replica.
        names: What the function's collectives may call the replicas.
    """

    def __init__(
        self,
        function: Callable[[PyTree, PyTree, jax.Array], PyTree],
        layout: Layout,
        tree: PyTree,
        batch: PyTree = None,
        *,
        specs: tuple[PyTree, PyTree] | None = None,
        step: jax.Array | None = None,
        names: tuple[str, ...] = (DATA_AXIS, *REPLICA_AXES),
    ) -> None:
        def one(index: jax.Array, _: Any, batch: PyTree, shared: _Shared, own: list[Any]) -> Any:
            return _split(function(_merge(shared, own), layout.split_batch(batch), index))

        def shapes(tree: PyTree, change: Callable[..., Any] = lambda *shape: shape) -> PyTree:
            def shape(x: Any) -> jax.ShapeDtypeStruct:
                kind = jax.typeof(x)
                return jax.ShapeDtypeStruct(
                    change(*kind.shape), kind.dtype, weak_type=kind.weak_type
                )

            return jax.tree.map(shape, tree)

        shared, own = _split(tree)
        inputs = (
            *shapes((jnp.int32(0), step)),
            shapes(batch, lambda rows, *rest: (rows // layout.replicas, *rest)),
            shapes(shared),
            shapes(own, lambda _, *rest: rest),
        )
        first, rows = len(jax.tree.leaves(inputs[:2])), len(jax.tree.leaves(batch))
        parts = [PartitionSpec()] * len(jax.tree.leaves(inputs))
        if specs:
            whole, stacked = _split(specs[0])
            parts[first:] = jax.tree.leaves(specs[1]) + whole.leaves
            parts += [PartitionSpec(*spec[1:]) for spec in stacked]
        axes = {_DEVICE_AXIS: layout.devices, _LOCAL_AXIS: layout.per_device}
        axes |= dict.fromkeys(layout.manual_axes, 1) | dict.fromkeys(names, layout.replicas)
        self._program = Program.trace(one, inputs, parts, layout, axes)
        if step is not None:
            self._program = self._program.with_own_streams((1, 0), range(first, first + rows))
        self._layout, self._arguments = layout, (step, batch, shared, own)

    def bounds(self) -> PyTree:
        """For each leaf of one replica's result, a limit on its magnitude."""
        return _merge(*self._program.structure.unflatten(bounds(self._program.jaxpr)))

    def __call__(self) -> PyTree:
        whole, split = PartitionSpec(), PartitionSpec(DATA_AXIS)
        # Unchecked, so that jax.grad gives this replica's gradient rather than the sum over all.
        mapped = jax.shard_map(
            self._on_device,
            mesh=self._layout.mesh,
            in_specs=(whole, split, whole, split),
            out_specs=(whole, split),
            axis_names=self._layout.manual_axes,
            check_vma=False,
        )
        return _merge(*mapped(*self._arguments))

    def _on_device(self, step: Any, batch: PyTree, shared: _Shared, own: list[Any]) -> Any:
        count = self._layout.per_device

        def one(
            index: jax.Array, batch: PyTree, own: list[Any], *, is_batched: bool = False
        ) -> Any:
            return self._program((index, step, batch, shared, own), is_batched=is_batched)

        def guarded(*rows: Any) -> Any:
            shared, own = one(*rows, is_batched=True)
            return _require_shared(shared), own

        def vmap(body: Callable[..., Any], axis: int | None) -> Callable[..., Any]:
            return jax.vmap(body, axis, (None, 0), axis_name=_LOCAL_AXIS, axis_size=count)

        batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
        rows = lax.axis_index(DATA_AXIS) * count + jnp.arange(count, dtype=jnp.int32), batch, own
        try:
            if count > 1:
                return vmap(guarded, 0)(*rows)
            # With one replica a device nothing is batched, so the program is as the user wrote it.
            # Batching it abstractly still finds results that differ.
            jax.eval_shape(vmap(guarded, 0), *rows)
        except NotImplementedError as error:
            if count > 1:
                raise UsageError(
                    f"A device holds {count} replicas, and vmap cannot batch this step: {error}. "
                    f"Use replicas={self._layout.devices}, or wrap that operation in "
                    "jax.custom_batching.sequential_vmap."
                ) from error
            if self._layout.replicas > 1:
                warnings.warn(
                    "fnpar cannot check that this step keeps params and extras the same on all "
                    f"replicas, because vmap cannot batch it: {error}",
                    stacklevel=2,
                )
        return vmap(one, None)(*jax.tree.map(lambda x: x[0], rows))


def map_replicas(
    function: Callable[[PyTree, PyTree, jax.Array], PyTree],
    layout: Layout,
    tree: PyTree,
    batch: PyTree = None,
) -> PyTree:
    return Mapped(function, layout, tree, batch)()


def map_devices(function: Callable[[PyTree, PyTree], PyTree], state: Any, batch: PyTree) -> PyTree:
    """`function(state, batch)` on each device's examples, with the results joined again.

    Nothing in `state` has a replica axis.
    """
    layout = dataclasses.replace(state.layout, replicas=state.layout.devices)
    leaves, structure = flatten(state)

    def one(leaves: list[Any], batch: PyTree, _: jax.Array) -> PyTree:
        return PerReplica(function(structure.unflatten(leaves), batch))

    shardings = jax.tree.leaves(layout.shardings(state, stacked=False))
    specs = [x.spec for x in shardings], jax.tree.map(lambda _: layout.by_replica.spec, batch)
    results = Mapped(one, layout, leaves, batch, specs=specs, names=(DATA_AXIS,))().value
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)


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
