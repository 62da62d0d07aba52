"""Looks behind the guard of a count, such as `maximum(count, 1)`, to tell whether it was 0."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from fnpar import _compat
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values

_GUARDS = ("max", "select_n", "add")
_SHAPING = ("broadcast_in_dim", "reshape", "transpose", "squeeze", "slice")
_PASSING = (*_GUARDS, *_SHAPING, *jaxprs.CASTS, "sharding_constraint", "name", "min", "mul")


class Guards:
    """Those of a program and of all inside it."""

    def __init__(self, jaxpr: Jaxpr, is_count: Callable[[Any], bool]) -> None:
        self._is_count = is_count
        self._makers: dict[Any, Equation] = {}
        self._sources: dict[Any, list[tuple[Any, bool]]] = collections.defaultdict(list)
        """What enters or leaves a program as each variable, and whether a flag can go with it."""
        self._watched: dict[Any, Any] = {}
        """Each variable from a guard to a divisor, with the count that its equation takes."""
        self._empty: dict[Any, jax.Array] = {}
        """Where they stand for a count of 0, once they have been computed."""
        for equation, _, _ in scoped(jaxpr, Scope()):
            self._makers |= dict.fromkeys(equation.outvars, equation)
            name = equation.primitive.name
            fixed, carried = _compat.scan_operands(equation.params) if name == "scan" else (0, 0)
            if name == "optimization_barrier":
                for var, atom in zip(equation.outvars, equation.invars, strict=True):
                    self._sources[var].append((atom, True))
            for body in jaxprs.bodies(equation):
                for i, var in enumerate(body.invars, len(equation.invars) - len(body.invars)):
                    is_shut = name in ("while", "shard_map") or 0 <= i - fixed < carried
                    self._sources[var].append((equation.invars[i], not is_shut))
                for i, (var, atom) in enumerate(zip(equation.outvars, body.outvars, strict=False)):
                    self._sources[var].append((atom, i in jaxprs.stacked(equation)))

    def watch(self, atom: Any) -> bool | None:
        """Whether a divisor has a guard, or None if that cannot be followed to it."""
        before = dict(self._watched)
        if (found := self._watch(atom, frozenset())) is None:
            self._watched = before
        return found

    def _watch(self, atom: Any, seen: frozenset[Var]) -> bool | None:
        if not isinstance(atom, Var):
            return False
        maker, count = self._makers.get(atom), None
        if atom in self._sources:
            answers = set()
            for source, is_open in self._sources[atom]:
                if isinstance(source, Var) and source not in seen:
                    answer = self._watch(source, seen | {source})
                    answers.add(None if answer and not is_open else answer)
            found = None if len(answers) > 1 else next(iter(answers), False)
        else:
            operands = maker.invars if maker and maker.primitive.name in _PASSING else ()
            if maker is None or len(counts := list(filter(self._is_count, operands))) != 1:
                return False
            found = self._watch(count := counts[0], seen)
            found = maker.primitive.name in _GUARDS if found is False else found
        if found:
            self._watched[atom] = count
        return found

    def is_empty(self, atom: Any, count: Any) -> jax.Array:
        return self._empty[atom] if isinstance(atom, Var) and atom in self._watched else count == 0

    def follow(self, equation: Equation, values: Values) -> None:
        """To be called as each equation runs."""
        if equation.primitive.name == "optimization_barrier":
            self._pass(equation.invars, equation.outvars)
        elif equation.outvars and (count := self._watched.get(result := equation.outvars[0])):
            flag = self.is_empty(count, values[equation.invars.index(count)])
            if equation.primitive.name in _SHAPING:
                (flag,) = jaxprs.bind(equation, [flag])
            self._empty[result] = jnp.broadcast_to(flag, result.aval.shape)

    def come_out_of(self, equation: Equation) -> list[int]:
        return [i for i, var in enumerate(equation.outvars) if var in self._watched]

    def descend(
        self, equation: Equation, values: Values, run: Callable[..., Values], *more: Any
    ) -> Values:
        """`jaxprs.descend_with`. A scan takes and stacks the flags beside its rows."""
        rows, leaving = {}, self.come_out_of(equation)
        if equation.primitive.name == "scan":
            pairs = zip(jaxprs.bodies(equation)[0].invars, equation.invars, strict=True)
            each_turn = list(pairs)[sum(_compat.scan_operands(equation.params)) :]
            rows = {var: self._empty[x] for var, x in each_turn if var in self._watched}

        def inside(body: Jaxpr, args: Sequence[Any], *more: Any) -> Values:
            program = jaxprs.opened(body)
            self._pass(equation.invars, program.invars)
            self._empty |= zip(rows, args[len(program.invars) :], strict=True)
            results = run(body, args[: len(program.invars)], *more)
            return [*results, *(self._empty[program.outvars[i]] for i in leaving)]

        results = jaxprs.descend_with(equation, [*values, *rows.values()], inside, *more)
        for i in reversed(leaving):
            self._empty[equation.outvars[i]] = results.pop()
        return results

    def _pass(self, atoms: Any, variables: Any) -> None:
        pairs = zip(variables[::-1], atoms[::-1], strict=False)
        self._empty |= {var: self._empty[atom] for var, atom in pairs if var in self._watched}
