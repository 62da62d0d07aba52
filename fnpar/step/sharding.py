"""How one replica's arrays are split over the mesh's axes, and a shared one over "data"."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import DATA_AXIS, axes_of

_ARGUMENTS = {"params": "param_specs", "extras": "extras_specs"}
_WORTH_PADDING = 0.02  # The share of a leaf, to spare it a second split of one dimension.


@dataclasses.dataclass(frozen=True)
class FullySharded:
    axis: str
    base: PyTree
    min_size: int


def fully_sharded(axis: str, base: PyTree = None, *, min_size: int = 1024) -> FullySharded:
    """A `param_specs` that splits everything of a replica over the mesh axis `axis`.

    Each parameter is split along its longest dimension that divides, and its gradient and optimizer
    state with it, as in stage 3 of ZeRO and of Paddle's sharding. The replica's batch is split too,
    where it divides, and XLA gathers the weights as the step needs them.

    Args:
        axis: An axis of the mesh other than "data".
        base: `PartitionSpec`s over other axes to start from, such as for tensor parallelism.
        min_size: Leaves with fewer values are left as `base` has them.
    """
    return FullySharded(axis, base, min_size)


class Placed(NamedTuple):
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    spec: PartitionSpec


class Cut(NamedTuple):
    """Each device along "data" has `size` indices of a dimension. Beyond `length` is padding."""

    dimension: int
    size: int
    length: int

    @classmethod
    def best(cls, shape: tuple[int, ...], taken: Sequence[int], devices: int) -> Cut | None:
        """None if no dimension is long enough. Other axes split each in `taken` ways already.

        Slices of such a dimension would have to be dealt out anew within the replica.
        """
        cuts = [
            cls(i, -(-length // (devices * parts)) * parts, length)
            for i, (length, parts) in enumerate(zip(shape, taken, strict=True))
            if length >= devices * parts and devices > 1 and all(shape)
        ]

        def cost(cut: Cut) -> float:
            return cut.size * devices / cut.length + _WORTH_PADDING * (taken[cut.dimension] > 1)

        return min(cuts, key=cost, default=None)

    def of(self, shape: Sequence[int], length: int | None = None) -> tuple[int, ...]:
        """The shape of a slice, or that with another `length` in this dimension."""
        return *shape[: self.dimension], length or self.size, *shape[self.dimension + 1 :]

    def resized(self, x: jax.Array, length: int) -> jax.Array:
        """`x` with zeros added in this dimension, or with its padding taken off."""
        if x.shape[self.dimension] == length:
            return x
        edges = [
            (0, new - old, 0) for new, old in zip(self.of(x.shape, length), x.shape, strict=True)
        ]
        return lax.pad(x, jnp.zeros((), x.dtype), edges)


class Sliced(NamedTuple):
    """A leaf of a sharded optimizer's state."""

    path: tuple[Any, ...]
    """In the `TrainState`."""
    spec: PartitionSpec
    """Over the other axes."""
    cut: Cut

    @property
    def stored_spec(self) -> PartitionSpec:
        parts = [*self.spec, *[None] * (self.cut.dimension + 1 - len(self.spec))]
        parts[self.cut.dimension] = DATA_AXIS, *axes_of(PartitionSpec(parts[self.cut.dimension]))
        return PartitionSpec(*parts)


def resolve(specs: Any, tree: PyTree, mesh: Mesh | AbstractMesh, name: str) -> tuple[Placed, ...]:
    """Each leaf of `tree` with its spec, from a tree of specs, a prefix of one, or a policy."""
    policy = specs if isinstance(specs, FullySharded) else None
    if policy:
        _require_axis(policy.axis, mesh, _ARGUMENTS[name])
    placed = []
    for path, leaf, spec in _pairs(policy.base if policy else specs, tree, name):
        shape, where = tuple(jax.typeof(leaf).shape), f"{name}{jax.tree_util.keystr(path)}"
        spec = spec or PartitionSpec()
        _check(spec, shape, mesh, where)
        if policy and math.prod(shape) >= policy.min_size and policy.axis not in axes_of(spec):
            spec = _split_further(spec, shape, policy.axis, mesh)
        placed.append(Placed(path, shape, spec))
    return tuple(placed)


def as_given(tree: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """The specs of those leaves that are already split over the mesh's other axes, else None."""

    def spec(leaf: Any) -> PartitionSpec | None:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != mesh.shape:
            return None
        return sharding.spec if DATA_AXIS not in axes_of(sharding.spec) else None

    return jax.tree.map(spec, tree)


def restricted(spec: PartitionSpec, names: Collection[Any]) -> PartitionSpec:
    """`spec` without the axes that are not among `names`."""

    def entry(part: Any) -> Any:
        if part is PartitionSpec.UNCONSTRAINED:
            return part
        return tuple(name for name in axes_of(PartitionSpec(part)) if name in names) or None

    return PartitionSpec(*map(entry, spec.partitions))


def constrained(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Inside a step: `x` split as `spec` says, whatever the types of the axes."""
    if explicit := jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.reshard(x, restricted(spec, explicit))
    return jax.lax.with_sharding_constraint(x, spec)


def _pairs(specs: Any, tree: PyTree, name: str) -> Iterator[tuple[Any, Any, Any]]:
    """By path, because Flax's variables compare their metadata when trees are matched."""

    def is_spec(node: Any) -> bool:
        return node is None or isinstance(node, PartitionSpec)

    given = dict(jax.tree.leaves_with_path(specs, is_leaf=is_spec))
    unused = {path for path, spec in given.items() if spec is not None}
    for path, leaf in jax.tree.leaves_with_path(tree):
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in given), None)
        if prefix is None or not is_spec(given[prefix]):
            raise UsageError(
                f"{_ARGUMENTS[name]} has no PartitionSpec for {jax.tree_util.keystr(path)}. "
                f"Give a tree like {name} of PartitionSpecs, with None for what is not split."
            )
        unused.discard(prefix)
        yield path, leaf, given[prefix]
    if unused - {()}:
        stray = min(map(jax.tree_util.keystr, unused))
        raise UsageError(
            f"{_ARGUMENTS[name]} has a spec for {stray}, which is not in {name}; remove it."
        )


def _check(spec: PartitionSpec, shape: tuple[int, ...], mesh: Any, where: str) -> None:
    names = axes_of(spec)
    for axis in names:
        _require_axis(axis, mesh, f"The spec of {where}")
    if len(spec) > len(shape) or len(set(names)) < len(names):
        raise UsageError(
            f"{where} has shape {shape}, but its spec {spec} has more entries than that has "
            "dimensions, or names an axis twice."
        )
    for length, part in zip(shape, spec, strict=False):
        if length % (count := ways(part, mesh)):
            raise UsageError(
                f"{where} has shape {shape}, and {spec} splits its length {length} in {count}. "
                f"Use a length that is a multiple of {count}, or leave that dimension whole."
            )


def _require_axis(axis: Any, mesh: Any, subject: str) -> None:
    others = [name for name in mesh.axis_names if name != DATA_AXIS]
    if axis not in others:
        raise UsageError(
            f"{subject} names the axis {axis!r}, but a replica can be split only over the mesh's "
            f"axes beside {DATA_AXIS!r}, which are {others}. Add such an axis to the mesh."
        )


def ways(part: Any, mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in axes_of(PartitionSpec(part)))


def _split_further(
    spec: PartitionSpec, shape: tuple[int, ...], axis: str, mesh: Any
) -> PartitionSpec:
    parts = [*spec, *[None] * (len(shape) - len(spec))]
    lengths = [length // ways(part, mesh) for length, part in zip(shape, parts, strict=True)]
    fitting = [i for i, length in enumerate(lengths) if length % mesh.shape[axis] == 0]
    if fitting:
        longest = max(fitting, key=lengths.__getitem__)
        parts[longest] = (*axes_of(PartitionSpec(parts[longest])), axis)
    return PartitionSpec(*parts)
