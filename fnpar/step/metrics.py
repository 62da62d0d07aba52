"""Reduces metrics: floats to weighted means, integers to sums."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnpar import collectives
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica
from fnpar.collectives import STEP_AXES
from fnpar.rules import ratio
from fnpar.step.layout import Layout
from fnpar.step.programs import has_wrapped
from fnpar.step.replicate import map_replicas


class Unreduced(NamedTuple):
    """One step's metrics as each replica has them."""

    metrics: PyTree
    weight: jax.Array
    rough: list[jax.Array | None]
    """Each metric of 32-bit integers in float32, whose sum tells how often theirs has wrapped."""

    @classmethod
    def of(cls, metrics: PyTree, weight: jax.Array) -> Unreduced:
        metrics = jax.tree.map(jnp.asarray, metrics)
        nodes = jax.tree.leaves(metrics, is_leaf=is_per_replica)
        rough = [x.astype(jnp.float32) if can_wrap(x) else None for x in nodes]
        return cls(metrics, weight, rough)


def can_wrap(node: Any) -> bool:
    return not is_per_replica(node) and node.dtype in (jnp.int32, jnp.uint32)


class _Wide(NamedTuple):
    """A sum of 32-bit integers that may not fit in 32 bits."""

    wrapped: jax.Array
    rough: jax.Array


def reduce_metrics(own: Unreduced, bounds: Unreduced | None = None) -> PyTree:
    """Over all replicas; `PerReplica` values are left as they are.

    Replicas of weight 0 are left out. If all have it, the means are NaN. Unless `bounds` show that
    the sums of integers fit their type, `exact` must be called on the result.
    """
    nodes, structure = flatten(own.metrics, is_leaf=is_per_replica)
    limits: list[Any] = bounds.rough if bounds else [math.inf] * len(nodes)
    replicas = jax.lax.axis_size(STEP_AXES)
    values, roughs = [], list[Any]()
    for node, rough, limit in zip(nodes, own.rough, limits, strict=True):
        if not is_per_replica(node):
            values.append(node)
            if rough is None or limit * replicas < (2**31 if replicas > 1 else math.inf):
                roughs.append(None)
            else:
                roughs.append(jnp.where(own.weight == 0, 0, rough))
    if not values:
        return own.metrics
    terms = weighted_terms(values, own.weight)
    total, terms, roughs = collectives.sum((own.weight, terms, roughs), STEP_AXES)
    pairs = zip(mean_of_terms(terms, total), roughs, strict=True)
    reduced = (x if rough is None else _Wide(x, rough) for x, rough in pairs)
    return structure.unflatten(node if is_per_replica(node) else next(reduced) for node in nodes)


def exact(metrics: PyTree) -> PyTree:
    """Waits for each sum that may have wrapped. One that has becomes a NumPy array of int64."""

    def true_sum(node: Any) -> Any:
        if not isinstance(node, _Wide):
            return node
        if isinstance(node.rough, jax.core.Tracer):
            kind = jnp.iinfo(node.wrapped.dtype)
            least, most = np.array([kind.min, kind.max], kind.dtype)
            limit = jnp.where(node.rough < 0, least, most)
            return jnp.where(has_wrapped(*node), limit, node.wrapped)
        wrapped = np.asarray(node.wrapped).astype(np.int64)
        total = wrapped + (np.rint((np.asarray(node.rough) - wrapped) / 2**32).astype(int) << 32)
        return node.wrapped if np.array_equal(total, wrapped) else np.asarray(total)

    def is_wide(node: Any) -> bool:
        return isinstance(node, _Wide)

    if not any(map(is_wide, jax.tree.leaves(metrics, is_leaf=is_wide))):
        return metrics
    return jax.tree.map(true_sum, metrics, is_leaf=is_wide)


def reduce_steps(steps: Sequence[PerReplica[Unreduced]], layout: Layout) -> list[PyTree]:
    """The metrics of several steps that kept them apart."""
    return exact(_reduce_steps(steps, layout))


@functools.partial(jax.jit, static_argnums=1)
def _reduce_steps(steps: Sequence[PerReplica[Unreduced]], layout: Layout) -> list[PyTree]:
    """Steps that are alike travel as one array, since between CPUs each array has its packets."""

    def together(steps: list[Unreduced]) -> list[PyTree]:
        reduced = jax.vmap(reduce_metrics)(jax.tree.map(lambda *x: jnp.stack(x), *steps))
        return [jax.tree.map(operator.itemgetter(i), reduced) for i in range(len(steps))]

    def reduce(steps: Sequence[PerReplica[Unreduced]], *_: Any) -> list[PyTree]:
        runs = itertools.groupby((x.value for x in steps), lambda x: jax.tree.map(jax.typeof, x))
        return [metrics for _, alike in runs for metrics in together(list(alike))]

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
