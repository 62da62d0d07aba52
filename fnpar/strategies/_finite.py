"""Whether an optimizer's step leaves its updates and its state finite."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar._trees import PyTree
from fnpar.collectives import WHOLE_LEAVES, on_cpu
from fnpar.strategies import _base as base
from fnpar.strategies._probes import TracedStep, safe_size
from fnpar.strategies._stacks import layer_sums

Path = tuple[Any, ...]
Step = tuple[PyTree, PyTree]
"""An optimizer's updates and its new state."""
Change = tuple[Any, Any]
"""An array before the step, or None, and after it."""


def guarded_step(
    update: Callable[[PyTree, PyTree, PyTree], Step],
    arguments: tuple[PyTree, PyTree, PyTree],
    size: Any,
    judge: Callable[[jax.Array], base.Outcome],
    adjust: Callable[[TracedStep, PyTree, PyTree], Step] | None = None,
    *,
    is_sharded: bool = False,
) -> tuple[PyTree, PyTree, base.Outcome]:
    """Steps a shared optimizer, or gives zeros and its old state, so that it can work in place.

    Args:
        update: The optimizer's.
        arguments: The gradients, its state and the parameters.
        size: At least the gradients' `magnitude`.
        judge: From whether the step is finite to whether it is applied.
        adjust: From the traced step, its updates and its state to the two that count.
        is_sharded: Whether the state is in slices. A step that is taken twice then sends twice.
    """
    grads, old, _ = arguments

    def typed(grads: PyTree, old: PyTree, params: PyTree) -> Step:
        updates, new = update(grads, old, params)
        return updates, base.same_on_shards(base.select(True, new, old), old)

    def step() -> Step:
        return adjust(traced, *traced.run(*arguments)) if adjust else traced.run(*arguments)

    def skip() -> Step:
        return jax.tree.map(jnp.zeros_like, tried[0]), old

    traced = TracedStep(typed, *arguments)
    tried, limit = step(), None if adjust else proved_limit(traced)
    outcome = judge(size <= limit if limit else stays_finite(grads, tried[0], old, tried[1]))
    # The try is then never stored. Of a `select` on a CPU, XLA would first copy the state.
    if traced.is_cheap and (on_cpu() if limit else not is_sharded):
        updates, new = lax.cond(outcome.applied, step, skip)
    else:
        updates, new = base.select(outcome.applied, tried, skip())
    return updates, new, outcome


def magnitude(tree: PyTree, *, is_sharded: bool = False) -> jax.Array:
    """A bound on the tree's values in float32, which is not finite if one of them is not.

    It is the largest sum of a leaf's absolute values, since XLA finds sums fastest.
    """
    if not (leaves := list(filter(_is_float, jax.tree.leaves(tree)))):
        return jnp.float32(0)
    with jax.named_scope(WHOLE_LEAVES):  # Where leaves are shards, any one's verdict counts.
        sums = layer_sums(_absolute, [leaves], [False] * len(leaves), is_sharded=is_sharded)
        # A float64 beyond the range is still finite. A maximum need not keep a NaN.
        largest = jnp.minimum(sums.max(), jnp.finfo(jnp.float32).max).astype(jnp.float32)
        return jnp.where(jnp.isfinite(sums).all(), largest, jnp.inf)


def proved_limit(step: TracedStep) -> float | None:
    """The `magnitude` of gradients up to which the optimizer can never overflow, if one is known.

    With it, a step is judged before it is taken, and the state is not read for that.
    """
    if any(jax.typeof(x).dtype == jnp.float64 for x in jax.tree.leaves(step.grads)):
        return None  # Its range is far beyond that of a magnitude.
    owner = _owners(step.grads)
    leaves = jax.tree.leaves_with_path(step.state)
    return safe_size(step, [path[: len(path) - len(owner(path, x) or ())] for path, x in leaves])


def stays_finite(grads: PyTree, updates: PyTree, old: PyTree, new: PyTree) -> jax.Array:
    """For the step from the state `old` to the state `new`.

    The arrays that belong to one parameter are added up, so that XLA checks them in one pass and
    need not store them first. A value that was not finite before is a placeholder, such as the
    best loss so far, and a line search notes a failed try as infinite on purpose.
    """
    owner = _owners(grads)
    groups: dict[Any, list[Change]] = {}

    def add(path: Path, before: Any, after: Any) -> None:
        own = owner(path, after)
        groups.setdefault(len(groups) if own is None else own, []).append((before, after))

    for path, x in (*jax.tree.leaves_with_path(grads), *jax.tree.leaves_with_path(updates)):
        add(path, None, x)
    states = (jax.tree.leaves_with_path(state, is_leaf=_is_search) for state in (old, new))
    for (path, before), (_, after) in zip(*states, strict=True):
        if not _is_search(after) and _is_float(before):
            add(path, before, after)
    return jnp.array(list(map(_are_finite, groups.values())), bool).all()


def _owners(grads: PyTree) -> Callable[[Path, Any], Path | None]:
    """From a leaf of the state to the parameter whose path ends its own, and has its shape."""
    shapes = {path: jnp.shape(x) for path, x in jax.tree.leaves_with_path(grads)}

    def owner(path: Path, x: Any) -> Path | None:
        ends = (path[i:] for i in range(len(path) + 1))
        return next((end for end in ends if shapes.get(end) == jnp.shape(x)), None)

    return owner


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _absolute(x: jax.Array) -> tuple[jax.Array]:
    return (jnp.abs(x),)


@jax.jit  # So that parameters of one shape are traced once.
def _are_finite(changes: list[Change]) -> jax.Array:
    values = [
        after if before is None else jnp.where(jnp.isfinite(before), after.astype(before.dtype), 0)
        for before, after in changes
    ]
    wide = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in values)
    return jnp.isfinite(functools.reduce(jnp.add, wide)).all()


def _is_search(node: Any) -> bool:
    return isinstance(
        node, optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
    )
