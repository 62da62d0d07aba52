"""Reduces the metrics of all replicas' steps."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fnpar import collectives
from fnpar._trees import PyTree, is_per_replica
from fnpar.rules._base import ratio
from fnpar.training.layout import REPLICA_AXES


def reduce_metrics(metrics: PyTree, weight: jax.Array) -> PyTree:
    """Floats' weighted means and integers' sums; `PerReplica` values are left as they are.

    Replicas of weight 0 are left out. If all have it, the means are 0.
    """
    nodes, structure = jax.tree.flatten(metrics, is_leaf=is_per_replica)
    values = [jnp.asarray(node) for node in nodes if not is_per_replica(node)]
    if not values:
        return metrics
    terms = [jnp.where(weight > 0, x * weight if _is_float(x) else _counted(x), 0) for x in values]
    total_weight, totals = collectives.sum((weight, terms), REPLICA_AXES)
    reduced = (
        ratio(total, total_weight) if _is_float(x) else total
        for x, total in zip(values, totals, strict=True)
    )
    return structure.unflatten(node if is_per_replica(node) else next(reduced) for node in nodes)


def unmarked(metrics: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: unmarked(node.value) if is_per_replica(node) else node,
        metrics,
        is_leaf=is_per_replica,
    )


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _counted(x: jax.Array) -> jax.Array:
    """Booleans and narrow integers as int32, in which a sum over replicas has room."""
    return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
