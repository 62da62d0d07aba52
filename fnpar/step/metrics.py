"""Reduces metrics: floats to weighted means, integers to sums."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnpar import collectives
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica
from fnpar.rules import ratio
from fnpar.step.layout import REPLICA_AXES, Layout
from fnpar.step.replicate import map_replicas


class Unreduced(NamedTuple):
    """One step's metrics as each replica has them."""

    metrics: PyTree
    weight: jax.Array


def reduce_metrics(metrics: PyTree, weight: jax.Array) -> PyTree:
    """Over all replicas; `PerReplica` values are left as they are.

    Replicas of weight 0 are left out. If all have it, the means are NaN.
    """
    nodes, structure = flatten(metrics, is_leaf=is_per_replica)
    values = [node for node in nodes if not is_per_replica(node)]
    if not values:
        return metrics
    total, terms = collectives.sum((weight, weighted_terms(values, weight)), REPLICA_AXES)
    reduced = iter(mean_of_terms(terms, total))
    return structure.unflatten(node if is_per_replica(node) else next(reduced) for node in nodes)


@functools.partial(jax.jit, static_argnums=1)
def reduce_steps(steps: Sequence[PerReplica[Unreduced]], layout: Layout) -> list[PyTree]:
    """The metrics of several steps that kept them apart. XLA joins the all-reduces into one."""

    def reduce(steps: Sequence[PerReplica[Unreduced]], *_: Any) -> list[PyTree]:
        return [reduce_metrics(*step.value) for step in steps]

    return unmarked(map_replicas(reduce, layout, steps))


def weighted_terms(tree: PyTree, weight: jax.Array) -> PyTree:
    """What to add up, in types with room for it: float32 and int32 at least."""

    def term(x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if _is_float(x):
            return jnp.where(weight == 0, 0, x * weight)
        return jnp.where(weight == 0, 0, x.astype(jnp.int32) if x.dtype.itemsize < 4 else x)

    return jax.tree.map(term, tree)


def mean_of_terms(totals: PyTree, weight: jax.Array) -> PyTree:
    """The mean of nothing is NaN, since 0 would pass for a perfect loss."""

    def mean(total: jax.Array) -> jax.Array:
        return jnp.where(weight > 0, ratio(total, weight), jnp.nan)

    return jax.tree.map(lambda x: mean(x) if _is_float(x) else x, totals)


def unmarked(metrics: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: unmarked(node.value) if is_per_replica(node) else node,
        metrics,
        is_leaf=is_per_replica,
    )


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
