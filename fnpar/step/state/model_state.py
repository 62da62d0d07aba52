"""Values that are not trained: how the replicas agree on them, and get copies of their own."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica
from fnpar.collectives import STEP_AXES, Axes
from fnpar.rules import ratio
from fnpar.strategies import Outcome, all_finite, consensus, distance, offset, select


def agreed(model_state: PyTree, synced: PyTree, outcome: Outcome) -> PyTree:
    """The model state after a sync. What is marked `PerReplica` stays each replica's own.

    A leaf whose mean is not finite keeps its old value: a running average would never recover.
    """
    nodes, structure = flatten(model_state, is_leaf=is_per_replica)
    olds = structure.flatten_up_to(synced)
    changed = [
        i for i, node in enumerate(nodes) if not is_per_replica(node) and node is not olds[i]
    ]
    shared = consensus([nodes[i] for i in changed], outcome.weight, Axes.of(STEP_AXES))
    for i, value in zip(changed, shared, strict=True):
        is_sound = all_finite(_news(value, olds[i]))
        nodes[i] = select(outcome.applied & is_sound, value, olds[i])
    return structure.unflatten(nodes)


def pooled(copies: PerReplica[PyTree], weights: jax.Array) -> PerReplica[PyTree]:
    """The replicas' copies of the model state, each set to what a sync would agree on."""
    weights = jnp.where(weights.any(), weights, 1)

    def pool(node: Any) -> Any:
        if is_per_replica(node):
            return node
        if not jnp.issubdtype(node.dtype, jnp.inexact):
            return jnp.broadcast_to(node[(weights > 0).argmax()], node.shape)
        origin = node[weights.argmax()]
        shares = ratio(weights, weights.sum()).reshape(-1, *[1] * origin.ndim)
        value = offset(origin, jnp.where(shares > 0, shares * distance(node, origin), 0).sum(0))
        return jnp.broadcast_to(value, node.shape)

    return PerReplica(jax.tree.map(pool, copies.value, is_leaf=is_per_replica))


def for_each_replica(tree: PyTree, replicas: int) -> PerReplica[PyTree]:
    def repeat(node: Any) -> Any:
        if is_per_replica(node):
            return jax.tree.map(jnp.copy, node)
        return jnp.broadcast_to(node, (replicas, *jnp.shape(node)))

    return PerReplica(jax.tree.map(repeat, tree, is_leaf=is_per_replica))


def _news(value: Any, old: Any) -> Any:
    """Without the values that stay as they were, such as the infinities of a mask."""
    is_float = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
    return jnp.where(value == old, 0, value) if is_float else ()
