"""Chooses the equations to change, in the forward and the backward passes."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Var

from fnpar._errors import UsageError
from fnpar.collectives import REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped, site
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.programs.replicas import is_over_replicas
from fnpar.step.programs.weights.means.guards import Guards
from fnpar.step.programs.weights.means.quotients import Quotients


class Division(NamedTuple):
    groups: Any
    """The `axis_index_groups` of its mean."""
    is_differentiated: bool

    def over_all(self, equation: Equation, values: Values, guards: Guards) -> Any:
        """What takes the place of `total / count`."""
        (total, count), dtype = [1, *values][-2:], equation.outvars[0].aval.dtype
        empty = guards.is_empty(equation.invars[-1], count)
        count = jnp.where(empty, 0, count).astype(jnp.promote_types(dtype, jnp.float32))
        count = lax.pmean(count, REPLICA_AXES, axis_index_groups=self.groups)
        return (jnp.where(empty, 0, total) / jnp.where(count != 0, count, 1)).astype(dtype)


class Plan(NamedTuple):
    divisions: dict[Equation, Division]
    """Those by a count, in forward and in backward passes."""
    twinned: set[Equation]
    """The forward divisions, and all on their way to a `pmean`. Their results get twins."""
    readers: set[Equation]
    """The equations that take the twins in place of their operands."""
    guards: Guards


def plan(jaxpr: Jaxpr, shared: Collection[int]) -> Plan:
    """A mean of means is refused if it bears on a gradient and cannot be changed."""
    by_site: dict[Any, tuple[list[Any], list[Any]]] = collections.defaultdict(lambda: ([], []))
    for equation, scope, program in scoped(jaxpr, Scope()):
        if equation.primitive.name == "psum" and is_over_replicas(equation):
            by_site[site(equation)][scope.is_backward].append((equation, program))
    quotients = Quotients(jaxpr, shared)
    found = Plan({}, set(), set(), Guards(jaxpr, quotients.is_own_number))
    for forward, backward in by_site.values():
        _add(found, quotients, [psum for psum, _ in forward], backward)
    return found


def _add(found: Plan, quotients: Quotients, forward: list[Equation], backward: list[Any]) -> None:
    """Plans for the sums of one line. Those of the `backward` passes come with their programs."""
    suspects = [psum for psum in forward if quotients.averages_means(psum)]
    if not suspects:
        return
    is_guarded: dict[Hashable, bool] = {}

    def divide(equation: Equation) -> bool:
        has_guard = found.guards.watch(equation.invars[-1])
        groups = suspects[0].params["axis_index_groups"]
        found.divisions[equation] = Division(groups, bool(backward))
        # A guard that was seen in one pass must not be missed in the other.
        return is_guarded.setdefault(site(equation), bool(has_guard)) == has_guard

    ways = {psum: quotients.way_to(psum) for psum in suspects}
    sites = {site(x): False for way in ways.values() for x in way}
    is_right = all(ways.values())
    for psum, way in ways.items():
        sources = [x for x, is_source in way.items() if is_source]
        sites |= dict.fromkeys(map(site, sources), True)
        for source in sources if backward else set(sources) - found.twinned:
            is_right &= divide(source)
        found.twinned.update(way)
        found.readers.update([psum] if way else [])
    ends = [_way_back(found, quotients, psum, program, sites) for psum, program in backward]
    is_right &= None not in ends and ends.count([]) <= len(forward) - len(suspects)
    for equation in (x for some in ends for x in some or ()):
        if equation.primitive.name == "div":
            is_right &= divide(equation)
        else:
            found.readers.add(equation)
    if not is_right and (backward or any(map(quotients.bears_on_a_gradient, suspects))):
        raise UsageError(
            f"The pmean at {source_info_util.summarize(suspects[0].source_info)} averages the "
            "replicas' own means, which is the whole batch's only if their counts are equal. "
            'Write lax.psum(total, "data") / lax.psum(count, "data") in its place, or '
            "lax.psum(mean / replicas, ...) if each replica's mean is to count alike."
        )


def _way_back(
    found: Plan,
    quotients: Quotients,
    psum: Equation,
    program: Jaxpr,
    sites: Mapping[Hashable, bool],
) -> list[Equation] | None:
    """Where its cotangent is divided by a count or multiplied by a mean, if that can be changed.

    It cannot once another cotangent has been added, or if a factor comes from another program.
    `sites` are those of the way there, and true where that divides by a count.
    """
    # For each cotangent, the products before it whose other factor may be such a mean.
    reached: dict[Any, set[Equation]] = {var: set() for var in psum.outvars}
    ends, mixed, unexplained = [], set[Any](), set[Equation]()

    def hand(atoms: Any, variables: Any) -> None:
        for atom, var in zip(atoms[::-1], variables[::-1], strict=False):
            if isinstance(atom, Var) and atom in reached:
                reached[var] = reached[atom]
                mixed.update([var] if atom in mixed else [])

    def flattened(equations: list[Equation]) -> Iterator[Equation]:
        for equation in equations:
            if equation.primitive.name == "optimization_barrier":
                hand(equation.invars, equation.outvars)
            elif not jaxprs.bodies(equation):
                yield equation
            for body in jaxprs.bodies(equation):
                hand(equation.invars, body.invars)
                yield from flattened(body.eqns)
                hand(body.outvars, equation.outvars)

    for equation in flattened(program.eqns[program.eqns.index(psum) + 1 :]):
        name, operands = equation.primitive.name, jaxprs.variables(equation.invars)
        ours, others = ([x for x in operands if (x in reached) == side] for side in (True, False))
        if not ours or not (name == "add_any" or site(equation) in sites):
            continue
        if not mixed.isdisjoint(ours) and name != "add_any":
            return None
        if name == "add_any" and (others or not mixed.isdisjoint(ours)):
            mixed.update(equation.outvars)
        products = set[Equation]().union(*map(reached.__getitem__, ours))
        factors = list(filter(quotients.differs, others))
        multiplies = name in ("mul", "dot_general") and factors
        divides = name == "div" and factors and sites[site(equation)]
        is_twinned = multiplies and quotients.makers.get(factors[0]) in found.twinned
        if divides or (is_twinned and quotients.has_terms(factors[0])):
            ends.append(equation)
            unexplained -= products
            continue
        if multiplies:
            products.add(equation)
            unexplained.add(equation)
        reached |= dict.fromkeys(equation.outvars, products)
    return None if unexplained else ends
