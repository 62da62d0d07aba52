"""Counts what the collectives of a traced program send between devices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend.core import Var


class Traffic(NamedTuple):
    bytes: int
    """Sent by one device, with an all-reduce counted as a ring: 2 (n - 1) / n of its payload."""
    rounds: int
    """The longest chain of collectives in which each needs the result of the one before."""


# The share of its operand that a device sends, in a group of n.
_SHARES = {
    "all_gather": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "ppermute": lambda n: 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    **dict.fromkeys(("psum", "pmax", "pmin"), lambda n: 2 * (n - 1) / n),
}


def count_traffic(jaxpr: Any, axis_sizes: Mapping[Any, int]) -> Traffic:
    """The traffic of `jaxpr`. Of a conditional, the last branch that sends anything counts.

    That is the one after a warm-up, and the one in which a sync or an update is not skipped.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    sent, depths = _walk(jaxpr, axis_sizes, [0] * len(jaxpr.invars))
    return Traffic(round(sent), max(depths, default=0))


def _walk(jaxpr: Any, axis_sizes: Mapping[Any, int], inputs: list[int]) -> tuple[float, list[int]]:
    """The bytes sent, and for each output the rounds behind it, given those behind each input."""
    depths = dict(zip(jaxpr.invars, inputs, strict=True))

    def depths_of(atoms: Any) -> list[int]:
        return [depths.get(atom, 0) if isinstance(atom, Var) else 0 for atom in atoms]

    sent = 0.0
    for equation in jaxpr.eqns:
        before = depths_of(equation.invars)
        after = [max(before, default=0)] * len(equation.outvars)
        share = _SHARES.get(equation.primitive.name.removesuffix("_invariant"))
        if share and (devices := _group_size(equation.params, axis_sizes)) > 1:
            payload = sum(v.aval.size * v.aval.dtype.itemsize for v in equation.invars)
            sent += share(devices) * payload
            after = [depth + 1 for depth in after]
        elif inner := list(_inner_jaxprs(equation.params)):
            # Operands that an inner program does not take, such as a predicate, come first.
            taken = before[len(before) - len(inner[-1].invars) :]
            walks = [_walk(branch, axis_sizes, taken) for branch in reversed(inner)]
            more, after = next((walk for walk in walks if walk[0]), walks[0])
            sent += more * equation.params.get("length", 1)
        depths.update(zip(equation.outvars, after, strict=True))
    return sent, depths_of(jaxpr.outvars)


def _group_size(params: Mapping[str, Any], axis_sizes: Mapping[Any, int]) -> int:
    if groups := params.get("axis_index_groups"):
        return len(groups[0])
    return math.prod(axis_sizes.get(name, 1) for name in _axis_names(params))


def _axis_names(params: Mapping[str, Any]) -> tuple[Any, ...]:
    names = params.get("axes", params.get("axis_name"))
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def _inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    for key in ("jaxpr", "call_jaxpr", "call", "body_jaxpr", "branches"):
        value = params.get(key, ())
        for inner in value if isinstance(value, tuple) else (value,):
            yield getattr(inner, "jaxpr", inner)
