"""Follows slices through a program, into its calls, its branches and its loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from fnpar import _compat
from fnpar.step.layout import Layout
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.programs.slices import exchanges
from fnpar.step.programs.slices.operations import on_slices
from fnpar.step.programs.slices.values import Value, masked
from fnpar.step.programs.slices.variation import SAME, everywhere, of_results
from fnpar.step.programs.weights import is_weighing
from fnpar.step.sharding import Sliced
from fnpar.strategies import AGREED, MARKS, SUMMED

_CALLS = ("jit", "closed_call", "custom_jvp_call")


def has_marks(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive in MARKS for equation in jaxprs.everywhere(jaxpr))


def run(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    layout: Layout,
    shared: Collection[int],
    inputs: Mapping[int, Sliced],
    outputs: Mapping[int, Sliced],
) -> Values:
    """The arguments at `shared` are the same on all replicas, and those at `inputs` are slices.

    The results at `outputs` are slices too, whose padding is zero.
    """
    slicing = _Slicing(layout)

    def given(i: int, x: Any) -> Value:
        if i in inputs:
            return Value(None, x, inputs[i].cut, inputs[i].spec)
        return Value(x, varies=SAME if i in shared else everywhere())

    def result(i: int, x: Value) -> Any:
        return masked(outputs[i].cut, x.sliced(outputs[i].cut)) if i in outputs else x.gathered()

    results = slicing.run(jaxpr, [given(i, x) for i, x in enumerate(args)])
    return [result(i, x) for i, x in enumerate(results)]


class _Slicing:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._has_marks = functools.cache(has_marks)

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        def apply(equation: Equation, read: Callable[[Any], Any]) -> list[Value]:
            return self._results(equation, [_value(read(atom)) for atom in equation.invars])

        return list(map(_value, jaxprs.evaluate(jaxpr, args, apply)))

    def _results(self, equation: Equation, values: list[Value]) -> list[Value]:
        name, sliced = equation.primitive.name, [x for x in values if x.is_sliced]
        is_marked = any(map(self._has_marks, jaxprs.bodies(equation)))
        if equation.primitive in MARKS:
            return self._mark(equation, values)
        if is_weighing(equation):
            return []
        if name in _CALLS and (sliced or is_marked):
            return self.run(equation.params.get("jaxpr") or equation.params["call_jaxpr"], values)
        if name == "cond" and (sliced or is_marked) and _is_common_choice(equation, values[0]):
            return self._cond(equation, values)
        if name == "scan" and is_marked:
            return self._scan(equation, values)
        if name == "optimization_barrier" and sliced:
            return lax.optimization_barrier(values)
        is_common = sliced and not any(x.varies for x in values)
        if is_common and (result := on_slices(equation, values)):
            return [result]
        wholes = [x.gathered() for x in values]
        results = (jaxprs.descend if is_marked else jaxprs.bind)(equation, wholes, self._on_wholes)
        varies = of_results(equation, [x.varies for x in values])
        return [Value(x, varies=own) for x, own in zip(results, varies, strict=True)]

    def _on_wholes(self, jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
        given = [Value(x, varies=everywhere()) for x in args]
        return [x.gathered() for x in self.run(jaxpr, given)]

    def _mark(self, equation: Equation, values: list[Value]) -> list[Value]:
        params, specs = equation.params, equation.params["specs"]
        cuts = [self.layout.cut(var.aval.shape) for var in equation.outvars]
        values, weight = values[: len(specs)], next((x.whole for x in values[len(specs) :]), None)
        triples = list(zip(values, cuts, specs, strict=True))
        if equation.primitive is AGREED:
            return [x.as_slice(cut, spec) for x, cut, spec in triples]
        if equation.primitive is not SUMMED:
            leaves, options = [x.gathered() for x in values], (params["combine"], params["stacked"])
            return exchanges.combined(leaves, weight, cuts, specs, *options)
        return [exchanges.summed(x, weight, cut, spec) for x, cut, spec in triples]

    def _cond(self, equation: Equation, values: list[Value]) -> list[Value]:
        """A result that some branch lacks in slices is gathered inside the others."""
        branches = [jax.jit(functools.partial(self.run, x)) for x in equation.params["branches"]]
        forms = list(zip(*(branch.eval_shape(values[1:]) for branch in branches), strict=True))

        def common(x: Value, own: Sequence[Value]) -> Value:
            if len({form.cut for form in own}) == 1 and any(form.is_sliced for form in own):
                return x.as_slice(x.cut, max((form.spec for form in own), key=len))
            return Value(x.gathered(), varies=SAME.union(*(form.varies for form in own)))

        def alike(branch: Callable[..., list[Value]], operands: list[Value]) -> list[Value]:
            return list(map(common, branch(operands), forms))

        choices = [functools.partial(alike, branch) for branch in branches]
        return lax.switch(values[0].whole, choices, values[1:])

    def _scan(self, equation: Equation, values: list[Value]) -> list[Value]:
        """What enters it in slices, and stays the same on all replicas, is carried so."""
        params, (fixed, carried) = equation.params, _compat.scan_operands(equation.params)
        varies = of_results(equation, [x.varies for x in values])
        firsts = values[fixed : fixed + carried]
        pairs = zip(firsts, varies[:carried], strict=True)
        cuts = [x.cut if x.is_sliced and not own else None for x, own in pairs]

        def carry_of(results: list[Value]) -> list[Value]:
            return [
                dataclasses.replace(x.as_slice(cut, first.spec), varies=own)
                for x, cut, first, own in zip(results, cuts, firsts, varies, strict=False)
            ]

        def step(carry: list[Value], row: list[Value]) -> tuple[list[Value], Values]:
            constants = map(dataclasses.replace, values[:fixed])  # What they gather stays in here.
            results = self.run(params["jaxpr"], [*constants, *carry, *row])
            return carry_of(results), [x.gathered() for x in results[carried:]]

        rows = [Value(x.gathered(), varies=x.varies) for x in values[fixed + carried :]]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(step, carry_of(firsts), rows, **options)
        outputs = zip(stacked, varies[carried:], strict=True)
        return [*carry, *(Value(x, varies=own) for x, own in outputs)]


def _value(x: Any) -> Value:
    return x if isinstance(x, Value) else Value(x)


def _is_common_choice(equation: Equation, index: Value) -> bool:
    """Whether all devices take one branch, so that it can hold collectives."""
    return not index.varies and not equation.params.get("branches_platforms")
