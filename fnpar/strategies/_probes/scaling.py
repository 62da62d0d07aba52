"""How an optimizer's updates follow from what it is given: in proportion, or in some other way."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend import core

from fnpar._trees import PyTree
from fnpar.strategies._probes.flow import NONE, Marks, follow, union

# Each of these passes on an operand as it is, at least in some range of its values.
_KEEPS = {
    *("add", "add_any", "sub", "neg", "max", "min", "clamp", "select_n", "conj", "real", "imag"),
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reshape", "slice"),
    *("split", "squeeze", "transpose", "pvary", "reshard", "sharding_constraint", "complex"),
}


class Scaling(NamedTuple):
    is_proportional: list[bool]
    """For each leaf, whether its update grows with its gradient, as SGD's does and Adam's not."""
    momenta: list[bool]
    """For each leaf of the state, whether it does so too, in an optimizer that is like SGD."""
    decays: bool
    """Whether the parameters only add a multiple of themselves to the updates, if anything."""
    reads_arguments: bool


class _From(NamedTuple):
    source: str
    in_proportion: bool = True


def find_scaling(
    update: Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    arguments: PyTree,
) -> Scaling:
    """`update` is an optimizer's, with its extra arguments as a fourth."""
    jaxpr = jax.make_jaxpr(update)(grads, state, params, arguments).jaxpr
    count = len(jax.tree.leaves(grads))

    def marked(tree: PyTree, source: str) -> list[Marks]:
        return [frozenset({_From(source)})] * len(jax.tree.leaves(tree))

    def step(held: list[Marks]) -> list[Marks]:
        inputs = *marked(grads, "grads"), *held, *marked(params, "params")
        found = follow(jaxpr, [*inputs, *marked(arguments, "arguments")], _through)
        return list(map(_sources, found))

    # The first step only finds what varies. It takes ADOPT's old second moment for a constant.
    first = step([NONE] * len(jax.tree.leaves(state)))
    results = step(list(map(_bent, first[count:])))
    updates, held = results[:count], union(results[count:])
    is_linear = all(map(_is_linear, updates))
    return Scaling(
        [_From("grads") in marks for marks in updates],
        [is_linear and _From("grads") in marks for marks in results[count:]],
        _From("params", False) not in union(updates) | _bent(held),
        _From("arguments", False) in _bent(union(results)),
    )


def _through(equation: core.JaxprEqn, given: list[Marks]) -> Marks:
    name, varying = equation.primitive.name, [bool(_sources(marks)) for marks in given]
    keeps = name in _KEEPS or (name == "integer_pow" and equation.params["y"] == 1)
    if name in ("cond", "select_n"):  # A count that skips bad gradients is still a count.
        given = [_bent(_sources(given[0])) & {_From("arguments", False)}, *given[1:]]
        # Clipping is a choice by the values. By a count, RAdam is like SGD only at first.
        keeps = keeps and (varying[0] or all(map(_is_linear, given[1:])))
    is_scaled = (name == "mul" and not all(varying)) or (name == "div" and not varying[1])
    marks = _sources(union(given))
    return marks if keeps or is_scaled else _bent(marks)


def _is_linear(marks: Marks) -> bool:
    return _From("grads") in marks or _From("grads", False) not in marks


def _sources(marks: Marks) -> Marks:
    return frozenset(mark for mark in marks if isinstance(mark, _From))


def _bent(marks: Marks) -> Marks:
    return frozenset(mark._replace(in_proportion=False) for mark in marks)
