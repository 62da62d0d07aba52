"""The copies of the parameters that an optimizer keeps, which go stale if others move them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fnpar._trees import PyTree, flatten
from fnpar.strategies._probes.flow import Marks, TracedStep, follow, union

_GRADIENT = -1


class Copy(NamedTuple):
    """A leaf of an optimizer's state that starts from the parameters and bears on its updates."""

    leaf: int
    follows: bool
    """Whether it moves with the steps, as master weights do. If not, it is an anchor."""


class _From(NamedTuple):
    leaf: int
    by_element: bool = True


def copy_leaves(init: Callable[[PyTree], PyTree], params: PyTree) -> list[int]:
    """The leaves of a fresh state that hold the parameters' values, and not only their norms."""
    jaxpr = jax.make_jaxpr(init)(params).jaxpr
    source = _From(0)
    marks = follow(jaxpr, [frozenset({source})] * len(jaxpr.invars), _through)
    return [leaf for leaf, own in enumerate(marks) if source in own]


def find_copies(init: Callable[[PyTree], PyTree], step: TracedStep) -> list[Copy]:
    if step.params is None or not (leaves := copy_leaves(init, step.params)):
        return []
    updates, state = step.follow(
        _through,
        grads=lambda _: frozenset({_From(_GRADIENT)}),
        params=lambda _: frozenset({_From(_GRADIENT)}),
        state=lambda leaf: frozenset({_From(leaf)}),
    )
    used = {mark.leaf for mark in updates if isinstance(mark, _From)}
    return [Copy(leaf, _From(_GRADIENT) in state[leaf]) for leaf in leaves if leaf in used]


def unread_leaves(step: TracedStep) -> PyTree:
    """For each leaf of the state, whether this step's updates are the same whatever it holds."""
    updates, _ = step.follow(_through, state=lambda leaf: frozenset({_From(leaf)}))
    used = {mark.leaf for mark in updates if isinstance(mark, _From)}
    leaves, structure = flatten(step.state)
    return structure.unflatten(leaf not in used for leaf in range(len(leaves)))


def shifted(
    init: Callable[[PyTree], PyTree],
    state: PyTree,
    leaves: Collection[int],
    before: PyTree,
    after: PyTree,
) -> PyTree:
    """`state`, in which `leaves` lie as far from the parameters `after` as they lay from `before`.

    Wrappers mask, flatten or cast the parameters on their way to a copy, and so does `init`.
    """
    if not leaves:
        return state
    values, structure = flatten(state)
    old, new = (jax.tree.leaves(init(params)) for params in (before, after))
    for i in leaves:
        moved = (new[i] + (values[i] - old[i])).astype(values[i].dtype)
        values[i] = jnp.where(new[i] == old[i], values[i], moved)
    return structure.unflatten(values)


def _through(equation: core.JaxprEqn, given: list[Marks]) -> Marks:
    marks = frozenset(mark for mark in union(given) if isinstance(mark, _From))
    if (
        equation.primitive.name in ("reduce_sum", "reduce_max", "reduce_and", "reduce_or")
        and (equation.params["axes"])
    ):
        return frozenset(mark._replace(by_element=False) for mark in marks)
    return marks
