"""Finds `pmean(total / count)` before a gradient: a mean of means, where the mean of all is meant.

The two agree only for equal counts. Dividing by the replicas' mean count instead gives the mean
of all, and its derivative if the division in the backward pass is changed alike.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from fnpar.collectives import REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped, site
from fnpar.step.programs.jaxprs import Equation, Jaxpr
from fnpar.step.programs.replicas import is_over_replicas

_MOVES = (
    *("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim", "reduce_sum"),
    *("concatenate", "split", "stack", "unstack", "stop_gradient", "copy"),
)
_COUNTING = (*_MOVES, "max", "add", "mul", "select_n", "slice", "sharding_constraint")


def divisions(jaxpr: Jaxpr) -> dict[Equation, Any]:
    """Those of all such means, unless a forward and a backward pass would not both be found.

    Each comes with the `axis_index_groups` of its mean.
    """
    graph = functools.cache(_Graph)
    by_site = collections.defaultdict(list)
    for equation, scope, program in scoped(jaxpr, Scope()):
        if equation.primitive.name == "psum" and is_over_replicas(equation):
            find = graph(program).after if scope.is_backward else graph(program).before
            found, groups = find(equation), equation.params["axis_index_groups"]
            is_mean = bool(found and not scope.is_backward and graph(program).are_means(found))
            by_site[site(equation)].append((found, is_mean, groups))
    return {
        division: groups
        for uses in by_site.values()
        if all(found for found, _, _ in uses) and any(is_mean for _, is_mean, _ in uses)
        for found, _, groups in uses
        for division in found or ()
    }


def over_all(total: Any, count: Any, active: jax.Array, groups: Any) -> jax.Array:
    """What takes the place of `total / count`."""
    count = jnp.where(active, count, 0).astype(jnp.promote_types(total.dtype, jnp.float32))
    count = lax.pmean(count, REPLICA_AXES, axis_index_groups=groups)
    return (jnp.where(active, total, 0) / jnp.where(count != 0, count, 1)).astype(total.dtype)


class _Graph:
    def __init__(self, jaxpr: Any) -> None:
        self.makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.users = collections.defaultdict(list)
        for user in (*jaxpr.eqns, None):
            for var in jaxprs.variables(user.invars if user else jaxpr.outvars):
                self.users[var].append(user)

    def before(self, psum: Equation) -> list[Equation] | None:
        """The divisions whose results are only moved about on their way into a `pmean`."""
        groups = psum.params["axis_index_groups"]
        size = len(groups[0]) if groups else lax.axis_size(REPLICA_AXES)
        for var in psum.outvars:
            if not all(_divides_by(user, size) for user in self.users[var]):
                return None
        found, pending = [], list(psum.invars)
        while pending:
            var = pending.pop()
            maker = None if isinstance(var, Literal) else self.makers.get(var)
            if maker is None or len(self.users[var]) > 1:
                return None
            if _is_move(maker):
                pending += maker.invars
            elif _divides_by_variable(maker):
                found.append(maker)
            else:
                return None
        return found

    def after(self, psum: Equation) -> list[Equation] | None:
        """The same in a backward pass, where they come after it."""
        found, pending = [], list(psum.outvars)
        while pending:
            var = pending.pop()
            for user in self.users[var]:
                if user is None or len(self.users[var]) > 1:
                    return None
                if _is_move(user):
                    pending += user.outvars
                elif _divides_by_variable(user) and user.invars[0] is var:
                    found.append(user)
                else:
                    return None
        return found

    def are_means(self, found: list[Equation]) -> bool:
        def is_sum(var: Any) -> bool:
            maker = None if isinstance(var, Literal) else self.makers.get(var)
            if maker and maker.primitive.name in ("reduce_sum", "dot_general"):
                return True
            return bool(maker and _is_move(maker) and all(map(is_sum, maker.invars)))

        def is_count(var: Any) -> bool:
            """Made of whole numbers or of masks as they were given, and not a norm."""
            maker = None if isinstance(var, Literal) else self.makers.get(var)
            if maker is None or not jnp.issubdtype(var.aval.dtype, jnp.inexact):
                return True
            sources = set(jaxprs.variables(maker.invars))
            is_square = maker.primitive.name == "mul" and maker.invars[0] is maker.invars[1]
            return (
                maker.primitive.name in _COUNTING and not is_square and all(map(is_count, sources))
            )

        return all(is_sum(x.invars[0]) and is_count(x.invars[1]) for x in found)


def _is_move(equation: Equation) -> bool:
    def size(atoms: Any) -> int:
        return sum(atom.aval.size for atom in atoms)

    return equation.primitive.name in _MOVES and size(equation.invars) == size(equation.outvars)


def _divides_by_variable(equation: Equation) -> bool:
    return equation.primitive.name == "div" and not isinstance(equation.invars[1], Literal)


def _divides_by(equation: Equation | None, number: int) -> bool:
    divisor = equation and equation.primitive.name == "div" and equation.invars[1]
    return isinstance(divisor, Literal) and divisor.val == number
