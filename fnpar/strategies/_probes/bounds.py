"""Keeps the bounds that an optimizer sets on the parameters, when a strategy lengthens its step.

Such a constraint has no state to know it by. It shows where `params + updates` meets a number.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fnpar._trees import PyTree, flatten
from fnpar.collectives import any_shard
from fnpar.strategies._probes.flow import Constant, Marks, TracedStep, union

_MOVES = {
    *("concatenate", "convert_element_type", "copy", "reshape", "squeeze"),
    *("pvary", "reshard", "sharding_constraint"),
}
_COMPARISONS = {"lt", "le", "gt", "ge", "max", "min"}
_COMPUTED = "no constant"
_FROM_END = "computed from the end of the step"
_BENT = "computed from its norm, its order, or a bound that is no constant"
_PROJECTED = "the way from the start to such a value"


class Wall(NamedTuple):
    leaf: int
    value: float
    side: int
    """1 if the parameters stay above the value, and -1 if below."""


class Bounds(NamedTuple):
    walls: tuple[Wall, ...] = ()
    projects: bool = False
    """Whether the parameters are also held in a set that has no such walls, such as a ball."""


class _Of(NamedTuple):
    kind: str
    """The "start" of the step, its "negative", or the step's "end"."""
    leaf: int


def find_bounds(step: TracedStep) -> Bounds:
    marks, _ = step.follow(
        _through,
        lambda equation: equation.primitive.name == "while",  # A line search runs the model.
        grads=lambda _: frozenset({_COMPUTED}),
        state=lambda _: frozenset({_COMPUTED}),
        params=lambda leaf: frozenset({_Of("start", leaf)}),
    )
    return Bounds(tuple(sorted(x for x in marks if isinstance(x, Wall))), _PROJECTED in marks)


def within_bounds(
    bounds: Bounds,
    updates: PyTree,
    params: PyTree,
    moved: PyTree,
    anywhere: Callable[[jax.Array], jax.Array] = lambda flags: flags,
) -> PyTree:
    """`updates`, cut short at each wall that the optimizer's own move `moved` has respected.

    So a constraint that is switched off for now holds nothing back. `anywhere` turns this
    replica's flags into whether any replica has them.
    """
    if not bounds.walls:
        return updates
    (leaves, structure), starts, moves = flatten(updates), *map(jax.tree.leaves, (params, moved))
    crossed = jnp.stack(
        [_crosses(wall, starts[wall.leaf], moves[wall.leaf]) for wall in bounds.walls]
    )
    for (leaf, value, side), is_open in zip(
        bounds.walls, any_shard(anywhere(crossed)), strict=True
    ):
        update, start = leaves[leaf], starts[leaf]
        beyond = side * (start + update - value) < 0
        leaves[leaf] = jnp.where(beyond & ~is_open, (value - start).astype(update.dtype), update)
    return structure.unflatten(leaves)


def _crosses(wall: Wall, start: jax.Array, move: jax.Array) -> jax.Array:
    """By more than the rounding errors that a period's steps gather."""
    size = jnp.max(jnp.abs(start) + jnp.abs(move), initial=0)
    slack = max(1e-3, 2 * float(jnp.finfo(start.dtype).eps)) * size
    return jnp.any(wall.side * (start + move - wall.value) < -slack)


def _through(equation: core.JaxprEqn, given: list[Marks]) -> Marks:
    name, marks = equation.primitive.name, union(given)
    is_constant = all(type(mark) is Constant for mark in marks)
    if name in _MOVES or (name == "broadcast_in_dim" and is_constant):
        return marks
    found: set[Any] = {x for x in marks if isinstance(x, Wall) or x in (_BENT, _PROJECTED)}
    starts, negatives, ends = (
        [x.leaf for x in marks if isinstance(x, _Of) and x.kind == kind]
        for kind in ("start", "negative", "end")
    )
    if name in ("neg", "add"):
        found |= {_Of("negative" if name == "neg" else "end", leaf) for leaf in starts}
    elif name in _COMPARISONS:
        numbers = [x.value for own in given for x in own if len(own) == 1 and type(x) is Constant]
        found |= {Wall(leaf, 0.0, 1) for leaf in negatives}
        for value in numbers:
            side = {"max": 1, "min": -1}.get(name, 1 if value <= 0 else -1)
            found |= {Wall(leaf, value, side) for leaf in ends}
        if ends and not numbers:
            found.add(_BENT)
        if name in ("max", "min"):
            found |= {_Of("end", leaf) for leaf in ends}
    elif name == "select_n":
        found |= {_Of("end", leaf) for leaf in ends}
    elif name == "sub" and starts and _BENT in given[0]:
        found.add(_PROJECTED)
    if ends or _FROM_END in marks:
        found.add(_FROM_END)
        if name in ("sort", "dot_general", "reduce_sum", "reduce_max"):
            found.add(_BENT)
    return frozenset({*found, _COMPUTED})
