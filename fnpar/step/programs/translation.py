"""Carries a program from the mesh that it was traced under to the one that a step runs on.

Types with Explicit axes become constraints on automatic ones, and "data" leaves every spec.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar.collectives import DATA_AXIS, axes_of
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Handler, Run, Values
from fnpar.step.programs.operations import in_turns, vmap_refuses
from fnpar.step.sharding import restricted

_PART_AXIS = "fnpar_part"

# Every `shard_map` becomes an unchecked one, in which values have no types to cast between.
_CASTS = ("pvary", "fnpar_as_invariant")
_UNCHECKED = {"psum_invariant": lax.psum_p, "all_gather_invariant": lax.all_gather_p}


def is_foreign(equation: Equation) -> bool:
    """Whether it names the mesh as it is outside a step, or checks types that we would not keep."""
    values = jax.tree.leaves(list(equation.params.values()))
    meshes = (x.mesh for x in values if isinstance(x, NamedSharding) and not x.mesh.empty)
    is_checked = equation.primitive.name == "shard_map" and equation.params["check_vma"]
    return is_checked or any(DATA_AXIS not in mesh.manual_axes for mesh in meshes)


@dataclasses.dataclass(frozen=True)
class Translation:
    """A rule for `jaxprs.rewriter`.

    An inner `shard_map` that splits over "data" cuts one replica's arrays into `parts`, and there
    the name means those. So it computes what it would under plain `jit` from the same arrays.
    """

    parts: int | None = None
    is_mapped: bool = False
    """Whether the parts differ, and a `vmap` runs over them."""

    def __call__(self, equation: Equation) -> Handler:
        if equation.primitive.name == "shard_map":
            return self._shard_map
        if jaxprs.bodies(equation):
            return _inlined if equation.primitive.name == "jit" else jaxprs.descend
        return in_turns(self._plain) if self.is_mapped and vmap_refuses(equation) else self._plain

    def _plain(self, equation: Equation, values: Values, _: Run) -> Values:
        name, old = equation.primitive.name, equation.params
        if name in _CASTS:
            return values
        if name == "sharding_constraint":
            return [_constrained(values[0], old["sharding"].spec)]
        if name != "reshard":
            params = jaxprs.meshless(old)
            if name in _UNCHECKED:
                params = {"axis_index_groups": None, **params}
            primitive = _UNCHECKED.get(name, equation.primitive)
            values = self._bind(equation.replace(primitive=primitive, params=params), values)
        if not any(isinstance(x, NamedSharding) and x.mesh.explicit_axes for x in old.values()):
            return values
        pairs = zip(values, equation.outvars, strict=True)
        return [_constrained(x, _typed_spec(var.aval.sharding)) for x, var in pairs]

    def _bind(self, equation: Equation, values: Values) -> Values:
        names = jaxprs.axis_names(equation)
        if self.parts is None or DATA_AXIS not in names:
            return jaxprs.bind(equation, values)
        part = () if self.parts == 1 and len(names) > 1 else (_PART_AXIS,)
        equation = jaxprs.over(equation, lambda name: part if name == DATA_AXIS else (name,))
        if self.is_mapped or not part:
            return jaxprs.bind(equation, values)
        alike = jax.vmap(
            lambda: jaxprs.bind(equation, values), axis_name=_PART_AXIS, axis_size=self.parts
        )
        return [x[0] for x in alike()]

    def _shard_map(self, equation: Equation, values: Values, _: Run) -> Values:
        params, sizes = equation.params, equation.params["mesh"].shape
        inputs, outputs, manual = (
            params["in_specs"],
            params["out_specs"],
            params["newly_manual_axes"],
        )
        if any(spec.reduced or spec.unreduced for spec in (*inputs, *outputs)):
            raise UsageError(
                f"A shard_map in a step cannot have reduced or unreduced specs, but has {inputs} "
                f"and {outputs}. Use plain ones, and return jax.lax.psum(x, axis) for a sum."
            )
        inner = self
        if DATA_AXIS in manual:
            splits = any(DATA_AXIS in axes_of(spec) for spec in (*inputs, *outputs))
            inner = Translation(sizes[DATA_AXIS], splits and sizes[DATA_AXIS] > 1)
        names = set(manual) & set(jax.sharding.get_abstract_mesh().auto_axes)

        def body(*args: Any) -> Values:
            return jaxprs.rewriter(inner)(params["jaxpr"], args)

        function: Callable[..., Values] = body
        if names:
            function = jax.shard_map(
                body,
                in_specs=tuple(restricted(spec, names) for spec in inputs),
                out_specs=[restricted(spec, names) for spec in outputs],
                axis_names=names,
                check_vma=False,
            )
        if inner is self or not inner.is_mapped:
            return function(*values)
        cut = [_Cut.of(spec, sizes) for spec in inputs]
        results = jax.vmap(
            function,
            tuple(0 if how else None for how in cut),
            axis_name=_PART_AXIS,
            axis_size=inner.parts,
        )(*(how.split(x) if how else x for how, x in zip(cut, values, strict=True)))
        joins = map(functools.partial(_Cut.of, sizes=sizes), outputs)
        return [how.join(x) if how else x[0] for how, x in zip(joins, results, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Cut:
    """How a spec deals one dimension out over "data"."""

    dimension: int
    before: int
    """The devices along the axes that it lists before that one."""
    parts: int

    @classmethod
    def of(cls, spec: PartitionSpec, sizes: Any) -> _Cut | None:
        for dimension, entry in enumerate(spec):
            if DATA_AXIS in (names := axes_of(PartitionSpec(entry))):
                before = math.prod(sizes[name] for name in names[: names.index(DATA_AXIS)])
                return cls(dimension, before, sizes[DATA_AXIS])
        return None

    def split(self, x: jax.Array) -> jax.Array:
        at, shape = self.dimension, jnp.shape(x)
        blocks = jnp.reshape(x, (*shape[:at], self.before, self.parts, -1, *shape[at + 1 :]))
        return lax.collapse(jnp.moveaxis(blocks, at + 1, 0), at + 1, at + 3)

    def join(self, x: jax.Array) -> jax.Array:
        at = self.dimension
        blocks = x.reshape(*x.shape[: at + 1], self.before, -1, *x.shape[at + 2 :])
        return lax.collapse(jnp.moveaxis(blocks, 0, at + 1), at, at + 3)


def _inlined(equation: Equation, values: Values, run: Run) -> Values:
    """A jitted function, with constraints for the shardings that it was given."""

    def placed(values: Values, shardings: Any) -> Values:
        pairs = zip(values, shardings, strict=True)
        return [_constrained(x, to.spec) if isinstance(to, NamedSharding) else x for x, to in pairs]

    results = run(equation.params["jaxpr"], placed(values, equation.params["in_shardings"]))
    return placed(results, equation.params["out_shardings"])


def _typed_spec(sharding: NamedSharding) -> PartitionSpec:
    """A type says nothing of automatic axes."""
    rest = PartitionSpec.UNCONSTRAINED if sharding.mesh.auto_axes else None
    return PartitionSpec(*(entry or rest for entry in sharding.spec.partitions))


def _constrained(x: Any, spec: PartitionSpec) -> Any:
    free = jax.sharding.get_abstract_mesh().auto_axes
    return lax.with_sharding_constraint(x, restricted(spec, free)) if free and spec else x
