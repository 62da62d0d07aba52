"""Proves that an optimizer cannot overflow, however long it runs, on gradients below some size.

Each array stands for the range of its values. The proof looks for ranges of the state that a step
does not leave, and in which its updates are finite. Parameters that are treated alike share one
formula, so the search takes no longer for a large model.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fnpar.strategies._probes.flow import TracedStep

Range = tuple[float, float] | None
"""None where a value may be NaN, or where nothing is known."""

# The square of the least is still within a factor of 2**16 of what float32 holds.
_LIMITS = tuple(float(x) for x in (np.finfo("f").max, 2**120, 2**96, 2**63, 2**56))
_FIRST_STATE, _WIDENING, _ROUNDS = 2.0**32, 2.0**16, 8
_GRADIENT, _PARAMETER = "gradient", "parameter"

_SAME_VALUES = {
    *("broadcast_in_dim", "copy", "pvary", "reshape", "reshard", "sharding_constraint"),
    *("squeeze", "stop_gradient", "transpose"),
}


def safe_size(step: TracedStep, roles: Sequence[Hashable]) -> float | None:
    """How large a gradient's values may be, or None if no limit worth having can be proved.

    Leaves of the state that have the same one of `roles` get one range.
    """
    formulas = _Formulas()
    grads, params = jax.tree.leaves(step.grads), jax.tree.leaves(step.params)
    inputs = [
        *(formulas.input(_GRADIENT, x) for x in grads),
        *map(formulas.input, roles, jax.tree.leaves(step.state)),
        *(formulas.input(_PARAMETER, x) for x in params),
    ]
    outputs = formulas.of(step.jaxpr, inputs)
    count = len(jax.tree.leaves(step.shapes[0]))
    changes = set(zip(inputs[len(grads) :], outputs[count:], strict=False))
    proof = functools.partial(_holds, formulas.terms, set(outputs[:count]), changes)
    return next(filter(proof, _LIMITS), None)


class _Term(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    detail: Any
    dtype: Any
    from_gradient: bool


class _Formulas:
    """A traced program without its shapes, in which equal terms are one. A term is its index."""

    def __init__(self) -> None:
        self.terms: list[_Term] = []
        self._numbers: dict[_Term, int] = {}
        self._calls: dict[Any, list[int]] = {}
        self._unknown = self._term("unknown", (), None, np.dtype("f"))

    def input(self, role: Hashable, x: Any) -> int:
        return self._term("input", (), role, jax.typeof(x).dtype)

    def of(self, jaxpr: core.Jaxpr, inputs: Sequence[int]) -> list[int]:
        # Traced values that a jitted function closes over come before its arguments.
        known = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return known.get(atom, self._unknown)
            kind: Any = atom.aval
            if kind.shape or not _extremes(kind.dtype):
                return self._unknown
            return self._term("number", (), float(atom.val), kind.dtype)

        for equation in jaxpr.eqns:
            results = self._results(equation, tuple(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: core.JaxprEqn, given: tuple[int, ...]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        if name in ("jit", "custom_jvp_call"):
            call = next(iter(core.jaxprs_in_params(params))), given
            if call not in self._calls:
                self._calls[call] = self.of(*call)
            return self._calls[call]
        if name in _SAME_VALUES:
            return list(given)
        if len(equation.outvars) != 1:
            return []
        kind: Any = equation.outvars[0].aval
        detail = params.get("y")
        if name == "reduce_sum":
            operand: Any = equation.invars[0].aval
            detail = math.prod(operand.shape[axis] for axis in params["axes"])
        elif name == "select_n":
            given = self._narrowed(*given) if len(given) == 3 else given[1:]
        elif name == "mul" and equation.invars[0] is equation.invars[1]:
            name, given = "square", given[:1]
        elif name == "convert_element_type" and self.terms[given[0]].dtype == kind.dtype:
            return list(given)
        return [self._term(name, given, detail, getattr(kind, "dtype", None))]

    def _narrowed(self, test: int, otherwise: int, then: int) -> tuple[int, ...]:
        """The two choices. Clipping divides by a norm only where it is not below a threshold."""
        if self.terms[test].operation != "lt":
            return otherwise, then
        value, least = self.terms[test].operands
        dtype = self.terms[value].dtype
        if self.terms[value].operation == "sqrt" and self._is_positive(least):
            (value,), least = self.terms[value].operands, self._term("square", (least,), 0, dtype)
        at_least = self._term("max", (value, least), None, dtype)
        return self._replaced(otherwise, value, at_least, depth=4), then

    def _is_positive(self, number: int) -> bool:
        return self.terms[number].operation == "number" and self.terms[number].detail > 0

    def _replaced(self, number: int, old: int, new: int, depth: int) -> int:
        term = self.terms[number]
        if number <= old or not depth:
            return new if number == old else number
        operands = tuple(self._replaced(x, old, new, depth - 1) for x in term.operands)
        return self._term(term.operation, operands, term.detail, term.dtype)

    def _term(self, operation: str, operands: tuple[int, ...], detail: Any, dtype: Any) -> int:
        is_gradient = operation == "input" and detail == _GRADIENT
        from_gradient = is_gradient or any(self.terms[x].from_gradient for x in operands)
        term = _Term(operation, operands, detail, dtype, from_gradient)
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return self._numbers[term]


def _holds(
    terms: list[_Term], updates: set[int], changes: set[tuple[int, int]], limit: float
) -> bool:
    """`changes` pairs each leaf of the state with what a step makes of it."""
    given = {i: _at_first(term, limit) for i, term in enumerate(terms) if term.operation == "input"}
    floats = {(old, new) for old, new in changes if jnp.issubdtype(terms[old].dtype, jnp.inexact)}
    for old, new in floats:
        if not terms[new].from_gradient:  # A setting, such as a rate, which the user may change.
            given[old] = None
    for _ in range(_ROUNDS):
        ranges: list[Range] = []
        for i, term in enumerate(terms):
            ranges.append(given[i] if i in given else _range(term, ranges))
        # A step may give a wider type than the state's, in which its result is then stored.
        stored = [(new, old) for old, new in floats if old != new] + [(i, i) for i in updates]
        if not all(_fits(ranges[value], terms[place].dtype) for value, place in stored):
            return False
        before = dict(given)
        for old, new in changes:
            given[old] = _widened(given[old], ranges[new], terms[old].dtype)
        if given == before:
            return True
    return False


def _at_first(term: _Term, limit: float) -> Range:
    if not (extremes := _extremes(term.dtype)):
        return None
    if term.detail == _PARAMETER:
        return extremes
    if term.detail == _GRADIENT:
        return max(extremes[0], -limit), min(extremes[1], limit)
    return 0, min(extremes[1], _FIRST_STATE)


def _widened(old: Range, new: Range, dtype: Any) -> Range:
    if not (old and new and (extremes := _extremes(dtype))):
        return None
    low = old[0] if new[0] >= old[0] else max(new[0] * _WIDENING, extremes[0])
    high = old[1] if new[1] <= old[1] else min(new[1] * _WIDENING, extremes[1])
    return low, high


def _fits(values: Range, dtype: Any) -> bool:
    extremes = _extremes(dtype)
    return bool(values and extremes and extremes[0] <= values[0] and values[1] <= extremes[1])


@functools.cache
def _extremes(dtype: Any) -> Range:
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return None


def _range(term: _Term, ranges: list[Range]) -> Range:
    if term.dtype == jnp.bool_:
        return 0, 1
    operands = [x for i in term.operands if (x := ranges[i])]
    if len(operands) < len(term.operands) or not (extremes := _extremes(term.dtype)):
        return None
    with np.errstate(all="ignore"):
        values = _candidates(term, operands)
    if not values or any(map(math.isnan, values)):
        return None
    low, high = float(min(values)), float(max(values))
    if jnp.issubdtype(term.dtype, jnp.integer):
        if term.operation == "add":  # No run counts until its count wraps round.
            high = min(high, extremes[1])
        is_within = extremes[0] <= low <= high <= extremes[1]
        return (math.floor(low), math.ceil(high)) if is_within else extremes
    rounding = 0 if term.operation in _EXACT else 4 * float(jnp.finfo(term.dtype).eps)
    return -_above(-low, rounding, term.dtype), _above(high, rounding, term.dtype)


def _above(x: float, rounding: float, dtype: Any) -> float:
    """At least what `x` may become by rounding, by overflow or by a flush to zero."""
    kind = jnp.finfo(dtype)
    x *= 1 + math.copysign(rounding, x)
    if x > float(kind.max):
        return math.inf
    return max(x, 0) if abs(x) < float(kind.tiny) else max(x, float(kind.min))


def _candidates(term: _Term, operands: list[tuple[float, float]]) -> list[float]:
    """Values among which are the least and the greatest result, and a NaN if there can be one."""
    name = term.operation
    if name == "number":
        return [term.detail]
    if name == "select_n":
        return [x for branch in operands for x in branch]
    if name in ("sin", "cos"):
        return [-1, 1] if _fits(operands[0], term.dtype) else []
    if name == "reduce_sum":
        low, high = operands[0]
        # Partial sums of both signs may overflow, and a long sum gathers many roundings.
        size = 2 * max(-low, high) * term.detail
        if low >= 0:
            return [0, size if term.detail else 0]
        return [-size, size] if size < max(_extremes(term.dtype) or (0,)) else []
    if name == "integer_pow":
        name, operands = "pow", [*operands, (term.detail, term.detail)]
    elif name == "pow" and operands[0][0] < 0:
        return []
    if name not in _FUNCTIONS:
        return []
    divisor = operands[-1] if name == "div" else operands[0]
    divides = name == "div" or (name == "pow" and operands[1][0] < 0)
    if divides and divisor[0] <= 0 <= divisor[1]:
        return []
    points = [(low, high, 0) if low < 0 < high else (low, high) for low, high in operands]
    return [_FUNCTIONS[name](*map(np.float64, x)) for x in itertools.product(*points)]


_EXACT = {"number", "select_n", "max", "min", "neg", "abs", "sign", "floor", "sin", "cos"}
# Each is monotonic in each operand on either side of 0.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name) for name in ("abs", "exp", "floor", "log", "sign", "sqrt", "square")
    },
    **{name: getattr(operator, name) for name in ("add", "mul", "neg", "pow", "sub")},
    **{"convert_element_type": float, "div": np.divide, "max": max, "min": min},
    "rsqrt": lambda x: 1 / np.sqrt(x) if x else math.nan,
}
