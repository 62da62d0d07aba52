"""Runs a function written for one replica on all of them: `vmap` inside `shard_map`."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica
from fnpar.collectives import DATA_AXIS, REPLICA_AXES, STEP_AXES
from fnpar.sparse import is_stored
from fnpar.step.bundles import Packed
from fnpar.step.layout import Layout
from fnpar.step.meshes import automatic
from fnpar.step.ownership import Shared, merge, over_data, require_shared, split
from fnpar.step.programs import Call, Program, bounds, may_differ
from fnpar.step.sharding import Sliced, restricted
from fnpar.strategies import state_specs

_DEVICE_AXIS, _LOCAL_AXIS = STEP_AXES


class Mapped:
    """`function(tree, batch, replica index)`, traced for one replica. A call runs it for all.

    Leaves under `PerReplica` markers, in `tree` and in the result, have a leading replica axis
    that the function does not see. Each replica gets its slice of the leading axis of `batch`. Of
    a sparse table it sees the part on its devices, and a sharded optimizer whole.
    All else is shared, and a result that is not the same on all replicas is refused.

    Args:
        specs: How `(tree, batch)` are split, for a function that asks their types.
        step: If given, the streams stored in an NNX model differ by it and by replica.
        fixed: With `step`, a tree like `tree` that is true at the keys to be used as they are.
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
        fixed: PyTree = None,
        names: tuple[str, ...] = (DATA_AXIS, *REPLICA_AXES),
    ) -> None:
        def one(index: jax.Array, _: Any, batch: PyTree, shared: Shared, own: list[Any]) -> Any:
            return split(function(merge(shared, own), layout.split_batch(batch), index))

        def shape(x: Any, change: Callable[[Any], Any] = lambda x: x) -> jax.ShapeDtypeStruct:
            kind = jax.typeof(x)
            return jax.ShapeDtypeStruct(change(kind.shape), kind.dtype, weak_type=kind.weak_type)

        def unpadded(x: Any, own: Sliced | None) -> Any:
            return shape(x, lambda n: own.cut.of(n, own.cut.length)) if own else x

        shared, own = split(tree)
        whole = functools.partial(jax.tree.map, shape)
        seen = dataclasses.replace(shared, leaves=list(map(unpadded, shared.leaves, shared.slices)))
        inputs = (
            *whole((jnp.int32(0), step)),
            jax.tree.map(lambda x: shape(x, lambda n: (n[0] // layout.replicas, *n[1:])), batch),
            seen.mapped(shape, lambda x: shape(x, lambda n: (n[0] // layout.devices, *n[1:]))),
            [shape(x, lambda n: n[1:]) for x in own],
        )
        first, rows = len(jax.tree.leaves(inputs[:2])), len(jax.tree.leaves(batch))
        parts = [PartitionSpec()] * len(jax.tree.leaves(inputs))
        if specs:
            common, theirs = split(specs[0])
            others = set(layout.mesh.axis_names) - {DATA_AXIS}
            held = *common.leaves, *(PartitionSpec(*spec[1:]) for spec in theirs)
            parts[first:] = jax.tree.leaves(specs[1]) + [restricted(x, others) for x in held]
        axes = {_DEVICE_AXIS: layout.devices, _LOCAL_AXIS: layout.per_device}
        axes |= dict.fromkeys(layout.manual_axes, 1) | dict.fromkeys(names, layout.replicas)
        examples = range(first, first + rows)
        alike = range(examples.stop, examples.stop + len(shared.leaves))
        self._program = Program.trace(Call(one, inputs, parts, examples, alike, axes), layout)
        if step is not None:
            given = [i for i, x in zip(alike, split(fixed)[0].leaves, strict=True) if x]
            self._program = self._program.with_own_streams(range(first), {*examples, *given})
        differing = {i for i, is_table in zip(alike, shared.by_device, strict=True) if is_table}
        same = {*range(1, first), *alike} - differing
        self._program = self._program.in_slices(
            same, shared.sliced(alike.start), self._returned.sliced()
        )
        self._layout, self._arguments = layout, (step, batch, shared, own)

    def bounds(self) -> PyTree:
        """For each leaf of one replica's result, a limit on its magnitude."""
        return merge(*self._program.structure.unflatten(bounds(self._program.jaxpr)))

    @property
    def _returned(self) -> Shared:
        return self._program.structure.unflatten([0] * self._program.structure.num_leaves)[0]

    def __call__(self) -> PyTree:
        whole, rows = PartitionSpec(), over_data(0)
        pack = functools.partial(Packed.of, is_split=self._layout.mesh.size > self._layout.devices)

        def on_device(step: Any, batch: PyTree, packed: Packed) -> Packed:
            return pack(*self._on_device(step, batch, *packed.opened()))

        def run(mesh: Any, arguments: Any) -> PyTree:
            # Unchecked, so that jax.grad gives this replica's gradient and not the sum over all.
            mapped = jax.shard_map(
                on_device,
                mesh=mesh,
                in_specs=(whole, rows, Packed.specs(self._arguments[2])),
                out_specs=Packed.specs(self._returned),
                axis_names=self._layout.manual_axes,
                check_vma=False,
            )
            step, batch, shared, own = arguments
            return merge(*mapped(step, batch, pack(shared, own)).opened())

        mesh = self._layout.mesh
        if not (mesh.explicit_axes and self._layout.params):
            return run(mesh, self._arguments)
        untyped = automatic(mesh.abstract_mesh)
        with jax.sharding.use_abstract_mesh(untyped):
            results = run(untyped, jax.sharding.reshard(self._arguments, whole))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.reshard(results, _specs_of(results))

    def _may_drift(self) -> bool:
        step, batch, shared, own = self._arguments
        parts = (0, True), (step, False), (batch, True), (shared, False), (own, True)
        inputs = [differs for part, differs in parts for _ in jax.tree.leaves(part)]
        found = may_differ(self._program.jaxpr, inputs)
        return any(self._program.structure.unflatten(found)[0].leaves)

    def _on_device(self, step: Any, batch: PyTree, shared: Shared, own: list[Any]) -> Any:
        count = self._layout.per_device

        def one(
            index: jax.Array, batch: PyTree, own: list[Any], *, is_batched: bool = False
        ) -> Any:
            return self._program((index, step, batch, shared, own), is_batched=is_batched)

        def guarded(*rows: Any) -> Any:
            shared, own = one(*rows, is_batched=True)
            return require_shared(shared), own

        def vmap(body: Callable[..., Any], axis: int | None) -> Callable[..., Any]:
            return jax.vmap(body, axis, (None, 0), axis_name=_LOCAL_AXIS, axis_size=count)

        batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
        rows = lax.axis_index(DATA_AXIS) * count + jnp.arange(count, dtype=jnp.int32), batch, own
        try:
            if count > 1:
                return vmap(guarded, 0)(*rows)
            # With one replica a device nothing is batched, so the program is as the user wrote it.
            # Batching it abstractly still finds results that differ.
            if self._may_drift():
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
        return vmap(one, None)(*jax.tree.map(lambda x: lax.squeeze(x, [0]), rows))


def _specs_of(results: PyTree) -> PyTree:
    def has_layout(node: Any) -> bool:
        return isinstance(getattr(node, "layout", None), Layout)

    def specs(node: Any) -> PyTree:
        if has_layout(node):
            return jax.tree.map(lambda x: x.spec, node.layout.shardings(node))
        return state_specs(node, DATA_AXIS)

    return jax.tree.map(specs, results, is_leaf=lambda x: has_layout(x) or is_per_replica(x))


def map_replicas(
    function: Callable[[PyTree, PyTree, jax.Array], PyTree],
    layout: Layout,
    tree: PyTree,
    batch: PyTree = None,
) -> PyTree:
    return Mapped(function, layout, tree, batch)()


def map_examples(function: Callable[[PyTree, PyTree], PyTree], state: Any, batch: PyTree) -> PyTree:
    """`function(state, batch)` on each replica's examples, with the results joined again.

    Nothing in `state` has a replica axis, and `REPLICA_AXES` is not bound.
    """
    layout, (leaves, structure) = state.layout, flatten(state, is_leaf=is_stored)

    def one(leaves: list[Any], batch: PyTree, _: jax.Array) -> PyTree:
        return PerReplica(function(structure.unflatten(leaves), batch))

    shardings = jax.tree.leaves(layout.shardings(state, stacked=False), is_leaf=is_stored)
    specs = (
        jax.tree.map(lambda x: x.spec, shardings),
        jax.tree.map(lambda _: layout.by_replica.spec, batch),
    )
    results = Mapped(one, layout, leaves, batch, specs=specs, names=(DATA_AXIS,))().value
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)
