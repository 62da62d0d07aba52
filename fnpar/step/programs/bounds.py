"""How large the integers of a traced program can get."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fnpar import _compat
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr

_KEEP = (*jaxprs.MOVES, "select_n", "max", "min", "reduce_max", "reduce_min", "neg", "abs")


def bounds(jaxpr: Jaxpr, inputs: Sequence[float] | None = None) -> list[float]:
    """For each result a limit on the magnitude of its values, which may be infinite.

    A float has one only if it is a cast of an integer.
    """
    program = jaxprs.opened(jaxpr)
    known = dict(zip(program.invars, inputs or (), strict=False))

    def read(atom: Any) -> float:
        if isinstance(atom, Literal):
            return float(np.abs(atom.val).max()) if _of_type(atom) < math.inf else math.inf
        return min(known.get(atom, math.inf), _of_type(atom))

    for equation in program.eqns:
        is_cast = equation.primitive.name == "convert_element_type"
        if is_cast or any(_of_type(var) < math.inf for var in equation.outvars):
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
    if name == "reduce_sum":
        operand: Any = equation.invars[0].aval
        return [operands[0] * math.prod(operand.shape[axis] for axis in params["axes"])]
    if name in ("add", "sub", "mul"):
        return [math.prod(operands) if name == "mul" and all(operands) else sum(operands)]
    return [max(operands[name == "select_n" :])] if name in _KEEP else []
