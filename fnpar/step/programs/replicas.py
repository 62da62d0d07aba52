"""Carries out the collectives of a traced step on devices, each of which may hold many replicas.

While a step is traced, "data" and `REPLICA_AXES` are axes with one index for each replica, and
fnpar's own exchange knows the devices by another name.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from fnpar import _compat, collectives
from fnpar._errors import UsageError
from fnpar.collectives import DATA_AXIS, REPLICA_AXES, STEP_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Handler, Jaxpr, Run, Values
from fnpar.step.programs.operations import in_float32, in_turns, on_whole
from fnpar.strategies import MARKS

DEVICE_AXIS, LOCAL_AXIS = STEP_AXES
_NAMES = DATA_AXIS, *REPLICA_AXES
_BOUND = DATA_AXIS, LOCAL_AXIS
_KNOWN = "psum", "pmax", "pmin", "all_gather", "all_to_all", "reduce_scatter", "ppermute"


def is_over_replicas(equation: Equation) -> bool:
    return any(name in _NAMES for name in jaxprs.axis_names(equation))


def may_differ(jaxpr: Jaxpr, inputs: Sequence[bool], axis: str = LOCAL_AXIS) -> list[bool]:
    """Which results may differ along one of `STEP_AXES`, if those inputs do.

    It errs towards true, and is much quicker than asking `vmap`.
    """
    program = jaxprs.opened(jaxpr)
    differing = set(itertools.compress(program.invars, inputs))

    def differs(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in differing

    for equation in program.eqns:
        results = results_differ(equation, list(map(differs, equation.invars)), axis)
        differing.update(itertools.compress(equation.outvars, results))
    return list(map(differs, program.outvars))


def results_differ(equation: Equation, operands: list[bool], axis: str) -> Iterable[bool]:
    """The same for one equation. The answer may go on beyond its last result."""
    name, params, bodies = equation.primitive.name, equation.params, jaxprs.bodies(equation)
    if equation.primitive in MARKS:
        return itertools.repeat(False)
    if any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.outvars):
        return itertools.repeat(True)
    if _are_told_apart(equation, axis):
        is_same = name in ("psum", "pmax", "pmin", "all_gather") and not params["axis_index_groups"]
        return itertools.repeat(not is_same)
    if name in ("jit", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call"):
        return may_differ(bodies[0], operands, axis)
    if name == "cond" and not operands[0]:
        return map(
            any, zip(*(may_differ(body, operands[1:], axis) for body in bodies), strict=True)
        )
    if name == "scan":
        first, count = _compat.scan_operands(params)
        while True:
            results, carried = (
                may_differ(bodies[0], operands, axis),
                operands[first : first + count],
            )
            grown = list(map(operator.or_, carried, results))
            if grown == carried:
                return carried + results[count:]
            operands[first : first + count] = grown
    inside = (x for body in bodies for x in jaxprs.everywhere(body))
    return itertools.repeat(any(operands) or any(_are_told_apart(x, axis) for x in inside))


def _are_told_apart(equation: Equation, axis: str) -> bool:
    if equation.primitive.name == "io_callback" and equation.outvars:
        return True
    return any(name in (*_NAMES, axis) for name in jaxprs.axis_names(equation))


@dataclasses.dataclass(frozen=True)
class Replicas:
    """Those of a device, inside the `shard_map` and the `vmap`."""

    per_device: int
    is_batched: bool
    """If not, there is one, and the `vmap` does no more than bind its axis."""

    @property
    def index(self) -> jax.Array:
        return lax.axis_index(_BOUND if self.is_batched else DATA_AXIS)

    def handler(self, equation: Equation) -> Handler | None:
        if DEVICE_AXIS in jaxprs.axis_names(equation):
            # JAX 0.10 refuses groups under any `vmap`, even if no operand is batched.
            is_grouped = equation.params.get("axis_index_groups")
            return in_turns(_over_devices) if is_grouped else _over_devices
        return self._collective if is_over_replicas(equation) else None

    def _collective(self, equation: Equation, values: Values, run: Run) -> Values:
        name, groups = equation.primitive.name, equation.params.get("axis_index_groups")
        if name == "axis_index":
            return [self.index]
        others = tuple(axis for axis in jaxprs.axis_names(equation) if axis not in _NAMES)
        if name in ("psum", "pmax", "pmin") and not groups:
            if name != "psum":
                everywhere = jaxprs.over(equation, lambda x: _BOUND if x in _NAMES else (x,))
                return in_float32(everywhere, values, run)
            within = jaxprs.over(equation, lambda x: () if x in _NAMES else (x,))
            return collectives.sum(in_float32(within, values, run), _BOUND)
        if name == "all_gather" and not groups and not others:
            at, rows = (
                equation.params["all_gather_dimension"],
                collectives.all_gather(values, _BOUND),
            )
            rows = [jnp.moveaxis(x, 0, at) for x in rows]
            return [lax.collapse(x, at, at + 2) for x in rows] if equation.params["tiled"] else rows
        if self.per_device == 1:
            results = (in_turns(_over_devices) if groups else _over_devices)(equation, values, run)
            # So that `vmap` learns that they differ between replicas.
            return [lax.select(self.index >= 0, x, x) for x in results]
        if others or name not in _KNOWN:
            raise UsageError(
                f"jax.lax.{name} over {jaxprs.axis_names(equation)} cannot run with "
                f"{self.per_device} replicas on a device. Use one call for the replicas and one "
                'for the other axes, or give each replica a device along "data".'
            )
        return on_whole(
            lambda *x: self._from_all(equation, collectives.all_gather(list(x), _BOUND), groups),
            values,
        )

    def _from_all(self, equation: Equation, rows: Values, groups: Any) -> Values:
        """This replica's result, from the operands of all."""
        count = len(rows[0])
        if equation.primitive.name == "ppermute":
            senders = {target: source for source, target in equation.params["perm"]}
            sender = jnp.array([senders.get(i, -1) for i in range(count)])[self.index]
            return [jnp.where(sender >= 0, x[sender], jnp.zeros_like(x[0])) for x in rows]
        table = np.array(groups or [range(count)])
        group, place = jnp.divmod(jnp.asarray(table.argsort(None))[self.index], table.shape[1])
        within = equation.replace(params={**equation.params, "axis_index_groups": None})
        within = jaxprs.over(within, lambda _: ("fnpar_group",))
        members = [x[jnp.asarray(table)[group]] for x in rows]
        results = jax.vmap(lambda x: jaxprs.bind(within, x), axis_name="fnpar_group")(members)
        return [x[place] for x in results]


def _over_devices(equation: Equation, values: Values, run: Run) -> Values:
    renamed = jaxprs.over(equation, lambda x: (DATA_AXIS if x in (DEVICE_AXIS, *_NAMES) else x,))
    return in_float32(renamed, values, run)
