"""Makes the collectives in a loss right for replicas of unequal weights.

A strategy multiplies each replica's gradient by its weight w. What a collective's derivative sends
from replica s to replica r must then count w_s / w_r times, but JAX took the derivative before any
weight was known. So the traced program is corrected afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from fnpar._errors import UsageError
from fnpar.step.programs import jaxprs, means
from fnpar.step.programs.derivatives import Scope, is_collective_in_loss, scoped, site
from fnpar.step.programs.factors import UNCLEAR, Factors, Product, gives_weight
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.programs.replicas import is_over_replicas


def matter(jaxpr: Jaxpr) -> bool:
    """Whether the program has both a weight and a collective that it could bear on."""
    equations = list(jaxprs.everywhere(jaxpr))
    if not (any(map(gives_weight, equations)) and any(map(is_over_replicas, equations))):
        return False
    return any(is_collective_in_loss(x, scope) for x, scope, _ in scoped(jaxpr, Scope()))


def run(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
    """Runs a program without jitted functions, with its collectives corrected."""
    forward = {
        site(equation)
        for equation, scope, _ in scoped(jaxpr, Scope())
        if is_collective_in_loss(equation, scope) and not scope.is_backward
    }
    return _Correction(means.divisions(jaxpr), forward).run(jaxpr, args, Scope(), (), None)


@dataclasses.dataclass(frozen=True)
class _Correction:
    divisions: Collection[Equation]
    forward: Collection[Hashable]
    """The sites of the collectives in forward passes."""

    def run(
        self, jaxpr: Jaxpr, args: Sequence[Any], outer: Scope, outputs: Collection[int], weight: Any
    ) -> Values:
        factors = Factors(jaxprs.opened(jaxpr), outer, outputs)
        needs = {
            equation: product
            for equation, product in factors.of.items()
            if product is not None and self._needs_weight(equation, outer.of(equation))
        }

        def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
            values, scope = list(map(read, equation.invars)), outer.of(equation)
            own = _value(needs[equation], weight, read, equation) if equation in needs else None
            inside = (x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body))
            if jaxprs.bodies(equation) and (own is not None or any(map(gives_weight, inside))):

                def inner(body: Jaxpr, args: Sequence[Any]) -> Values:
                    fits = len(jaxprs.opened(body).outvars) == len(equation.outvars)
                    wanted = factors.outputs(equation) if fits and own is not None else ()
                    return self.run(body, args, scope, wanted, own)

                return jaxprs.descend(equation, values, inner)
            if own is None:
                return jaxprs.bind(equation, values)
            if equation in self.divisions:
                return [means.over_all(values[0], values[1], own != 0)]
            if site(equation) not in self.forward or scope.transpositions > 1:
                raise _refusal(equation, "is in a custom_vjp or in a second derivative")
            return _weighted(equation, values, own)

        return jaxprs.evaluate(jaxpr, args, apply, _order(jaxpr, needs, factors.makers))

    def _needs_weight(self, equation: Equation, scope: Scope) -> bool:
        inside = (x[:2] for body in jaxprs.bodies(equation) for x in scoped(body, scope))
        return any(
            x in self.divisions or (is_collective_in_loss(x, own) and own.is_backward)
            for x, own in ((equation, scope), *inside)
        )


def _value(product: Product, outer: Any, read: Callable[[Any], Any], user: Equation) -> jax.Array:
    if product == UNCLEAR:
        raise _refusal(user, "leads to gradients that are then scaled in different ways")
    value = jnp.float32(1)
    for var, power in product:
        factor = jnp.asarray(outer if var is None else read(var), jnp.float32).reshape(())
        value *= jnp.where(factor != 0, factor**power, 0)
    return value


def _weighted(equation: Equation, cotangents: Values, weight: jax.Array) -> Values:
    """A replica of weight 0 sends nothing, whatever it holds."""
    sent = [jnp.where(weight != 0, x * weight, 0) for x in cotangents]
    received = zip(jaxprs.bind(equation, sent), cotangents, strict=True)
    return [(x / jnp.where(weight != 0, weight, 1)).astype(like.dtype) for x, like in received]


def _order(
    jaxpr: Jaxpr, needs: Mapping[Equation, Product], makers: Mapping[Any, Equation]
) -> list[Equation]:
    """The program's own, except that a weight is worked out before it is first needed."""
    equations = jaxprs.opened(jaxpr).eqns
    order: dict[Equation, None] = {}
    for equation in equations:
        pending, early = [var for var, _ in needs.get(equation, ())], set()
        while pending:
            maker = makers.get(pending.pop())
            if maker and maker not in order and maker not in early:
                if maker in needs or any(map(_is_mutable, maker.invars)):
                    raise _refusal(equation, "comes before the weight can be known")
                early.add(maker)
                pending += jaxprs.variables(maker.invars)
        order |= dict.fromkeys(filter(early.__contains__, equations) if early else ())
        order[equation] = None
    return list(order)


def _is_mutable(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _refusal(equation: Equation, problem: str) -> UsageError:
    inside = (x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body))
    line = source_info_util.summarize(next(filter(is_over_replicas, inside), equation).source_info)
    return UsageError(
        f"The loss communicates between replicas at {line}, and that {problem}, "
        "so its derivative cannot be given the replicas' weights. Count the "
        "examples from the batch, give apply_gradients the gradient as jax.grad or "
        "fnpar.gradients(..., count=) returns it, and leave all scaling to the optimizer."
    )
