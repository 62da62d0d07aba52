"""How logical replicas are laid over a mesh, and where each leaf of a state lives."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from fnpar._checks import positive_int
from fnpar._deferred import Deferred
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import DATA_AXIS, axes_of, dividing, split_like
from fnpar.rules import compressor_specs, numbered
from fnpar.sparse import is_stored, spread
from fnpar.step.meshes import automatic, make_mesh
from fnpar.step.sharding import Cut, Placed, Sliced, constrained, restricted, ways
from fnpar.strategies import state_specs

# The fields of a state that can hold trees like the parameters. Elsewhere a likeness is chance.
_FOLLOWERS = tuple(
    map(
        jax.tree_util.GetAttrKey,
        ("params", "model_state", "local_model_state", "extras", "strategy_state", "accumulator"),
    )
)


class _Holder(NamedTuple):
    """Gives a strategy's state the path that it has in a `TrainState`."""

    strategy_state: PyTree


@dataclasses.dataclass(frozen=True)
class Layout:
    """`replicas` logical replicas, in consecutive runs on the devices of the mesh's data axis."""

    mesh: Mesh | AbstractMesh
    replicas: int
    params: tuple[Placed, ...] = ()
    """Every parameter, where a replica spans the mesh's other axes; and else none."""
    extras: tuple[Placed, ...] = ()
    batch_axis: str | None = None
    sliced: tuple[Sliced, ...] = ()
    """The leaves of a sharded optimizer. A state holds them padded; a step sees them whole."""
    axis_types: tuple[AxisType, ...] = dataclasses.field(default=(), compare=False)
    """Those of the mesh as the user gave it."""

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh | None, replicas: int | None) -> Layout:
        if mesh is None:
            mesh = make_mesh()
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r}.")
        if DATA_AXIS not in mesh.axis_names:
            raise UsageError(
                f"The mesh has the axes {mesh.axis_names}, but replicas need one named "
                f"{DATA_AXIS!r}. Make it with fnpar.make_mesh()."
            )
        axis_types = tuple(mesh.axis_types)
        # So that XLA partitions the user's code outside a step, unless that is written for types.
        if len(mesh.axis_names) > 1 and jax.sharding.get_abstract_mesh() != mesh.abstract_mesh:
            mesh = automatic(mesh)
        devices = mesh.shape[DATA_AXIS]
        replicas = devices if replicas is None else positive_int("replicas", replicas)
        if replicas % devices:
            raise UsageError(
                f"{replicas} replicas do not split over {devices} devices; use "
                f"{nearest_multiples(replicas, devices)} replicas, or a device count that divides "
                f"{replicas}."
            )
        return cls(mesh, replicas, axis_types=axis_types)

    @property
    def devices(self) -> int:
        return self.mesh.shape[DATA_AXIS]

    @property
    def per_device(self) -> int:
        return self.replicas // self.devices

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def by_replica(self) -> NamedSharding:
        """Splits the leading axis; replicates in a state that is about to be resized to fit."""
        fits = self.replicas % self.devices == 0
        return NamedSharding(self.mesh, PartitionSpec(DATA_AXIS)) if fits else self.replicated

    def sharded(
        self, params: tuple[Placed, ...], extras: tuple[Placed, ...], batch_axis: str | None
    ) -> Layout:
        """The layout in which each replica spans the mesh's other axes."""
        if self.mesh.axis_names == (DATA_AXIS,):
            return self
        return dataclasses.replace(self, params=params, extras=extras, batch_axis=batch_axis)

    def exchanging_shards(self) -> contextlib.AbstractContextManager[None]:
        """Inside a step: a scope in which collectives exchange split parameters in shards."""
        return split_like(tuple((leaf.shape, leaf.spec) for leaf in self.params))

    @property
    def manual_axes(self) -> set[Any]:
        """The axes to give `shard_map`. XLA partitions what runs inside over the others."""
        return {DATA_AXIS} if self.params else set(self.mesh.axis_names)

    @functools.cached_property
    def inner_mesh(self) -> AbstractMesh:
        """The mesh as it is inside that `shard_map`."""
        manual = dict.fromkeys(self.manual_axes, AxisType.Manual)
        return automatic(self.mesh.abstract_mesh).update_axis_types(manual)

    def for_argument(self, x: Any, *, is_batch: bool) -> NamedSharding:
        """Where a step's argument goes. If it is split over the other axes already, it stays so."""
        given = getattr(x, "sharding", None) if self.params else None
        if not isinstance(given, NamedSharding) or given.mesh.shape != self.mesh.shape:
            return self.by_replica if is_batch else self.replicated
        first, *rest = restricted(given.spec, self.inner_mesh.auto_axes) or [None]
        first = (DATA_AXIS, *axes_of(PartitionSpec(first))) if is_batch else first
        while rest and rest[-1] is None:
            rest.pop()
        return NamedSharding(self.mesh, PartitionSpec(first, *rest))

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Sets aside a `jax.set_mesh` of the same devices with other axis types."""
        current = jax.sharding.get_abstract_mesh()
        if current.empty or not isinstance(self.mesh, Mesh) or current == self.mesh.abstract_mesh:
            return contextlib.nullcontext()
        return jax.set_mesh(self.mesh)

    def split_batch(self, batch: PyTree) -> PyTree:
        """Inside a step: one replica's batch, split among its devices if the policy says so."""
        if self.batch_axis is None:
            return batch
        axis = self.batch_axis

        def split(x: jax.Array) -> jax.Array:
            if not x.ndim or len(x) % self.mesh.shape[axis]:
                return x
            first, *rest = typed = jax.typeof(x).sharding.spec
            if axis in axes_of(typed):
                return x
            return constrained(x, PartitionSpec((*axes_of(PartitionSpec(first)), axis), *rest))

        return jax.tree.map(split, batch)

    def like_params(self, tree: PyTree) -> PyTree:
        """Inside a step: a tree like the parameters, split as they are."""
        leaves, structure = flatten(tree)
        if [jnp.shape(x) for x in leaves] != [leaf.shape for leaf in self.params]:
            return tree
        specs = [leaf.spec for leaf in self.params]
        return structure.unflatten(map(constrained, leaves, specs))

    def shardings(self, tree: PyTree, *, stacked: bool = True) -> PyTree:
        """The sharding of each leaf of a state, whose `PerReplica` leaves may be `stacked`.

        A leaf whose path ends like a parameter's, and that has its shape, is split like it. So an
        optimizer's moments follow their parameters, and so does a moving average in `extras`. A
        compressor states its own specs. A sparse table is split over all devices.
        """
        sliced = {leaf.path: leaf.stored_spec for leaf in self.sliced}
        leaders = {(leaf.path, leaf.shape): leaf.spec for leaf in self.params}
        extras = jax.tree_util.GetAttrKey("extras")
        leaders |= {((extras, *leaf.path), leaf.shape): leaf.spec for leaf in self.extras}
        names = numbered(leaf.path for leaf in self.params)
        by_name = {name: leaf.spec for name, leaf in zip(names, self.params, strict=True)}
        stated = compressor_specs(tree, by_name.get) if by_name else {}

        def sharding(path: tuple[Any, ...], leaf: Any, marked: PartitionSpec) -> NamedSharding:
            own = bool(marked) and stacked
            shape = np.shape(leaf)
            follows = leaders and path and path[0] in _FOLLOWERS
            keys = ((path[i:], shape[own:]) for i in range(len(path) + 1))
            spec = next((leaders[key] for key in keys if key in leaders), None) if follows else None
            if path in stated:
                spec = dividing(stated[path], shape[own:], self.mesh)
            spec = sliced.get(path, spec)
            if not spec or not any(spec):
                return self.by_replica if own else self.replicated
            if own:
                spec = PartitionSpec(*self.by_replica.spec or [None], *spec)
            return NamedSharding(self.mesh, spec)

        def of_tables(node: Any) -> Any:
            if not is_stored(node):
                return node
            return jax.tree.map(lambda _: NamedSharding(self.mesh, spread(self.mesh)), node)

        dense = jax.tree.map_with_path(sharding, tree, state_specs(tree, DATA_AXIS))
        return jax.tree.map(of_tables, dense, is_leaf=is_stored)

    def cut(self, shape: tuple[int, ...]) -> Cut | None:
        """How a sharded optimizer splits arrays of a shape: alike, so that their slices match."""
        return Cut.best(shape, self._taken.get(shape, [1] * len(shape)), self.devices)

    @functools.cached_property
    def _taken(self) -> dict[tuple[int, ...], list[int]]:
        taken = {leaf.shape: [1] * len(leaf.shape) for leaf in self.params}
        for _, shape, spec in self.params:
            for i, part in enumerate(spec):
                taken[shape][i] = math.lcm(taken[shape][i], ways(part, self.mesh))
        return taken

    def slicing(self, strategy_state: PyTree, fields: tuple[str, ...]) -> Layout:
        """The layout in which the devices along "data" divide those fields of the state."""
        state, sliced = _Holder(strategy_state), []
        pairs = zip(
            *map(jax.tree.leaves_with_path, (state, self.shardings(state, stacked=False))),
            strict=True,
        )
        for (path, leaf), (_, sharding) in pairs:
            name = jax.tree_util.keystr(path[1:], simple=True, separator=".") + "."
            is_key = leaf.dtype == jnp.uint32 or not jnp.issubdtype(leaf.dtype, jnp.number)
            is_chosen = name.startswith(tuple(f"{field}." for field in fields)) and not is_key
            if is_chosen and (cut := self.cut(leaf.shape)):
                sliced.append(Sliced(path, sharding.spec, cut))
        return dataclasses.replace(self, sliced=tuple(sliced))

    def padded(self, state: PyTree) -> PyTree:
        """From a state whose leaves have their own shapes to the form in which it is held."""
        return self.map_sliced(
            lambda x, own: own.cut.resized(x, own.cut.size * self.devices), state
        )

    def unpadded(self, state: PyTree) -> PyTree:
        """The way back. Under `jit`, XLA keeps the leaves split."""

        def one(x: jax.Array, own: Sliced) -> jax.Array:
            if self.mesh.explicit_axes:
                x = jax.sharding.reshard(x, NamedSharding(self.mesh, own.spec))
            return own.cut.resized(x, own.cut.length)

        return self.map_sliced(one, state)

    def unpadded_shapes(self, state: PyTree) -> PyTree:
        """The state with shapes for its padded leaves, which "data" then no longer splits."""

        def one(x: Any, own: Sliced) -> Any:
            if (shape := own.cut.of(x.shape, own.cut.length)) == x.shape:
                return x
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(self.mesh, own.spec))

        return self.map_sliced(one, state)

    def map_sliced(self, function: Callable[[Any, Sliced], Any], state: PyTree) -> PyTree:
        if not (sliced := {leaf.path: leaf for leaf in self.sliced}):
            return state
        return jax.tree.map_with_path(
            lambda path, x: function(x, sliced[path]) if path in sliced else x, state
        )

    def with_shardings(self, shapes: PyTree) -> PyTree:
        """A state's shapes, each with its sharding."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self.shardings(shapes),
        )


def nearest_multiples(value: int, factor: int) -> str:
    below = value // factor * factor
    return f"{below} or {below + factor}" if below else str(factor)


def place(x: Any, sharding: NamedSharding) -> Any:
    """`x` on the mesh. A value that is not yet global must be the same on every process."""
    if isinstance(x, jax.core.Tracer):
        return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x
    if isinstance(x, Deferred) and isinstance(sharding.mesh, Mesh):
        return x.placed(sharding)
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)
    if isinstance(x, jax.Array) and x.sharding == sharding:
        return x
    if isinstance(sharding.mesh, AbstractMesh):
        kind = jax.typeof(x)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)
    if sharding.is_fully_addressable or (isinstance(x, jax.Array) and not x.is_fully_addressable):
        return jax.device_put(x, sharding)
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = place(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    # device_put would send the value to every process, to compare it.
    local: Any = x if isinstance(x, int | float) else np.asarray(x)
    shards = [
        jax.device_put(local[index] if index else local, device)
        for device, index in sharding.addressable_devices_indices_map(np.shape(x)).items()
    ]
    return jax.make_array_from_single_device_arrays(np.shape(x), sharding, shards)
