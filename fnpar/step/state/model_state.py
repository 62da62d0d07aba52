"""Values that are not trained: how the replicas agree on them, and get copies of their own."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica
from fnpar.collectives import Axes
from fnpar.rules import ratio
from fnpar.step.layout import REPLICA_AXES
from fnpar.strategies import Outcome, all_finite, consensus, select


def agreed(model_state: PyTree, synced: PyTree, outcome: Outcome) -> PyTree:
    """The model state after a sync. What is marked `PerReplica` stays each replica's own.

    A leaf whose mean is not finite keeps its old value: a running average would never recover.
    """
    nodes, structure = flatten(model_state, is_leaf=is_per_replica)
    olds = structure.flatten_up_to(synced)
    changed = [
        i for i, node in enumerate(nodes) if not is_per_replica(node) and node is not olds[i]
    ]
    shared = consensus([nodes[i] for i in changed], outcome.weight, Axes.of(REPLICA_AXES))
    for i, value in zip(changed, shared, strict=True):
        nodes[i] = select(outcome.applied & all_finite(value), value, olds[i])
    return structure.unflatten(nodes)


def pooled(copies: PerReplica[PyTree], weights: jax.Array) -> PerReplica[PyTree]:
    """The replicas' copies of the model state, each set to what a sync would agree on."""
    active = weights > 0

    def pool(node: Any) -> Any:
        if is_per_replica(node):
            return node
        value = node[active.argmax()]
        if jnp.issubdtype(node.dtype, jnp.inexact):
            shares = ratio(weights, weights.sum()).reshape(-1, *[1] * value.ndim)
            mean = jnp.where(shares > 0, shares * node, 0).sum(0).astype(node.dtype)
            value = jnp.where(active.any(), mean, value)
        return jnp.broadcast_to(value, node.shape)

    return PerReplica(jax.tree.map(pool, copies.value, is_leaf=is_per_replica))


def for_each_replica(tree: PyTree, replicas: int) -> PerReplica[PyTree]:
    def repeat(node: Any) -> Any:
        if is_per_replica(node):
            return jax.tree.map(jnp.copy, node)
        return jnp.broadcast_to(node, (replicas, *jnp.shape(node)))

    return PerReplica(jax.tree.map(repeat, tree, is_leaf=is_per_replica))
