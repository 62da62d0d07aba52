"""Looks behind the guard of a count, such as `maximum(count, 1)`, to tell whether it was 0."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from fnpar import _compat
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped
from fnpar.step.programs.jaxprs import Equation, Jaxpr

_GUARDS = ("max", "select_n", "add")
_SHAPING = ("broadcast_in_dim", "reshape", "transpose", "squeeze", "slice")
_PASSING = (*_GUARDS, *_SHAPING, *jaxprs.CASTS, "sharding_constraint", "name", "min", "mul")


class Guard(NamedTuple):
    way: tuple[Equation, ...]
    """From the guard itself to the divisor."""
    place: int
    """That of the count among the guard's operands."""
    is_in_reach: bool
    """Whether the division is in the guard's program, or in one that can close over its values."""

    def is_empty(self, operands: jaxprs.Values) -> jax.Array:
        """From the guard's operands, where the divisor stands for a count of 0."""
        flag = operands[self.place] == 0
        for equation in self.way:
            if equation.primitive.name in _SHAPING:
                (flag,) = jaxprs.bind(equation, [flag])
            flag = jnp.broadcast_to(flag, equation.outvars[0].aval.shape)
        return flag


class Guards:
    """Those of a program and of all inside it."""

    def __init__(self, jaxpr: Jaxpr, is_count: Callable[[Any], bool]) -> None:
        self._is_count = is_count
        self._makers: dict[Any, Equation] = {}
        self._sources: dict[Any, list[tuple[Any, bool]]] = collections.defaultdict(list)
        """What enters or leaves a program as each variable, and whether that is in reach."""
        for equation, _, _ in scoped(jaxpr, Scope()):
            self._makers |= dict.fromkeys(equation.outvars, equation)
            name, fixed = equation.primitive.name, len(equation.invars)
            if name in ("scan", "while", "shard_map"):
                fixed = _compat.scan_operands(equation.params)[0] if name == "scan" else 0
            if name == "optimization_barrier":
                for var, atom in zip(equation.outvars, equation.invars, strict=True):
                    self._sources[var].append((atom, True))
            for body in jaxprs.bodies(equation):
                given = list(enumerate(equation.invars))[::-1]
                for var, (i, atom) in zip(body.invars[::-1], given, strict=False):
                    self._sources[var].append((atom, i < fixed))
                for var, atom in zip(equation.outvars, body.outvars, strict=False):
                    self._sources[var].append((atom, False))

    def of(self, divisor: Any) -> set[Guard | None]:
        """There are several if its program is used more than once. None stands for no guard."""
        return set(self._behind(divisor, Guard((), 0, True), None, frozenset())) or {None}

    def _behind(
        self, atom: Any, so_far: Guard, found: Guard | None, seen: frozenset[Var]
    ) -> Iterator[Guard | None]:
        if not isinstance(atom, Var) or atom in seen:
            return
        for source, is_near in self._sources.get(atom, ()):
            further = so_far._replace(is_in_reach=so_far.is_in_reach and is_near)
            yield from self._behind(source, further, found, seen | {atom})
        if atom in self._sources:
            return
        maker = self._makers.get(atom)
        operands = maker.invars if maker and maker.primitive.name in _PASSING else ()
        places = [i for i, x in enumerate(operands) if self._is_count(x)]
        if maker is None or len(places) != 1:
            yield found
            return
        so_far = so_far._replace(way=(maker, *so_far.way), place=places[0])
        found = so_far if maker.primitive.name in _GUARDS else found
        yield from self._behind(operands[places[0]], so_far, found, seen)
