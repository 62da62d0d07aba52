"""Carries a program from the mesh that it was traced under to the one that a step runs on.

Types with Explicit axes become constraints on automatic ones, and "data" leaves every spec.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar.collectives import DATA_AXIS, REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.inner_maps import InnerMaps, needs_no_mesh, takes_data
from fnpar.step.programs.jaxprs import Equation, Handler, Run, Values
from fnpar.step.sharding import restricted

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
    """A rule for `jaxprs.rewriter`."""

    maps: InnerMaps
    devices: int | None = None
    """Inside a `shard_map` that has taken "data": the size that it was traced with."""

    def __call__(self, equation: Equation) -> Handler:
        if equation.primitive.name == "shard_map":
            return self._shard_map
        if jaxprs.bodies(equation):
            return _inlined if equation.primitive.name == "jit" else jaxprs.descend
        return self._plain

    def _plain(self, equation: Equation, values: Values, _: Run) -> Values:
        name, old = equation.primitive.name, equation.params
        if name == "optimization_barrier":
            return lax.optimization_barrier(values)
        if name == "sharding_constraint":
            return [_constrained(values[0], old["sharding"].spec)]
        pairs = zip(values, equation.invars, strict=True)
        if any(getattr(x, "shape", ()) != getattr(var.aval, "shape", ()) for x, var in pairs):
            raise needs_no_mesh(equation)
        if name not in (*_CASTS, "reshard"):
            values = self._bind(equation, values)
        if equation in self.maps.means:
            values = [lax.pmean(x, REPLICA_AXES) * self.devices for x in values]
        if equation in self.maps.shares:
            values = [x * self.maps.shares[equation] for x in values]
        if not any(isinstance(x, NamedSharding) and x.mesh.explicit_axes for x in old.values()):
            return values
        results = zip(values, equation.outvars, strict=True)
        return [_constrained(x, _typed_spec(var.aval.sharding)) for x, var in results]

    def _bind(self, equation: Equation, values: Values) -> Values:
        name, params = equation.primitive.name, jaxprs.meshless(equation.params)
        if name in _UNCHECKED:
            params = {"axis_index_groups": None, **params}
        equation = equation.replace(
            primitive=_UNCHECKED.get(name, equation.primitive), params=params
        )
        if self.devices and DATA_AXIS in jaxprs.axis_names(equation):
            other = REPLICA_AXES if name == "axis_index" else ()
            equation = jaxprs.over(equation, lambda axis: other if axis == DATA_AXIS else (axis,))
        return jaxprs.bind(equation, values)

    def _shard_map(self, equation: Equation, values: Values, _: Run) -> Values:
        params, inner, body = equation.params, self, equation.params["jaxpr"]
        inputs, outputs = params["in_specs"], params["out_specs"]
        if any(spec.reduced or spec.unreduced for spec in (*inputs, *outputs)):
            raise UsageError(
                f"A shard_map in a step cannot have reduced or unreduced specs, but has {inputs} "
                f"and {outputs}. Use plain ones, and return jax.lax.psum(x, axis) for a sum."
            )
        if takes_data(equation):
            inner = Translation(self.maps, params["mesh"].shape[DATA_AXIS])
            body, values = self.maps.call(equation, values)

        def function(*args: Any) -> Values:
            return jaxprs.rewriter(inner)(body, args)

        names = set(params["newly_manual_axes"]) & set(jax.sharding.get_abstract_mesh().auto_axes)
        if not names:
            return function(*values)
        return jax.shard_map(
            function,
            in_specs=tuple(restricted(spec, names) for spec in inputs),
            out_specs=[restricted(spec, names) for spec in outputs],
            axis_names=names,
            check_vma=False,
        )(*values)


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
