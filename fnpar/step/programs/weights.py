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
from fnpar.collectives import ASSUMED_WEIGHT
from fnpar.step.programs import jaxprs, means
from fnpar.step.programs.derivatives import Scope, is_collective_in_loss, scoped, site
from fnpar.step.programs.factors import UNCLEAR, Factors, Product, gives_weight
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.programs.replicas import is_over_replicas

Weight = jax.Array | str | None
"""A replica's, or why it cannot be known, or None where none was given."""


def matter(jaxpr: Jaxpr) -> bool:
    """Whether the program has both a weight and a collective that it could bear on."""
    equations = list(jaxprs.everywhere(jaxpr))
    moves = any(x.invars and (is_over_replicas(x) or _assumes_weight(x)) for x in equations)
    return moves and any(map(gives_weight, equations))


def run(jaxpr: Jaxpr, args: Sequence[Any], shared: Collection[int]) -> Values:
    """Runs a program without jitted functions, with its collectives corrected."""
    forward = {
        site(equation)
        for equation, scope, _ in scoped(jaxpr, Scope())
        if is_collective_in_loss(equation, scope) and not scope.is_backward
    }
    correction = _Correction(means.divisions(jaxpr), forward)
    return correction.run(jaxpr, args, Factors(jaxprs.opened(jaxpr), Scope(), (), shared), None)


@dataclasses.dataclass(frozen=True)
class _Correction:
    divisions: Mapping[Equation, Any]
    forward: Collection[Hashable]
    """The sites of the collectives in forward passes."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Any], factors: Factors, outer: Weight) -> Values:
        needs = {}
        for equation in jaxprs.opened(jaxpr).eqns:
            scopes = [(equation, scope := factors.scope.of(equation))]
            scopes += [x[:2] for body in jaxprs.bodies(equation) for x in scoped(body, scope)]
            product = None
            if any(map(_sends_cotangents, *zip(*scopes, strict=True))):
                product = factors.of.get(equation)
            elif any(x in self.divisions for x, _ in scopes):
                product = factors.ahead[equation]
            if product is not None:
                needs[equation] = product
        order, late = _order(jaxpr, needs, factors.makers)

        def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
            values, scope = list(map(read, equation.invars)), factors.scope.of(equation)
            weight: Weight = "comes before the weight can be known"
            if equation not in late:
                weight = _value(needs.get(equation), outer, read)
            inside = (x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body))
            if jaxprs.bodies(equation) and (weight is not None or any(map(gives_weight, inside))):

                def inner(body: Jaxpr, args: Sequence[Any]) -> Values:
                    fits = len(jaxprs.opened(body).outvars) == len(equation.outvars)
                    wanted = factors.outputs(equation) if fits and weight is not None else ()
                    return self.run(body, args, Factors(jaxprs.opened(body), scope, wanted), weight)

                return jaxprs.descend(equation, values, inner)
            if weight is None:
                return jaxprs.bind(equation, values)
            if _assumes_weight(equation):
                return values if isinstance(weight, str) else [weight.astype(values[0].dtype)]
            if isinstance(weight, str):
                raise _refusal(equation, weight)
            if equation in self.divisions:
                return [means.over_all(values[0], values[1], weight != 0, self.divisions[equation])]
            if site(equation) not in self.forward or scope.transpositions > 1:
                raise _refusal(equation, "is in a custom_vjp or in a second derivative")
            return _weighted(equation, values, weight)

        return jaxprs.evaluate(jaxpr, args, apply, order)


def _assumes_weight(equation: Equation) -> bool:
    """Whether this is where `collectives.mean` takes its own weight for that of the gradient."""
    is_copy = equation.primitive.name == "copy"
    return is_copy and ASSUMED_WEIGHT in str(equation.source_info.name_stack)


def _sends_cotangents(equation: Equation, scope: Scope) -> bool:
    return _assumes_weight(equation) or (
        is_collective_in_loss(equation, scope) and scope.is_backward
    )


def _value(product: Product | None, outer: Weight, read: Callable[[Any], Any]) -> Weight:
    if product == UNCLEAR:
        return "leads to gradients that are then scaled in different ways"
    if product is None:
        return None
    value = jnp.float32(1)
    for var, power in product:
        if var is None and (outer is None or isinstance(outer, str)):
            return outer
        factor = jnp.asarray(outer if var is None else read(var), float).reshape(())
        value *= jnp.where(factor != 0, factor**power, 0)
    return value


def _weighted(equation: Equation, cotangents: Values, weight: jax.Array) -> Values:
    """A replica of weight 0 sends nothing, whatever it holds."""
    sent = [jnp.where(weight != 0, x * weight, 0) for x in cotangents]
    received = zip(jaxprs.bind(equation, sent), cotangents, strict=True)
    return [(x / jnp.where(weight != 0, weight, 1)).astype(like.dtype) for x, like in received]


def _order(
    jaxpr: Jaxpr, needs: Mapping[Equation, Product], makers: Mapping[Any, Equation]
) -> tuple[list[Equation], set[Equation]]:
    """The program's own, but with each weight before its first use; and where that cannot be."""
    equations, late = jaxprs.opened(jaxpr).eqns, set()
    order: dict[Equation, None] = {}
    for equation in equations:
        pending, early = [var for var, _ in needs.get(equation, ())], set()
        while pending:
            maker = makers.get(pending.pop())
            if maker and maker not in order and maker not in early:
                early.add(maker)
                pending += jaxprs.variables(maker.invars)
        if any(x in needs or any(map(_is_mutable, x.invars)) for x in early):
            late.add(equation)
        elif early:
            order |= dict.fromkeys(filter(early.__contains__, equations))
        order[equation] = None
    return list(order), late


def _is_mutable(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _refusal(equation: Equation, problem: str) -> UsageError:
    line = source_info_util.summarize(equation.source_info)
    return UsageError(
        f"The loss communicates between replicas at {line}, and that {problem}, "
        "so its derivative cannot be given the replicas' weights. Count the "
        "examples from the batch, give apply_gradients the gradient as jax.grad or "
        "fnpar.gradients(..., count=) returns it, and leave all scaling to the optimizer."
    )
