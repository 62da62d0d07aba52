"""Whether an optimizer's step leaves its updates and its state finite."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnpar._trees import PyTree


def stays_finite(grads: PyTree, updates: PyTree, old: PyTree, new: PyTree) -> jax.Array:
    """For the step from the state `old` to the state `new`.

    The arrays that belong to one parameter are added up, so that XLA checks them in one pass and
    need not store them first. A value that was not finite before is a placeholder, such as the
    best loss so far, and a line search notes a failed try as infinite on purpose.
    """
    totals = {path: _wide(x) for path, x in jax.tree.leaves_with_path(grads)}
    written = jax.tree.leaves_with_path(updates)
    states = (jax.tree.leaves_with_path(state, is_leaf=_is_search) for state in (old, new))
    for (path, before), (_, after) in zip(*states, strict=True):
        if not _is_search(after) and jnp.issubdtype(dtype := jax.typeof(before).dtype, jnp.inexact):
            written.append((path, jnp.where(jnp.isfinite(before), jnp.asarray(after, dtype), 0)))
    others = []
    for path, x in written:
        end = next((path[i:] for i in range(len(path) + 1) if path[i:] in totals), None)
        if end is not None and jnp.shape(x) == totals[end].shape:
            totals[end] += _wide(x)
        else:
            others.append(x)
    return jnp.array([jnp.isfinite(x).all() for x in (*totals.values(), *others)], bool).all()


def _wide(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _is_search(node: Any) -> bool:
    return isinstance(
        node, optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
    )
