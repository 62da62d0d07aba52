"""The order in which a step's backward pass yields the leaves that it exchanges.

An accelerator's scheduler would take all buckets through one phase before the next, so that no
result travels until the backward pass is over. Buckets that wait for each other in this order
form a pipeline instead. A tree does not show the order, but a traced step does.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Var

Order = tuple[tuple[tuple[int, ...], int], ...]
"""For each operand of an exchange, its shape and when it is ready."""

_KNOWN = jax.make_user_context(default_value=())


def find_orders(jaxpr: Any) -> tuple[Order, ...]:
    """For each exchange of Adasum in a program, unless all its operands are ready at once."""
    clock, orders = itertools.count(1), []

    def walk(jaxpr: Any, operands: Sequence[int], in_backward: bool) -> list[int]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        ready = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atoms: Any) -> list[int]:
            return [ready.get(x, 0) if isinstance(x, Var) else 0 for x in atoms]

        for equation in jaxpr.eqns:
            given, name = read(equation.invars), equation.primitive.name
            is_backward = in_backward or "transpose(" in str(equation.source_info.name_stack)
            results = [next(clock) if is_backward else max(given, default=0)] * len(
                equation.outvars
            )
            if equation.params.get("name") == "_over_axes":
                if len({*given} - {0}) > 1:
                    shapes = (x.aval.shape for x in equation.invars)
                    orders.append(tuple(zip(shapes, given, strict=True)))
            elif name == "jit":
                results = walk(equation.params["jaxpr"], given, is_backward)
            elif name == "optimization_barrier":
                results = given
            ready.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    walk(jaxpr, [0] * len(jaxpr.in_avals), False)
    return tuple(orders)


def in_orders(orders: tuple[Order, ...]) -> contextlib.AbstractContextManager[None]:
    """In this scope, an exchange of such shapes follows its order. That changes no value."""
    return _KNOWN(orders)


def readiness(leaves: Sequence[jax.Array]) -> tuple[int, ...]:
    """When each leaf is ready, or nothing if that is not known."""
    for order in _KNOWN.value:
        own = order[: len(leaves)]
        if [shape for shape, _ in own] == [x.shape for x in leaves]:
            return tuple(ready for _, ready in own)
    return ()
