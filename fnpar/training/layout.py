"""How logical replicas are laid over a mesh, and where each leaf of a state lives."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives._leaves import positive_int
from fnpar.strategies._optax import state_specs

DATA_AXIS = "data"
LOCAL_AXIS = "fnpar_local"

REPLICA_AXES = (DATA_AXIS, LOCAL_AXIS)
"""Inside a step, the `axis_name` of all replicas: the devices, then the replicas on each."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """`replicas` logical replicas, in consecutive runs on the devices of the mesh's data axis."""

    mesh: Mesh | AbstractMesh
    replicas: int

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh | None, replicas: int | None) -> Layout:
        if mesh is None:
            mesh = Mesh(np.array(jax.devices()), (DATA_AXIS,))
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r}.")
        if DATA_AXIS not in mesh.axis_names:
            raise UsageError(
                f"The mesh has the axes {mesh.axis_names}, but replicas need one named "
                f"{DATA_AXIS!r}. Make it with jax.make_mesh((devices,), ({DATA_AXIS!r},))."
            )
        devices = mesh.shape[DATA_AXIS]
        replicas = devices if replicas is None else positive_int("replicas", replicas)
        if replicas % devices:
            raise UsageError(
                f"{replicas} replicas do not split over {devices} devices; use "
                f"{nearest_multiples(replicas, devices)} replicas, or a device count that divides "
                f"{replicas}."
            )
        return cls(mesh, replicas)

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

    def shardings(self, tree: PyTree) -> PyTree:
        """Each leaf's sharding: by replica under a `PerReplica` marker, and else replicated."""
        specs = state_specs(tree, DATA_AXIS)
        return jax.tree.map(lambda spec: self.by_replica if spec else self.replicated, specs)


def nearest_multiples(value: int, factor: int) -> str:
    below = value // factor * factor
    return f"{below} or {below + factor}" if below else str(factor)


def place(x: Any, sharding: NamedSharding) -> Any:
    """`x` on the mesh. A value that is not yet global must be the same on every process."""
    if isinstance(x, jax.core.Tracer):
        return x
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
    local = x if isinstance(x, int | float) else np.asarray(x)
    shards = [
        jax.device_put(local[index] if index else local, device)
        for device, index in sharding.addressable_devices_indices_map(np.shape(x)).items()
    ]
    return jax.make_array_from_single_device_arrays(np.shape(x), sharding, shards)
