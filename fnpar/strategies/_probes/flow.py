"""Follows marks from the inputs of a traced program to its outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fnpar._trees import PyTree

Marks = frozenset[Any]
Through = Callable[[core.JaxprEqn, list[Marks]], Marks]
"""From an operation and the marks of its operands to those of its results."""
Opaque = Callable[[core.JaxprEqn], bool]

NONE: Marks = frozenset()

_COSTLY = {"dot_general", "sort", "while", "scan", "svd", "eigh", "qr", "ffi_call"}


class Constant(NamedTuple):
    """The mark of a number that is written into the program."""

    value: float


def union(marks: Iterable[Marks]) -> Marks:
    return NONE.union(*marks)


def follow(
    jaxpr: core.Jaxpr, inputs: Sequence[Marks], through: Through, opaque: Opaque = lambda _: False
) -> list[Marks]:
    """The marks of each output. An `opaque` operation passes on all that it is given."""
    # Traced values that a jitted function closes over come before its arguments.
    known = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def marks_of(atom: Any) -> Marks:
        if not isinstance(atom, core.Literal):
            return known.get(atom, NONE)
        kind: Any = atom.aval
        is_number = not kind.shape and jnp.issubdtype(kind.dtype, np.number)
        return frozenset({Constant(float(np.real(atom.val)))}) if is_number else NONE

    for equation in jaxpr.eqns:
        given, count = list(map(marks_of, equation.invars)), len(equation.outvars)
        inner = list(core.jaxprs_in_params(equation.params))
        if opaque(equation):
            results = [union(given)] * count
        elif equation.primitive.name == "cond":
            chosen = through(equation, given[:1])
            ends = zip(*(follow(x, given[1:], through, opaque) for x in inner), strict=True)
            results = [union([chosen, *marks]) for marks in ends]
        elif equation.primitive.name in ("jit", "custom_jvp_call"):
            results = follow(inner[0], given, through, opaque)
        else:
            # In a loop, anything may come to depend on anything.
            within = (follow(x, [union(given)] * len(x.invars), through, opaque) for x in inner)
            results = [union([through(equation, given), *map(union, within)])] * count
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(marks_of, jaxpr.outvars))


class TracedStep:
    """One step of an optimizer, traced once to be both examined and run."""

    def __init__(
        self,
        update: Callable[..., tuple[PyTree, PyTree]],
        grads: PyTree,
        state: PyTree,
        params: PyTree,
    ) -> None:
        self.grads, self.state, self.params = grads, state, params
        self.run = jax.jit(update)
        traced = self.run.trace(grads, state, params)
        self.jaxpr, self.shapes = traced.jaxpr.jaxpr, traced.out_info

    @property
    def is_cheap(self) -> bool:
        """Whether to compute it again costs less than to keep its results in memory."""
        return not self.jaxpr.effects and _COSTLY.isdisjoint(_operations(self.jaxpr))

    def follow(
        self,
        through: Through,
        opaque: Opaque = lambda _: False,
        *,
        grads: Callable[[int], Marks] = lambda _: NONE,
        state: Callable[[int], Marks] = lambda _: NONE,
        params: Callable[[int], Marks] = lambda _: NONE,
    ) -> tuple[Marks, list[Marks]]:
        """The marks of the updates and of each new leaf of the state, given those of each leaf."""
        trees = (self.grads, grads), (self.state, state), (self.params, params)
        inputs = [mark(i) for tree, mark in trees for i in range(len(jax.tree.leaves(tree)))]
        outputs = follow(self.jaxpr, inputs, through, opaque)
        updates = len(jax.tree.leaves(self.shapes[0]))
        return union(outputs[:updates]), outputs[updates:]


def without_arguments(
    optimizer: Any, grads: PyTree, state: PyTree, params: PyTree
) -> TracedStep | None:
    """For where no step is taken, so that stand-ins must do for an optimizer's extra arguments."""
    value = jnp.float32(1)

    def loss(*_: Any) -> jax.Array:
        return value

    search = {"value": value, "grad": grads, "value_fn": loss}
    options: list[dict[str, Any]] = [{}, {"value": value}, search, {"obj_fn": loss}]
    for extra_args in options:
        with contextlib.suppress(Exception):  # Without its arguments, it may fail in any way.
            update = functools.partial(optimizer.update, **extra_args)
            return TracedStep(update, grads, state, params)
    return None


def _operations(jaxpr: core.Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from _operations(inner)
