"""Follows what is divided by a replica's own count, for as long as the program is linear in it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from fnpar import _compat
from fnpar.collectives import REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped
from fnpar.step.programs.jaxprs import CASTS, MOVES, Equation, Jaxpr
from fnpar.step.programs.replicas import LOCAL_AXIS, results_differ

_COUNTING = (*jaxprs.LINEAR, "max", "min", "mul", "select_n", "gather", "dynamic_slice", "pad")


class _Term(NamedTuple):
    """One that a variable adds up."""

    division: Equation
    kind: Literal["share", "mean", "means", "columns"]
    """A share gives a mean once it is summed. Means have a count for each example, and columns have
    one for each feature."""
    is_lost: bool = False
    """Whether it has been where a changed division would not give the mean of all."""
    is_unsure: bool = False
    """Whether what looks like columns could be examples."""


class Quotients:
    """Those of a program and of all inside it. The inputs at `shared` are alike on all replicas."""

    def __init__(self, jaxpr: Jaxpr, shared: Collection[int]) -> None:
        program = jaxprs.opened(jaxpr)
        self.makers: dict[Any, Equation] = {}
        self._users: dict[Any, list[Equation | None]] = collections.defaultdict(list)
        self._differing = {var for i, var in enumerate(program.invars) if i not in shared}
        self._terms: dict[Any, set[_Term]] = {}
        self._by_example = set(self._differing)
        """What has the examples on its leading axis."""
        self._backward = set[Any]()
        self._outside: dict[Any, list[Any]] = collections.defaultdict(list)
        """What an inner program's results are called outside it."""
        self._given: dict[Any, Any] = {}
        """And what it is given for its inputs."""
        self._read(program, Scope())

    def differs(self, atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in self._differing

    def has_terms(self, atom: Any) -> bool:
        return bool(self._of(atom))

    def is_own_number(self, atom: Any) -> bool:
        """Whether it differs between replicas, and is not a flag."""
        return self.differs(atom) and self._root(atom).aval.dtype != jnp.bool_

    def bears_on_a_gradient(self, psum: Equation) -> bool:
        """Whether a backward pass uses its result, if only as a constant."""
        pending, seen = [psum], {psum}
        while pending and pending[-1] not in self._backward:
            results = list(pending.pop().outvars)
            for var in results:
                results += self._outside[var]
                new = {x for x in self._users[var] if x is not None} - seen
                seen |= new
                pending += new
        return bool(pending)

    def averages_means(self, psum: Equation) -> bool:
        """Whether it is a `pmean` of something that is linear in a sum over a count."""
        groups = psum.params["axis_index_groups"]
        size = len(groups[0]) if groups else lax.axis_size(REPLICA_AXES)
        is_mean = all(_divides_by(user, size) for var in psum.outvars for user in self._users[var])
        return is_mean and bool(self._means(psum))

    def way_to(self, psum: Equation) -> dict[Equation, bool]:
        """The equations from the divisions, at which it is true, up to it. Empty if one is lost."""
        means, way = self._means(psum), dict[Equation, bool]()
        divisions = {term.division for term in means}
        pending = [] if any(term.is_lost for term in means) else list(psum.invars)
        while pending:
            var = pending.pop()
            leads = any(x.division in divisions and not x.is_lost for x in self._of(var))
            if leads and (maker := self.makers[var]).primitive.name == "scan":
                way[maker] = False
                pending.append(_in_body(maker, var))
            elif leads and maker not in way:
                way[maker] = maker in divisions
                pending += [] if way[maker] else maker.invars
        return way

    def _means(self, psum: Equation) -> list[_Term]:
        return [term for var in psum.invars for term in self._of(var) if term.kind != "share"]

    def _of(self, atom: Any) -> set[_Term]:
        return self._terms.get(atom, set()) if isinstance(atom, core.Var) else set()

    def _maker(self, atom: Any) -> Equation | None:
        return self.makers.get(atom) if isinstance(atom, core.Var) else None

    def _read(self, program: Jaxpr, outer: Scope) -> None:
        for equation in program.eqns:
            name, scope = equation.primitive.name, outer.of(equation)
            for var in jaxprs.variables(equation.invars):
                self._users[var].append(equation)
            if name == "optimization_barrier":  # What is computed again starts with one.
                self._pass(equation.invars, equation.outvars)
                continue
            self.makers |= dict.fromkeys(equation.outvars, equation)
            differ = results_differ(equation, list(map(self.differs, equation.invars)), LOCAL_AXIS)
            self._differing.update(itertools.compress(equation.outvars, differ))
            if not scope.is_backward and (terms := set(self._made_by(equation))):
                self._terms |= dict.fromkeys(equation.outvars, terms)
            self._by_example.update(self._keeps_examples(equation))
            inside = (x for body in jaxprs.bodies(equation) for _, x, _ in scoped(body, scope))
            if any(x.is_backward for x in (scope, *inside)):
                self._backward.add(equation)
            for body in jaxprs.bodies(equation):
                self._pass(equation.invars, body.invars)
                if name == "scan":
                    first, count = _compat.scan_operands(equation.params)
                    self._pass(equation.outvars[:count], body.invars[first : first + count])
                elif name == "while":
                    self._differing.update(body.invars)
                self._read(body, scope)
                self._pass(body.outvars, equation.outvars)
                for atom, var in zip(body.outvars, equation.outvars, strict=False):
                    if isinstance(atom, core.Var):
                        self._outside[atom].append(var)
                for i in jaxprs.stacked(equation):  # A twin can be stacked beside it.
                    self._terms[equation.outvars[i]] = self._of(body.outvars[i])
        for var in jaxprs.variables(program.outvars):
            self._users[var].append(None)

    def _pass(self, atoms: Any, variables: Any) -> None:
        """Into an inner program, which may lack its equation's first operands, or out of it."""
        for atom, var in zip(atoms[::-1], variables[::-1], strict=False):
            if self.differs(atom):
                self._differing.add(var)
                self._given[var] = atom
                if atom in self._by_example and var.aval.ndim <= atom.aval.ndim:
                    self._by_example.add(var)
            self._terms[var] = self._of(var) | {x._replace(is_lost=True) for x in self._of(atom)}

    def _keeps_examples(self, equation: Equation) -> list[Any]:
        """Those of its results that have the examples first, as an operand does."""
        name, params = equation.primitive.name, equation.params
        given: set[Any] = self._by_example.intersection(jaxprs.variables(equation.invars))
        moves_them = (
            0 in params.get("axes", ())
            or params.get("permutation", (0,))[:1] != (0,)
            or params.get("broadcast_dimensions", (0,))[:1] != (0,)
        )
        if not given or moves_them or jaxprs.bodies(equation):
            return []
        rows = {x.aval.shape[:1] for x in given}
        return [x for x in equation.outvars if name == "reshape" or x.aval.shape[:1] in rows]

    def _made_by(self, equation: Equation) -> Iterator[_Term]:
        name, operands = equation.primitive.name, equation.invars
        inverts = name == "integer_pow" and equation.params["y"] == -1
        if (inverts or name == "div") and self.differs(operands[-1]):
            if self._is_count(count := operands[-1]):
                if not inverts and self._is_sum(operands[0]):
                    yield self._mean(equation, count)
                elif self._is_total(count):
                    yield _Term(equation, "share")
            return
        terms: list[_Term] = []
        if name in jaxprs.LINEAR:
            terms = [term for atom in operands for term in self._of(atom)]
        elif name == "select_n":
            terms = [x for case in operands[1:] for x in self._times(case, operands[0])]
        elif name == "div":
            terms = list(self._of(operands[0]))
        elif name in ("mul", "dot_general"):
            terms = [*self._times(*operands), *self._times(*operands[::-1])]
        sums = name == "dot_general" or (name == "reduce_sum" and equation.params["axes"])
        for term in terms:
            if term.kind == "columns":
                yield term._replace(is_lost=True) if sums and term.is_unsure else term
            elif not (sums and term.kind == "means"):
                over_rows = sums and all(map(self.differs, operands))
                yield term._replace(kind="mean") if over_rows else term

    def _mean(self, division: Equation, count: Any) -> _Term:
        if self._is_total(count):
            return _Term(division, "mean")
        if not (masks := list(self._summed_down(count))):
            return _Term(division, "means")
        return _Term(division, "columns", is_unsure=not self._by_example.issuperset(masks))

    def _summed_down(self, count: Any) -> Iterator[Any]:
        """The masks whose leading axis it adds up."""
        maker = self._maker(count)
        if maker and maker.primitive.name == "reduce_sum":
            yield from maker.invars if 0 in maker.params["axes"] else ()
        elif maker and maker.primitive.name == "dot_general":
            pairs = zip(maker.invars, maker.params["dimension_numbers"][0], strict=True)
            yield from (x for x, summed in pairs if 0 in summed and self.differs(x))
        elif maker is None and count in self._given:
            yield from self._summed_down(self._given[count])
        elif maker and maker.primitive.name in _COUNTING:
            for operand in filter(self.differs, maker.invars):
                yield from self._summed_down(operand)

    def _times(self, atom: Any, factor: Any) -> Iterator[_Term]:
        """A mean times another, or times a number of the replica's, is meant as it is written."""
        for term in self._of(atom):
            if not self.differs(factor) or self._is_guard(factor, term):
                yield term
            elif term.kind == "share":
                if all(other.kind != "share" for other in self._of(factor)):
                    is_total = self._is_sum(factor) and self._root(atom).aval.size == 1
                    yield term._replace(kind="mean") if is_total else term
            elif term.kind == "mean" and self._root(factor).aval.size > 1 and not self._of(factor):
                yield term._replace(is_lost=True)

    def _root(self, atom: Any) -> Any:
        maker = self._maker(atom)
        return self._root(maker.invars[0]) if maker and maker.primitive.name in CASTS else atom

    def _is_guard(self, factor: Any, term: _Term) -> bool:
        """Whether it is a test of the count or of the mean, and no mask of rows."""
        flag = self._root(factor)
        maker = self._maker(flag)
        tests_mean = bool(maker and any(map(self._of, maker.invars)))
        is_flag = flag.aval.dtype == jnp.bool_
        return is_flag and (flag.aval.size == 1 or term.kind in ("means", "columns") or tests_mean)

    def _is_sum(self, atom: Any) -> bool:
        maker = self._maker(atom)
        if maker is None or maker.primitive.name in ("reduce_sum", "dot_general", "scan"):
            return maker is not None
        scales = maker.primitive.name in (*MOVES, "neg", "mul", "add", "sub")
        terms = list(filter(self.differs, maker.invars))
        grows = sum(x.aval.size for x in maker.outvars) > sum(x.aval.size for x in maker.invars)
        return scales and not grows and bool(terms) and all(map(self._is_sum, terms))

    def _is_count(self, atom: Any) -> bool:
        """Made of whole numbers or of masks as they were given, and not a norm."""
        maker = self._maker(atom)
        if maker is None or not jnp.issubdtype(atom.aval.dtype, jnp.inexact):
            return True
        if maker.primitive.name == "scan":
            return self._is_count(_in_body(maker, atom))
        sources = set(jaxprs.variables(maker.invars))
        is_square = maker.primitive.name == "mul" and maker.invars[0] is maker.invars[1]
        counts = maker.primitive.name in _COUNTING and not is_square
        if maker.primitive.name == "dot_general":
            counts = any(map(self._is_whole, sources))
        return counts and all(map(self._is_count, sources))

    def _is_whole(self, atom: Any) -> bool:
        maker = self._maker(atom)
        if maker and maker.primitive.name in MOVES and self._is_whole(maker.invars[0]):
            return True
        return not jnp.issubdtype(atom.aval.dtype, jnp.inexact)

    def _is_total(self, count: Any) -> bool:
        """Whether it is one sum for the replica, and not one for each example, however few."""
        maker = self._maker(count)
        if maker is None:
            return self.differs(count) and not count.aval.shape
        if maker.primitive.name in ("reduce_sum", "dot_general"):
            return count.aval.size == 1 and bool(list(self._summed_down(count)))
        return maker.primitive.name in _COUNTING and any(map(self._is_total, maker.invars))


def _in_body(scan: Equation, result: Any) -> Any:
    return jaxprs.bodies(scan)[0].outvars[scan.outvars.index(result)]


def _divides_by(equation: Equation | None, number: int) -> bool:
    divisor = equation and equation.primitive.name == "div" and equation.invars[1]
    return isinstance(divisor, core.Literal) and divisor.val == number
