"""Finds what a program would compute differently on whole leaves than on their shards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from fnpar._trees import PyTree
from fnpar.collectives import WHOLE_LEAVES, Shard
from fnpar.strategies._probes.flow import Marks, follow, union

_ACROSS_ELEMENTS = {
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin", "cumsum"),
    *("dot_general", "sort", "top_k", "svd", "qr", "eigh", "cholesky", "fft"),
}
_ACROSS_DEVICES = ("psum", "pmax", "pmin", "all_gather")


class _Differs(NamedTuple):
    axis: Hashable
    operation: str = ""
    """Empty for a shard of a whole result, and else the operation that saw only a part."""


def first_partial_result(
    function: Callable[[PyTree, PyTree], PyTree],
    grads: PyTree,
    params: PyTree,
    shards: Sequence[Shard],
    replicas: int,
) -> tuple[Hashable, str] | None:
    """An axis, and an operation whose result for one shard along it reaches the outputs."""
    marks = [frozenset(map(_Differs, shard.split)) for shard in shards]
    by_shape = {
        shard.shape: union(
            m for m, own in zip(marks, shards, strict=True) if own.shape == shard.shape
        )
        for shard in shards
    }

    def through(equation: core.JaxprEqn, given: list[Marks]) -> Marks:
        name, params = equation.primitive.name, equation.params
        found = frozenset(mark for mark in union(given) if isinstance(mark, _Differs))
        if name.startswith(_ACROSS_DEVICES):
            names = params.get("axes", params.get("axis_name"))
            names = names if isinstance(names, tuple) else (names,)
            return frozenset(mark for mark in found if mark.axis not in names)
        if name == "random_bits":  # Every shard would draw the same numbers.
            return frozenset(_Differs(x.axis, name) for x in by_shape.get(params["shape"], ()))
        if name not in _ACROSS_ELEMENTS or params.get("axes") == ():
            return found
        operand: Any = equation.invars[0].aval
        shape = operand.shape
        along = params.get("axes", (params.get("dimension"),))
        if (
            along == (0,)
            and shape[0] == replicas
            and shape[1:] in by_shape
            and shape not in by_shape
        ):
            return found  # A rule that has gathered the replicas' values, such as a median.
        return frozenset(_Differs(mark.axis, mark.operation or name) for mark in found)

    jaxpr = jax.make_jaxpr(function)(grads, params).jaxpr
    outputs = union(follow(jaxpr, marks * (1 if params is None else 2), through, _is_whole))
    partial = [x for x in outputs if isinstance(x, _Differs) and x.operation]
    return min(partial, key=str, default=None)


def _is_whole(equation: core.JaxprEqn) -> bool:
    return WHOLE_LEAVES in str(equation.source_info.name_stack)
