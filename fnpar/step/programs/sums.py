"""Keeps the true value of an integer sum that may have outgrown its 32 bits.

Such a sum has a rough twin in float32, which follows it through the step's arithmetic. Wherever
the two disagree, the integer has wrapped, and comparisons and floats are made from the twin.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values

_SCOPE = "fnpar_true_sum"
# The lowest 32 bits of these are right, whether or not their operands have wrapped.
_MODULAR = (*jaxprs.LINEAR, "mul", "cumsum", "psum", "select_n")
_BY_SIZE = ("convert_element_type", "max", "min", "abs", "sign", "div", *jaxprs.COMPARISONS)


def true_sum(total: jax.Array, terms: jax.Array) -> jax.Array:
    """`total`, with a note that it stands for the sum over the leading axis of `terms`."""
    rough = terms.astype(jnp.float32).sum(0)
    with jax.named_scope(_SCOPE):
        return lax.optimization_barrier((total, rough))[0]


def has_wrapped(total: jax.Array, rough: jax.Array) -> jax.Array:
    return jnp.abs(total.astype(jnp.float32) - rough) > 2.0**31


def matter(jaxpr: Jaxpr) -> bool:
    return any(map(_is_note, jaxprs.everywhere(jaxpr)))


def run(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
    return _run(jaxpr, args, {})


def _run(jaxpr: Jaxpr, args: Sequence[Any], twins: dict[Any, jax.Array]) -> Values:
    def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
        name, values = equation.primitive.name, list(map(read, equation.invars))
        if _is_note(equation):
            twins[equation.outvars[0]] = values[1]
            return values
        wide = twins.keys() & jaxprs.variables(equation.invars)
        has_note = any(map(matter, jaxprs.bodies(equation)))
        if name == "jit" and (wide or has_note):
            (body,) = jaxprs.bodies(equation)
            inner = _renamed(twins, equation.invars, body.invars)
            results = _run(equation.params["jaxpr"], values, inner)
            twins.update(_renamed(inner, body.outvars, equation.outvars))
            return results
        if has_note:
            return jaxprs.descend(equation, values, run)
        results = jaxprs.bind(equation, values)
        if not wide or name not in (*_MODULAR, *_BY_SIZE):
            return results
        floats = [
            twins[atom] if isinstance(atom, Var) and atom in wide else jnp.float32(x)
            for atom, x in zip(equation.invars, values, strict=True)
        ]
        if name == "select_n":
            floats[0] = values[0]
        rough = floats if name == "convert_element_type" else jaxprs.bind(equation, floats)
        if jnp.issubdtype(results[0].dtype, jnp.integer):
            twins.update(zip(equation.outvars, rough, strict=True))
            if name in _MODULAR:
                return results
        if name in ("max", "min"):
            true = jnp.where(rough[0] == floats[0], values[0], values[1])
        elif name == "abs":
            true = jnp.where(rough[0] == floats[0], values[0], -values[0])
        else:
            true = rough[0].astype(results[0].dtype)
        wraps = functools.reduce(operator.or_, (has_wrapped(read(x), twins[x]) for x in wide))
        return [jnp.where(wraps, true, results[0])]

    return jaxprs.evaluate(jaxpr, args, apply)


def _renamed(twins: dict[Any, jax.Array], old: Any, new: Any) -> dict[Any, jax.Array]:
    return {y: twins[x] for x, y in zip(old, new, strict=True) if isinstance(x, Var) and x in twins}


def _is_note(equation: Equation) -> bool:
    is_barrier = equation.primitive.name == "optimization_barrier"
    return is_barrier and _SCOPE in str(equation.source_info.name_stack)
