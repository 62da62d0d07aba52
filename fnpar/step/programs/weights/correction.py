"""Runs a traced program again, with the derivatives of its collectives weighted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Var

from fnpar import _compat
from fnpar._errors import UsageError
from fnpar.collectives import ASSUMED_WEIGHT
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, is_collective_in_loss, scoped, site
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.programs.replicas import is_over_replicas
from fnpar.step.programs.weights import idle, means, rows
from fnpar.step.programs.weights.factors import (
    UNCLEAR,
    Factors,
    Product,
    dense_operands,
    gives_weight,
    is_weighed_alike,
)

Weight = jax.Array | str | None
"""A replica's, or why it cannot be known, or None where none was given."""


def matter(jaxpr: Jaxpr) -> bool:
    """Whether the program has both a weight and a collective that it could bear on."""
    equations = list(jaxprs.everywhere(jaxpr))
    moves = any(x.invars and (is_over_replicas(x) or _assumes_weight(x)) for x in equations)
    return moves and any(map(gives_weight, equations))


def run(jaxpr: Jaxpr, args: Sequence[Any], shared: Collection[int]) -> Values:
    """Runs a program without jitted functions, with its collectives corrected."""
    found = [(equation, scope) for equation, scope, _ in scoped(jaxpr, Scope())]
    whole = _Whole(
        means.plan(jaxpr, shared),
        {site(x) for x, scope in found if scope.is_differentiated and not scope.is_backward},
        {var.aval.shape for x, _ in found if gives_weight(x) for var in dense_operands(x)},
        any(rows.is_mark(x) for x, _ in found),
    )
    return _Correction(whole, jaxpr, Factors(jaxprs.opened(jaxpr), Scope(), (), shared)).run(args)


class _Whole(NamedTuple):
    plan: means.Plan
    forward: Collection[Hashable]
    """The sites of the equations in forward passes."""
    shapes: Collection[tuple[int, ...]]
    """Those of the parameters' gradients."""
    has_rows: bool


class _Correction:
    """That of the program, or of one inside it, around which the weight is `outer`."""

    def __init__(self, whole: _Whole, jaxpr: Jaxpr, factors: Factors, outer: Weight = None) -> None:
        self._whole, self._jaxpr, self._factors, self._outer = whole, jaxpr, factors, outer
        self._guards = whole.plan.guards
        self._needs: dict[Equation, Product] = {}
        self._leaving = set[Any]()
        """What a backward pass leaves to the code after it."""
        program = jaxprs.opened(jaxpr)
        for equation in program.eqns:
            scopes = [(equation, scope := factors.scope.of(equation))]
            scopes += [x[:2] for body in jaxprs.bodies(equation) for x in scoped(body, scope)]
            product, sends = None, _sends(equation, scope)
            if sends or any(x in whole.plan.divisions for x, _ in scopes):
                product = factors.of.get(equation) if sends else factors.ahead[equation]
                if any(is_weighed_alike(scope) for _, scope in scopes):
                    product = factors.given[equation]
            if product is not None:
                self._needs[equation] = product
            if not scope.is_backward:
                self._leaving.update(jaxprs.variables(equation.invars))
        if not factors.scope.is_backward:
            self._leaving.update(jaxprs.variables(program.outvars))
        self._order, self._late = _order(jaxpr, self._needs, factors.makers)
        self.received = idle.Received(factors.makers, whole.forward)
        self.spare = rows.Spare(factors)
        self._pending: dict[Any, Any] = {}
        self._handed_on: dict[Any, Any] = {}
        self._twins: dict[Any, Any] = {}

    def run(self, args: Sequence[Any]) -> Values:
        results = jaxprs.evaluate(self._jaxpr, args, self._apply, self._order)
        return self._after_handing_on(jaxprs.opened(self._jaxpr).outvars, results)

    def _apply(self, equation: Equation, read: Callable[[Any], Any]) -> Values:
        values, scope = list(map(read, equation.invars)), self._factors.scope.of(equation)
        product = self._needs.get(equation)
        weight: Weight = "comes before the weight can be known"
        if equation not in self._late:
            weight = _value(product, self._outer, read)
        if equation in self._whole.plan.readers:
            values = _replaced(equation.invars, values, self._twins)
        self._guards.follow(equation, values)
        if rows.is_mark(equation):
            return self.spare.taken(equation, values)
        if not scope.is_backward:
            values = self._after_handing_on(equation.invars, values)
            self.spare.follow(equation, values)
            if equation in self._whole.plan.twinned and not jaxprs.bodies(equation):
                self._make_twins(equation, values, weight)
                return jaxprs.bind(equation, values)
            return self._corrected(equation, values, scope, weight)
        received = self.received
        if product and len(product) == 1 and product[0][0] is not None:
            received.note_count(product[0][0])
        passing = weight if _sends(equation, scope) else None
        if fed := received.among(equation.invars):
            passing = received.weights[fed[0]]
        if passing is None or isinstance(passing, str) or received.is_masked(equation):
            return self._corrected(equation, values, scope, weight)
        if received.adds_up(equation):
            values = received.without_own(equation.invars, values, passing)
        results = self._corrected(equation, values, scope, weight, passing)
        received.add(equation.outvars, passing)
        for var, x in zip(equation.outvars, results, strict=True):
            counts = self._factors.leads_to_gradient(var) or is_weighed_alike(scope)
            if counts and var in self._leaving and var.aval.shape in self._whole.shapes:
                self._pending[var] = x
            elif var in self._leaving and var in received.weights and self._whole.has_rows:
                self.spare.add(var, x, passing)
        return results

    def _after_handing_on(self, atoms: Sequence[Any], values: Values) -> Values:
        if wanted := [var for var in jaxprs.variables(atoms) if var in self._pending]:
            grads = idle.handed_on(list(self._pending.values()), self.received.weights[wanted[0]])
            self._handed_on |= dict(zip(self._pending, grads, strict=True))
            self._pending = {}
        return _replaced(atoms, values, self._handed_on)

    def _make_twins(self, equation: Equation, values: Values, weight: Weight) -> None:
        division = self._whole.plan.divisions.get(equation)
        if division is None:
            twins = jaxprs.bind(equation, _replaced(equation.invars, values, self._twins))
        elif weight is None:
            return
        elif isinstance(weight, str) and division.is_differentiated:
            raise _refusal(equation, weight)
        else:
            twins = [division.over_all(equation, values, self._guards)]
        self._twins |= dict(zip(equation.outvars, twins, strict=True))

    def _corrected(
        self, equation: Equation, values: Values, scope: Scope, weight: Weight, passing: Any = None
    ) -> Values:
        """`passing` is the weight of a backward pass in which this works on received values."""
        if bodies := jaxprs.bodies(equation):
            passing = passing if self.received.is_derived(equation) else None
            gives = any(gives_weight(x) for body in bodies for x in jaxprs.everywhere(body))
            gives |= bool(self._guards.come_out_of(equation))
            if gives or weight is not None or passing is not None:
                return self._inside(equation, values, scope, weight, passing)
        if weight is None:
            return jaxprs.bind(equation, values)
        if isinstance(weight, str):
            if _assumes_weight(equation):
                return values
            raise _refusal(equation, weight)
        if division := self._whole.plan.divisions.get(equation):
            return [division.over_all(equation, values, self._guards)]
        first = int(_assumes_weight(equation))
        own = self.received.without_own(equation.invars[first:], values[first:], weight)
        cotangents, by = idle.sendable(own, weight), idle.divisor(weight)
        if first:
            return [by.astype(values[0].dtype), *cotangents]
        if not self.received.is_derived(equation) or scope.transpositions > 1:
            raise _refusal(equation, "is in a custom_vjp or in a second derivative")
        arrived = jaxprs.bind(equation, [x * by for x in cotangents])
        return [(x / by).astype(like.dtype) for x, like in zip(arrived, values, strict=True)]

    def _inside(
        self, equation: Equation, values: Values, scope: Scope, weight: Weight, passing: Any
    ) -> Values:
        fed = [bool(self.received.among([x])) for x in equation.invars]
        if passing is not None and equation.primitive.name == "scan":
            first, count = _compat.scan_operands(equation.params)
            carry = slice(first, first + count)
            values[carry] = self.received.without_own(
                equation.invars[carry], values[carry], passing
            )
            fed[carry] = [True] * count

        followed: dict[Var, jax.Array] = {}
        twins: dict[Var, jax.Array] = {}

        def run(body: Jaxpr, args: Sequence[Any], weight: Weight, passing: Any) -> Values:
            program, factors = jaxprs.opened(body), self._factors
            fits = len(program.outvars) == len(equation.outvars)
            wanted = factors.outputs(equation) if fits and weight is not None else ()
            of_rows = [i for i in wanted if not factors.leads_to_gradient(equation.outvars[i])]
            inner = _Correction(
                self._whole, body, Factors(program, scope, wanted, (), of_rows), weight
            )
            # A branch lacks its equation's first operand.
            if passing is not None:
                inner.received.add(itertools.compress(program.invars[::-1], fed[::-1]), passing)
                return inner.received.without_own(program.outvars, inner.run(args), passing)
            inner.spare.enters(self.spare, equation, program.invars)
            results = inner.run(args)
            followed.update(self.spare.leaves(inner.spare, program.outvars, equation))
            for i in jaxprs.stacked(equation) if equation in self._whole.plan.twinned else ():
                if isinstance(atom := program.outvars[i], Var) and atom in inner._twins:
                    twins[equation.outvars[i]] = inner._twins[atom]
            return [*results, *followed.values(), *twins.values()]

        results = self._guards.descend(equation, values, run, weight, passing)
        more = iter(results[len(equation.outvars) :])
        self.spare.of |= {var: next(more) for var in followed}
        self._twins |= {var: next(more) for var in twins}
        return results[: len(equation.outvars)]


def _replaced(atoms: Sequence[Any], values: Values, new: Mapping[Any, Any]) -> Values:
    pairs = zip(atoms, values, strict=True)
    return [new.get(x, old) if isinstance(x, Var) else old for x, old in pairs]


def _assumes_weight(equation: Equation) -> bool:
    """Whether this is where `collectives.mean` takes its own weight for that of the gradient."""
    is_mark = equation.primitive.name == "optimization_barrier"
    return is_mark and ASSUMED_WEIGHT in str(equation.source_info.name_stack)


def _sends_cotangents(equation: Equation, scope: Scope) -> bool:
    return _assumes_weight(equation) or (
        is_collective_in_loss(equation, scope) and scope.is_backward
    )


def _sends(equation: Equation, scope: Scope) -> bool:
    inside = (x[:2] for body in jaxprs.bodies(equation) for x in scoped(body, scope))
    return any(itertools.starmap(_sends_cotangents, [(equation, scope), *inside]))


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


def _order(
    jaxpr: Jaxpr, needs: dict[Equation, Product], makers: Mapping[Any, Equation]
) -> tuple[list[Equation], set[Equation]]:
    """The program's own, but with each weight before its first use; and where that cannot be.

    A factor that cancels out only tells who is idle, so it is taken from `needs` if it comes late.
    """
    equations, late = jaxprs.opened(jaxpr).eqns, set()
    order: dict[Equation, None] = {}

    def brought_forward(product: Product) -> set[Equation] | None:
        pending, early = [var for var, _ in product], set()
        while pending:
            maker = makers.get(pending.pop())
            if maker and maker not in order and maker not in early:
                early.add(maker)
                pending += jaxprs.variables(maker.invars)
        return None if any(x in needs or any(map(_is_mutable, x.invars)) for x in early) else early

    for equation in equations:
        if (early := brought_forward(needs.get(equation, ()))) is None:
            needs[equation] = tuple((var, power) for var, power in needs[equation] if power)
            early = brought_forward(needs[equation])
        if early is None:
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
