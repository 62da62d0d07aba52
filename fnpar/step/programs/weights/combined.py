"""Refuses another weight for gradients that are the replicas' weighted mean already."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Var

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope
from fnpar.step.programs.jaxprs import Equation, Jaxpr
from fnpar.step.programs.weights.factors import dense_operands, gives_weight, is_weighing, weigh

_SCOPE = "fnpar_combined"
_WEIGHT, _GRADIENT = "weight", "gradient"


def note_combined(grads: PyTree, weight: Any) -> None:
    """Notes in the traced program by which `weight` they were combined."""
    with jax.named_scope(_SCOPE):
        weigh(grads, weight)


def require_same_weights(jaxpr: Jaxpr) -> None:
    if any(map(_is_note, jaxprs.everywhere(jaxpr))):
        _follow(jaxprs.opened(jaxpr), {})


def _follow(program: Jaxpr, roles: dict[Any, Any]) -> None:
    """`roles` has the variables that are such a weight, and those made from such gradients."""
    for equation in program.eqns:
        operands, name = equation.invars, equation.primitive.name
        given = _of(operands, roles)
        if is_weighing(equation):
            weighted = gives_weight(equation)
            if _is_note(equation):
                roles |= dict.fromkeys(jaxprs.variables(operands), _GRADIENT)
                roles |= dict.fromkeys(operands[:weighted], _WEIGHT)
            elif _GRADIENT in given[weighted : len(dense_operands(equation))]:
                if weighted and given[0] != _WEIGHT:
                    raise UsageError(
                        "With shard=True, fnpar.gradients has combined the replicas' gradients, so "
                        "another weight cannot count any more. Give it count=, and give "
                        "apply_gradients the weight that it returns."
                    )
                roles.clear()
        elif name == "jit" or (name in jaxprs.CASTS and given == [_WEIGHT]):
            for body in jaxprs.bodies(equation):
                _follow(body, inner := dict(zip(body.invars, given, strict=True)))
                given = _of(body.outvars, inner)
            roles |= dict(zip(equation.outvars, given, strict=True))
        else:
            found = [] if jaxprs.bodies(equation) else list(given)
            for body in jaxprs.bodies(equation):
                _follow(body, inner := dict(zip(body.invars[::-1], given[::-1], strict=False)))
                found += _of(body.outvars, inner)
            # A derivative taken at a point that they lead to is a new gradient.
            if _GRADIENT in found and not Scope().of(equation).is_backward:
                roles |= dict.fromkeys(equation.outvars, _GRADIENT)


def _of(atoms: Any, roles: dict[Any, Any]) -> list[str | None]:
    return [roles.get(x) if isinstance(x, Var) else None for x in atoms]


def _is_note(equation: Equation) -> bool:
    return is_weighing(equation) and str(equation.source_info.name_stack).endswith(_SCOPE)
