"""How large the integers of a traced program can get, and the high bits of sums that wrap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from fnpar import _compat
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr

_KEEP = (
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"),
    *("concatenate", "stack", "select_n", "max", "min", "reduce_max", "reduce_min", "neg", "abs"),
    *("stop_gradient", "sharding_constraint", "copy"),
)
_CARRIED, _HIGH = "fnpar_carried", "fnpar_high_bits"


def high_bits(x: jax.Array) -> jax.Array:
    """All but the lowest 16. As a result of a step, they are those that `carried` has noted."""
    with jax.named_scope(_HIGH):
        return (lax.shift_right_logical if x.dtype == jnp.uint32 else lax.shift_right_arithmetic)(
            x, np.asarray(16, x.dtype)
        )


def carried(total: jax.Array, high: jax.Array) -> jax.Array:
    """`total`, a sum that may have wrapped, with a note of the sum of its terms' `high_bits`."""
    with jax.named_scope(_CARRIED):
        return lax.optimization_barrier((total, high))[0]


def with_carries(jaxpr: Jaxpr) -> Jaxpr:
    """The program, but with the noted `high_bits` among its results."""
    program, noted, true = jaxprs.opened(jaxpr), {}, {}
    for equation in program.eqns:
        if equation.primitive.name == "optimization_barrier" and _is_in(equation, _CARRIED):
            noted[equation.outvars[0]] = equation.outvars[1]
        elif noted and _is_in(equation, _HIGH):
            for var in noted.keys() & jaxprs.variables(equation.invars):
                true[equation.outvars[0]] = noted[var]
    if not true:
        return jaxpr
    results = [x if isinstance(x, Literal) else true.get(x, x) for x in program.outvars]
    return jaxpr.replace(jaxpr=program.replace(outvars=results))


def _is_in(equation: Equation, name: str) -> bool:
    return str(equation.source_info.name_stack).endswith(name)


def bounds(jaxpr: Jaxpr, inputs: Sequence[float] | None = None) -> list[float]:
    """For each result a limit on the magnitude of its values, which may be infinite."""
    program = jaxprs.opened(jaxpr)
    known = dict(zip(program.invars, inputs or (), strict=False))

    def read(atom: Any) -> float:
        if isinstance(atom, Literal):
            return float(np.abs(atom.val).max()) if _of_type(atom) < math.inf else math.inf
        return min(known.get(atom, math.inf), _of_type(atom))

    for equation in program.eqns:
        if any(_of_type(var) < math.inf for var in equation.outvars):
            found = _of_results(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, found, strict=False))
    return list(map(read, program.outvars))


def _of_type(atom: Any) -> float:
    dtype = getattr(atom.aval, "dtype", float)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max + 1
    return 1 if dtype == jnp.bool_ else math.inf


def _of_results(equation: Equation, operands: list[float]) -> list[float]:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return bounds(params["jaxpr"], operands)
    if name == "scan":  # A carried value is bounded if each turn adds at most so much to it.
        fixed, count = _compat.scan_operands(params)
        first, far = operands[fixed : fixed + count], 2**30
        gains = []
        for i, start in enumerate(first):
            turns = (
                bounds(params["jaxpr"], [*operands[:fixed], *[math.inf] * i, value])[i]
                for value in (0, far)
                if start < far
            )
            gain, later = tuple(turns) or (math.inf, math.inf)
            gains.append(start + gain * params["length"] if later <= far + gain else math.inf)
        rows = bounds(params["jaxpr"], operands[:fixed])[count:]
        return gains + rows
    if name == "optimization_barrier":
        return operands
    if name.startswith("shift_right") and isinstance(by := equation.invars[1], Literal):
        return [operands[0] / 2 ** int(by.val)]
    if name == "reduce_sum":
        operand: Any = equation.invars[0].aval
        return [operands[0] * math.prod(operand.shape[axis] for axis in params["axes"])]
    if name in ("add", "sub", "mul"):
        return [math.prod(operands) if name == "mul" and all(operands) else sum(operands)]
    return [max(operands[name == "select_n" :])] if name in _KEEP else []
