"""What an `axis_name` stands for: devices of a mesh, rows of a `vmap`, or both."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.collectives._devices import ALONE, Devices
from fnpar.collectives._layers import Part
from fnpar.collectives._varying import as_invariant, as_varying, varying_axes

AxisName = Hashable | tuple[Hashable, ...]
ShardedLeaves = tuple[tuple[tuple[int, ...], jax.sharding.PartitionSpec], ...]

DATA_AXIS = "data"

REPLICA_AXES = ("fnpar_replicas",)
"""Inside a step, the `axis_name` of all replicas.

It means the same as "data", but keeps that meaning in an inner `shard_map` over the whole mesh.
"""

STEP_AXES = ("fnpar_devices", "fnpar_local")
"""How a step's exchange sees the replicas: the devices, and the `vmap` over those on each."""


# Like JAX's own axes, these are bound by a scope during tracing, and `jit`'s cache knows of them.
_GROUPS = jax.make_user_context(default_value=())
_SPLIT = jax.make_user_context(default_value=())


def split_like(leaves: ShardedLeaves) -> contextlib.AbstractContextManager[None]:
    """In this scope, collectives over `STEP_AXES` exchange a tree of these shapes in shards."""
    return _SPLIT(leaves)


def naming(*groups: Axes) -> contextlib.AbstractContextManager[None]:
    """Binds each group's `name`, since JAX has no name for only some of a mesh axis's devices."""
    return _GROUPS((*groups, *_GROUPS.value))


@dataclasses.dataclass(frozen=True)
class Axes:
    """The axes that replicas are laid along, major first."""

    names: tuple[Hashable, ...]
    devices: Devices
    """Along those of the axes that a mesh has. The others belong to a `vmap`."""
    checked: bool
    """Whether a `shard_map` with `check_vma=True` binds the mesh axes."""
    leaves: ShardedLeaves = ()
    """The parameters' shapes and specs, from `split_like`, where a replica spans devices."""
    shards: tuple[Hashable, ...] = ()
    """Where the arrays at hand are shards: the mesh axes along which the rest of them lie."""
    stacked: tuple[bool, ...] = ()
    """For each array at hand, whether its leading axis numbers layers; empty if none does."""
    parts: tuple[Part, ...] = ()
    """For a compressor: what each array at hand is of its leaf."""
    ready: tuple[int, ...] = ()
    """For each array at hand, when the backward pass yields it; empty if that is not known."""
    tree_bytes: int = 0
    """Where the arrays at hand stand for a part of a tree, the size of that tree."""

    @classmethod
    def of(cls, axis_name: AxisName) -> Axes:
        for group in _GROUPS.value:
            if axis_name == group.name:
                return group
        names = STEP_AXES if names_replicas(axis_name) else _as_tuple(axis_name)
        if not names or len(set(names)) != len(names):
            raise UsageError(f"axis_name={axis_name!r} must name one or more distinct axes.")
        for name in names:
            if not is_bound(name):
                raise UsageError(
                    f"No enclosing shard_map, pmap or vmap binds the axis {name!r}. Call this "
                    "inside one that does; for arrays with a leading replica axis, use "
                    "fnpar.collectives.adasum_stacked."
                )
        manual = *jax.sharding.get_abstract_mesh().manual_axes, STEP_AXES[0]
        mesh = tuple(name for name in names if name in manual)
        checked = bool(mesh) and bool(varying_axes(lax.axis_index(mesh[0])))
        if checked and mesh != names:
            raise UsageError(
                f"axis_name={axis_name!r} mixes mesh and vmap axes, and JAX has no collectives "
                "over a vmap axis inside a checked shard_map. Pass check_vma=False to shard_map."
            )
        return cls(names, Devices.along(mesh), checked, _SPLIT.value if names == STEP_AXES else ())

    @classmethod
    def linear(cls, axis_name: AxisName) -> Axes:
        """As `of`, but a step's replicas stay one axis, so that it can weigh the derivative."""
        if names_replicas(axis_name):
            return cls(_as_tuple(axis_name), ALONE, checked=False)
        return cls.of(axis_name)

    @property
    def name(self) -> AxisName:
        """What to pass on as `axis_name`. JAX quotes a group's name when it cannot find it."""
        if self.devices.size < self.devices.total:
            return f"{self.names[-1]} (of rules.two_level: use fnpar.collectives, not jax.lax)"
        return self.names

    @property
    def mesh(self) -> tuple[Hashable, ...]:
        return self.devices.names

    @property
    def mapped(self) -> tuple[Hashable, ...]:
        return tuple(name for name in self.names if name not in self.mesh)

    @property
    def size(self) -> int:
        return self.devices.size * self.rows

    @property
    def rows(self) -> int:
        """The replicas on one device."""
        return math.prod(map(lax.axis_size, self.mapped))

    @property
    def contiguous(self) -> bool:
        """Whether each device holds a run of consecutive replicas."""
        return self.names == self.mesh + self.mapped

    def index(self) -> jax.Array:
        if self.devices.size == self.devices.total:
            return lax.axis_index(self.names)
        return self.devices.index() * self.rows + self.local_index()

    def local_index(self) -> Any:
        return lax.axis_index(self.mapped) if self.mapped else 0

    def own_row(self, rows: jax.Array) -> jax.Array:
        """This replica's row of a result that was computed for all replicas on the device."""
        return rows[0] if len(rows) == 1 else rows[self.local_index()]

    def require_contiguous(self, what: str) -> None:
        if not self.contiguous:
            raise UsageError(
                f"{what} needs each device to hold consecutive replicas, but {self.names} "
                f"has a vmap axis before a mesh axis. Use {self.mesh + self.mapped}."
            )

    def local_rows(self, x: jax.Array) -> jax.Array:
        """`x` of the replicas on this device, flattened to a row each."""
        return _stack(x.reshape(1, -1), self.mapped)

    def all_rows(self, x: jax.Array) -> jax.Array:
        """`x` of every replica, flattened to a row each."""
        x = self.varying(x)
        if not self.contiguous:
            return _stack(x.reshape(1, -1), self.names)
        return self.invariant(self.devices.all_gather(self.local_rows(x)))

    def varying(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: as_varying(x, self.mesh), tree) if self.checked else tree

    def invariant(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: as_invariant(x, self.mesh), tree) if self.checked else tree

    def require_varying(self, tree: PyTree) -> None:
        """Refuses a leaf that a checked `shard_map` has, most likely, already summed."""
        if not self.checked:
            return
        for path, leaf in named_leaves(tree):
            same = [n for n in self.mesh if n not in varying_axes(leaf) and lax.axis_size(n) > 1]
            if same and jnp.size(leaf):
                raise UsageError(
                    f"Leaf {path} does not vary over the axis {same[0]!r}, so there is nothing to "
                    "combine. If it is a gradient, it is already the sum over all replicas: a "
                    "checked shard_map sums the gradient of replicated parameters. Differentiate "
                    f"with respect to jax.lax.pcast(params, {same[0]!r}, to='varying'), or pass "
                    "check_vma=False to shard_map."
                )


def is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def names_replicas(axis_name: AxisName) -> bool:
    """Whether this is one of the names that a step has for its replicas."""
    return _as_tuple(axis_name) in (REPLICA_AXES, (DATA_AXIS,)) and is_bound(STEP_AXES[0])


def _as_tuple(axis_name: AxisName) -> tuple[Hashable, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _stack(rows: jax.Array, names: tuple[Hashable, ...]) -> jax.Array:
    for name in reversed(names):
        rows = lax.all_gather(rows, name).reshape(lax.axis_size(name) * len(rows), rows.shape[1])
    return rows
