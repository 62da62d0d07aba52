"""Whether an optimizer's step leaves its updates and its state finite."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnpar._trees import PyTree

Change = tuple[Any, Any]
"""An array before the step, or None, and after it."""


def stays_finite(grads: PyTree, updates: PyTree, old: PyTree, new: PyTree) -> jax.Array:
    """For the step from the state `old` to the state `new`.

    The arrays that belong to one parameter are added up, so that XLA checks them in one pass and
    need not store them first. A value that was not finite before is a placeholder, such as the
    best loss so far, and a line search notes a failed try as infinite on purpose.
    """
    shapes = {path: jnp.shape(x) for path, x in jax.tree.leaves_with_path(grads)}
    groups: dict[Any, list[Change]] = {}

    def add(path: tuple[Any, ...], before: Any, after: Any) -> None:
        ends = (path[i:] for i in range(len(path) + 1))
        own = next((end for end in ends if shapes.get(end) == jnp.shape(after)), len(groups))
        groups.setdefault(own, []).append((before, after))

    for path, x in (*jax.tree.leaves_with_path(grads), *jax.tree.leaves_with_path(updates)):
        add(path, None, x)
    states = (jax.tree.leaves_with_path(state, is_leaf=_is_search) for state in (old, new))
    for (path, before), (_, after) in zip(*states, strict=True):
        if not _is_search(after) and jnp.issubdtype(jax.typeof(before).dtype, jnp.inexact):
            add(path, before, after)
    return jnp.array(list(map(_are_finite, groups.values())), bool).all()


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
