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
from jax.extend import source_info_util
from jax.extend.core import Literal

from fnpar._errors import UsageError
from fnpar.collectives import REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped, site
from fnpar.step.programs.jaxprs import Equation, Jaxpr
from fnpar.step.programs.replicas import is_over_replicas

_MOVES = (
    *("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim", "reduce_sum"),
    *("concatenate", "split", "stack", "unstack", "stop_gradient", "copy"),
)
_LINEAR = (*_MOVES, "add", "sub", "neg", "mul", "div", "dot_general", "select_n")
_COUNTING = (*_MOVES, "max", "add", "mul", "select_n", "slice", "sharding_constraint")


def divisions(jaxpr: Jaxpr) -> dict[Equation, Any]:
    """Those of all such means, each with the `axis_index_groups` of its mean.

    A mean of means is refused if it is differentiated and its divisions cannot be changed.
    """
    graph = functools.cache(_Graph)
    by_site: dict[Any, tuple[list[Any], list[Any]]] = collections.defaultdict(lambda: ([], []))
    for equation, scope, program in scoped(jaxpr, Scope()):
        if equation.primitive.name == "psum" and is_over_replicas(equation):
            by_site[site(equation)][scope.is_backward].append((equation, graph(program)))
    changed: dict[Equation, Any] = {}
    for forward, backward in by_site.values():
        suspects = [psum for psum, own in forward if own.averages_means(psum)]
        before = [own.before(psum) for psum, own in forward]
        after = [own.after(psum) for psum, own in backward]
        sites = {site(x) for found in before for x in found or ()}
        after = [found and [x for x in found if site(x) in sites] for found in after]
        if suspects and all(before) and all(after):
            groups = suspects[0].params["axis_index_groups"]
            changed |= {x: groups for found in before + after for x in found}
        elif suspects and backward:
            raise UsageError(
                f"The pmean at {source_info_util.summarize(suspects[0].source_info)} averages the "
                "replicas' own means, which is the whole batch's only if their counts are equal. "
                'Write lax.psum(total, "data") / lax.psum(count, "data") in its place, or '
                "lax.psum(mean / replicas, ...) if each replica's mean is to count alike."
            )
    return changed


def over_all(total: Any, count: Any, weight: jax.Array, groups: Any) -> jax.Array:
    """What takes the place of `total / count`. A guard may have raised a count of 0 to 1."""
    active = (weight != 0) | (count > 1)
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

    def averages_means(self, psum: Equation) -> bool:
        """Whether it is a `pmean` of something that is linear in a sum over a count."""
        groups = psum.params["axis_index_groups"]
        size = len(groups[0]) if groups else lax.axis_size(REPLICA_AXES)
        is_mean = all(_divides_by(user, size) for var in psum.outvars for user in self.users[var])
        return is_mean and any(map(self._holds_mean, psum.invars))

    @functools.cached_property
    def _means(self) -> set[Any]:
        """The variables that are linear in a sum over a count."""
        means, shares = set[Any](), set[Any]()  # A share gives such a mean once it is summed.
        for equation in dict.fromkeys(self.makers.values()):
            name, operands = equation.primitive.name, equation.invars
            linear = jaxprs.variables(operands[:1] if name == "div" else operands)
            linear = linear if name in _LINEAR else []
            sums = name in ("reduce_sum", "dot_general") and not _is_move(equation)
            is_share = not shares.isdisjoint(linear)
            is_mean = is_share if sums else not means.isdisjoint(linear)
            inverts = name == "integer_pow" and equation.params["y"] == -1
            divides = inverts or _divides_by_variable(equation)
            if divides and self._is_total(operands[-1]) and self._is_count(operands[-1]):
                is_share = True
                is_mean |= inverts or isinstance(operands[0], Literal)
            if is_share:
                shares.update(equation.outvars)
            if is_mean or self._is_mean(equation):
                means.update(equation.outvars)
        return means

    def _holds_mean(self, atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in self._means

    def before(self, psum: Equation) -> list[Equation] | None:
        """The means that are only moved, scaled and added up on their way into it, if all are."""
        found, pending = [], list(psum.invars)
        while pending:
            if not self._holds_mean(var := pending.pop()):
                continue
            maker = self.makers[var]
            if len(self.users[var]) > 1:
                return None
            if self._is_mean(maker):
                found.append(maker)
            elif self._keeps_means(maker):
                pending += maker.invars
            else:
                return None
        return found

    def after(self, psum: Equation) -> list[Equation]:
        """The divisions that a backward pass reaches from it in the same ways."""
        found, pending = dict[Equation, None](), dict.fromkeys(psum.outvars)
        while pending:
            var = pending.popitem()[0]
            for user in filter(None, self.users[var]):
                if _divides_by_variable(user) and user.invars[0] is var:
                    found[user] = None
                elif user.primitive.name in (*_MOVES, "neg", "mul", "div"):
                    pending |= dict.fromkeys(user.outvars)
        return list(found)

    def _maker(self, atom: Any) -> Equation | None:
        return None if isinstance(atom, Literal) else self.makers.get(atom)

    def _keeps_means(self, equation: Equation) -> bool:
        name, operands = equation.primitive.name, equation.invars
        is_scaling = name in ("mul", "div") and isinstance(operands[1], Literal)
        is_scaling |= name == "mul" and sum(map(self._holds_mean, operands)) == 1
        return is_scaling or _is_move(equation) or name in ("add", "sub", "neg")

    def _is_mean(self, equation: Equation) -> bool:
        divides = _divides_by_variable(equation)
        return divides and self._is_sum(equation.invars[0]) and self._is_count(equation.invars[1])

    def _is_sum(self, atom: Any) -> bool:
        maker = self._maker(atom)
        if maker is None or maker.primitive.name in ("reduce_sum", "dot_general"):
            return maker is not None
        scales = maker.primitive.name in ("neg", "mul", "add", "sub") or _is_move(maker)
        return scales and all(map(self._is_sum, jaxprs.variables(maker.invars)))

    def _is_count(self, atom: Any) -> bool:
        """Made of whole numbers or of masks as they were given, and not a norm."""
        maker = self._maker(atom)
        if maker is None or not jnp.issubdtype(atom.aval.dtype, jnp.inexact):
            return True
        sources = set(jaxprs.variables(maker.invars))
        is_square = maker.primitive.name == "mul" and maker.invars[0] is maker.invars[1]
        counts = maker.primitive.name in _COUNTING and not is_square
        return counts and all(map(self._is_count, sources))

    def _is_total(self, count: Any) -> bool:
        """Whether it is one sum for the replica, and not one for each example or a constant."""
        maker = self._maker(count)
        if maker is None or maker.primitive.name == "reduce_sum":
            return maker is not None and count.aval.size == 1
        return maker.primitive.name in _COUNTING and any(map(self._is_total, maker.invars))


def _is_move(equation: Equation) -> bool:
    def size(atoms: Any) -> int:
        return sum(atom.aval.size for atom in atoms)

    return equation.primitive.name in _MOVES and size(equation.invars) == size(equation.outvars)


def _divides_by_variable(equation: Equation) -> bool:
    return equation.primitive.name == "div" and not isinstance(equation.invars[1], Literal)


def _divides_by(equation: Equation | None, number: int) -> bool:
    divisor = equation and equation.primitive.name == "div" and equation.invars[1]
    return isinstance(divisor, Literal) and divisor.val == number
