"""Watches a strategy's update inside a step, and takes a measurement when one is due."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import collectives
from fnpar._trees import PyTree
from fnpar.collectives import STEP_AXES, Axes
from fnpar.insight.figures import Insight
from fnpar.insight.orthogonality import orthogonality
from fnpar.insight.outliers import FEWEST_REPLICAS, judge
from fnpar.insight.sketch import sketch
from fnpar.rules import ratio
from fnpar.strategies import Outcome, Strategy, Update

_SKETCH_WIDTH = 1024
# What is left of an average after each measurement.
_ORTHOGONALITY_DECAY, _NOISE_DECAY = 0.5, 0.97


class Step(NamedTuple):
    """What one replica knows of a call of `apply_gradients`."""

    number: jax.Array
    strategy: Strategy
    grads: PyTree
    weight: jax.Array
    examples: jax.Array
    """Those behind `grads`, or 0 if that is not known."""


def observe(
    insight: Insight, step: Step, update: Callable[[PyTree], Update]
) -> tuple[Update, Insight]:
    """`update(step.grads)`, and the figures after it.

    Shared values decide whether to measure, so all replicas branch alike.
    """
    step = step._replace(grads=jax.tree.map(_settled, step.grads))
    updates, state, outcome = update(step.grads)
    with jax.named_scope("fnpar/insight"):
        # The interval may be shorter than it was in the run that saved a checkpoint.
        later = jnp.maximum(jnp.minimum(insight.wait, insight.every) - 1, 0)
        insight = lax.cond(
            outcome.applied & (insight.wait == 0),
            lambda: _measured(insight, step, outcome),
            lambda: dataclasses.replace(insight, wait=later),
        )
    return (updates, state, outcome), insight


def _settled(gradient: Any) -> Any:
    """Has XLA compute a gradient once, so that we measure what the strategy is given.

    Otherwise it may fuse the gradient into each reader. That is faster with only one, by 3% of a
    transformer's step. Each leaf has its own barrier, and waits for no other.
    """
    return lax.optimization_barrier(gradient) if isinstance(gradient, jax.Array) else gradient


def _measured(insight: Insight, step: Step, outcome: Outcome) -> Insight:
    axes, rule = Axes.of(STEP_AXES), step.strategy.rule
    by_leaf, moments = insight.by_leaf, insight.moments
    if outcome.exchange and rule and rule.adasum_group:
        weight = jnp.float32(1) if outcome.weight is None else outcome.weight
        values = orthogonality(outcome.exchange, rule, weight, axes, step.number)
        by_leaf = by_leaf.after(values, jnp.isfinite(values), _ORTHOGONALITY_DECAY)

    own = sketch(jax.tree.leaves(step.grads), _SKETCH_WIDTH, step.number)
    own = jnp.where(step.weight > 0, own, 0)
    norm = jnp.linalg.norm(own)
    unit = jnp.where(jnp.isfinite(norm), ratio(own, norm), 0)
    total, weighted, units = collectives.sum((step.weight, step.weight * own, unit), axes.names)
    mean, others = ratio(weighted, total), units - unit
    cosine = ratio(jnp.sum(unit * others), jnp.linalg.norm(others))
    scatter = step.examples * jnp.sum((own - mean) ** 2)
    row = jnp.stack([step.weight, step.examples, norm, cosine, scatter])
    weights, examples, norms, cosines, scatters = axes.all_rows(row).T

    if step.strategy.period == 1:  # Or the gradients would belong to different parameters.
        active = jnp.sum(examples > 0)
        # Unbiased for any counts of examples: sum b |g - mean|^2 / (K - 1), and what that leaves.
        noise = scatters.sum() / (active - 1)
        values = jnp.stack([noise, jnp.sum(mean**2) - noise / examples.sum()])
        moments = moments.after(values, (active > 1) & jnp.isfinite(values).all(), _NOISE_DECAY)
    scores, wait = insight.scores, jnp.int32(insight.every - 1)
    if axes.size >= FEWEST_REPLICAS:
        scores, is_urgent = judge(scores, weights, norms, cosines)
        wait = jnp.where(is_urgent, 0, wait)
    return dataclasses.replace(insight, wait=wait, by_leaf=by_leaf, moments=moments, scores=scores)
