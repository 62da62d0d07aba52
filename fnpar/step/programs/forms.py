"""Traces a function under whichever view of the mesh it was written for.

A step runs with "data" manual and the other axes automatic, and most functions are traced just so.
But `out_sharding=` needs Explicit axes, a spec that names "data" needs that axis not to be manual,
and `shard_map(mesh=mesh)` needs the user's very mesh.
"""

from __future__ import annotations

import dataclasses
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import DATA_AXIS
from fnpar.step.layout import Layout
from fnpar.step.programs.inner_maps import splits_data
from fnpar.step.programs.jaxprs import Jaxpr, everywhere, under_mesh
from fnpar.step.sharding import restricted, ways

_COLLECTIVE = re.compile(r"\b(p(sum|mean|max|min|permute|vary)|all_gather|all_to_all|collectives)")
_ABOUT_SHARDING = re.compile("mesh|shard|PartitionSpec|manual", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function, and what it is to be traced with."""

    function: Callable[..., PyTree]
    shapes: tuple[PyTree, ...]
    specs: Sequence[PartitionSpec]
    """One for each leaf of `shapes`, whose places the next two give."""
    batch: range
    shared: range
    axes: Mapping[str, int]
    """The sizes of the axes that its collectives may name."""

    def trace(self, mesh: AbstractMesh, times: int = 1) -> tuple[Jaxpr, Any]:
        """The program and the structure of its results, for a batch so many `times` as large."""
        leaves, structure = flatten(self.shapes)
        for i in self.batch:
            leaves[i] = leaves[i].update(shape=(leaves[i].shape[0] * times, *leaves[i].shape[1:]))
        typed = (_typed(x, spec, mesh) for x, spec in zip(leaves, self.specs, strict=True))
        with under_mesh(mesh):
            axes = list(self.axes.items())
            make = jax.make_jaxpr(self.function, axis_env=axes, return_shape=True)
            jaxpr, results = make(*structure.unflatten(typed))
        return jaxpr, jax.tree.structure(results)


def trace(call: Call, layout: Layout) -> tuple[Jaxpr, Any, AbstractMesh]:
    """As `call.trace`, with the first mesh that suits it."""
    errors = {}
    for mesh in dict.fromkeys(_meshes(layout)):
        try:
            jaxpr, structure = call.trace(mesh)
        except AssertionError as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if error.args or not _COLLECTIVE.search(f"{last.name} {last.line}"):
                raise
            raise UsageError(
                f"JAX cannot check the collective at {last.filename}:{last.lineno}, since the "
                "replicas are no axis of the shard_map round it. Give that check_vma=False."
            ) from error
        except Exception as error:  # JAX's errors about sharding have no common class.
            is_users = isinstance(error, UsageError | LookupError | AttributeError | NameError)
            if is_users or not _ABOUT_SHARDING.search(f"{type(error).__name__}: {error}"):
                raise
            errors[mesh] = error
        else:
            # JAX 0.10 lets a `shard_map` split over an axis that is manual already.
            if mesh != layout.inner_mesh or not any(map(splits_data, everywhere(jaxpr))):
                return jaxpr, structure, mesh
    given = errors[_view(layout, layout.devices, layout.axis_types)]
    if len(set(map(str, errors.values()))) == 1:
        raise given
    raise UsageError(
        f"JAX cannot trace this function on the mesh {dict(layout.mesh.shape)}: {given}\n"
        "It gets one replica's arrays, which the mesh's own \"data\" axis would split once more. "
        "If that is the cause, do not tie it to the mesh: write jax.shard_map(f, in_specs=..., "
        "out_specs=...) without mesh=, and PartitionSpec(...) for NamedSharding(mesh, ...); and "
        "keep arrays that were made on the mesh in the state, not in the function's closure."
    ) from given


def _meshes(layout: Layout) -> Iterator[AbstractMesh]:
    """With one device along "data", a spec that names it leaves a replica's arrays whole."""
    automatic = (AxisType.Auto,) * len(layout.axis_types)
    yield layout.inner_mesh
    yield _view(layout, 1, automatic)
    yield _view(layout, 1, layout.axis_types)
    yield _view(layout, layout.devices, layout.axis_types)
    yield _view(layout, layout.devices, automatic)


def _view(layout: Layout, devices: int, types: tuple[AxisType, ...]) -> AbstractMesh:
    sizes = {**layout.mesh.shape, DATA_AXIS: devices}
    return layout.mesh.abstract_mesh.update(axis_sizes=tuple(sizes.values()), axis_types=types)


def _typed(x: Any, spec: PartitionSpec, mesh: AbstractMesh) -> jax.ShapeDtypeStruct:
    """The type that `x` would have under plain `jit`, as far as its shape divides."""
    spec = restricted(spec, mesh.explicit_axes)
    if any(length % ways(part, mesh) for length, part in zip(x.shape, spec, strict=False)):
        spec = restricted(spec, set(mesh.explicit_axes) - {DATA_AXIS})
    sharding = NamedSharding(mesh, spec)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)


def with_auto_axes(function: Callable[..., PyTree], first: PyTree, *others: Any) -> PyTree:
    """Calls a function that knows nothing of Explicit axes, and gives a tree like its first."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function(first, *others)
    leaves, structure = flatten((first, *others))
    arrays = {id(x): x for x in leaves if isinstance(x, jax.Array)}  # Equal ones stay the same.

    def call(cast: dict[int, jax.Array]) -> PyTree:
        return function(*structure.unflatten(cast.get(id(x), x) for x in leaves))

    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, first)
    return jax.sharding.auto_axes(call, out_sharding=specs)(arrays)
