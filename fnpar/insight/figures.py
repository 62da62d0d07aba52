"""Running figures on how the replicas differ: orthogonality, the noise scale, and outliers."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar import collectives
from fnpar._trees import PyTree
from fnpar.collectives import STEP_AXES, Axes, sketch
from fnpar.insight.averages import Average
from fnpar.insight.outliers import FEWEST_REPLICAS, Scores, judge
from fnpar.rules import AdasumRule, orthogonality, ratio
from fnpar.strategies import Outcome, Strategy

_SKETCH_WIDTH = 1024
# What is left of an average after each measurement.
_ORTHOGONALITY_DECAY, _NOISE_DECAY = 0.5, 0.97


class Step(NamedTuple):
    """What one replica knows of a call of `apply_gradients`."""

    number: jax.Array
    grads: PyTree
    weight: jax.Array
    examples: jax.Array
    """Those behind `grads`, or 0 if that is not known."""
    outcome: Outcome


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Insight:
    """`state.insight`: running averages that all replicas share, inside a step and outside.

    Read `orthogonality`, `noise_scale` and `outliers`, or `record()` for all of them as plain
    values. The other attributes are the averages behind them, and may change.
    """

    wait: jax.Array
    """The steps to let pass; the first exchange after them is measured."""
    by_leaf: Average
    moments: Average
    """The trace of the examples' covariance, and the squared norm of the true gradient."""
    scores: Scores
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    every: int = dataclasses.field(metadata={"static": True})

    @property
    def orthogonality(self) -> dict[str, jax.Array]:
        """`|adasum(x)|^2 / sum |x_i|^2` by the leaves' names; NaN where there is no figure."""
        values = jnp.where(self.by_leaf.mass > 0, self.by_leaf.mean, jnp.nan)
        return dict(zip(self.names, values, strict=True))

    @property
    def noise_scale(self) -> jax.Array:
        """The batch size, in examples, at which a gradient's noise equals its signal; or NaN."""
        noise, signal = self.moments.mean
        return jnp.where(signal > 0, ratio(noise, signal), jnp.nan)

    @property
    def outliers(self) -> jax.Array:
        """For each replica, whether its gradients are persistently out of line."""
        return self.scores.named > 0

    def record(self) -> dict[str, Any]:
        """The figures that exist, as JSON holds them. It waits for the step that made them."""
        host = jax.device_get(self)
        record: dict[str, Any] = {}
        leaves = zip(self.names, *host.by_leaf, strict=True)
        if layers := {name: _short(mean) for name, mean, mass in leaves if mass > 0}:
            record["orthogonality"] = layers
        noise, signal = map(float, host.moments.mean)
        if signal > 0:
            record["noise_scale"] = _short(noise / signal)
        if (host.scores.named >= 0).any():
            record["outliers"] = np.flatnonzero(host.outliers).tolist()
        return record


def start(params: PyTree, replicas: int, every: int) -> Insight:
    """Before any measurement. The shapes do not depend on the strategy."""
    names = _names(params)
    return Insight(
        wait=jnp.int32(0),
        by_leaf=Average.empty(len(names)),
        moments=Average.empty(2),
        scores=Scores.empty(replicas),
        names=names,
        every=every,
    )


def resize(insight: Insight, params: PyTree, replicas: int) -> Insight:
    """Only the noise scale means the same for another set of replicas."""
    if replicas == len(insight.scores.named):
        return insight
    return dataclasses.replace(start(params, replicas, insight.every), moments=insight.moments)


def observe(insight: Insight, strategy: Strategy, step: Step) -> Insight:
    """Inside a step. Shared values decide whether to measure, so all replicas branch alike."""
    with jax.named_scope("fnpar/insight"):
        # The interval may be shorter than it was in the run that saved a checkpoint.
        later = jnp.maximum(jnp.minimum(insight.wait, insight.every) - 1, 0)
        return lax.cond(
            step.outcome.applied & (insight.wait == 0),
            lambda: _measured(insight, strategy, step),
            lambda: dataclasses.replace(insight, wait=later),
        )


def _measured(insight: Insight, strategy: Strategy, step: Step) -> Insight:
    axes, outcome = Axes.of(STEP_AXES), step.outcome
    by_leaf, moments = insight.by_leaf, insight.moments
    if outcome.probe is not None and isinstance(strategy.rule, AdasumRule):
        weight = jnp.float32(1) if outcome.weight is None else outcome.weight
        values = orthogonality(strategy.rule, outcome.probe.norms(step.number), weight, axes)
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

    if strategy.period == 1:  # Or the gradients would belong to different parameters.
        active = jnp.sum(examples > 0)
        noise = scatters.sum() / (active - 1)
        values = jnp.stack([noise, jnp.sum(mean**2) - noise / examples.sum()])
        moments = moments.after(values, (active > 1) & jnp.isfinite(values).all(), _NOISE_DECAY)
    scores, wait = insight.scores, jnp.int32(insight.every - 1)
    if axes.size >= FEWEST_REPLICAS:
        scores, is_urgent = judge(scores, weights, norms, cosines)
        wait = jnp.where(is_urgent, 0, wait)
    return dataclasses.replace(insight, wait=wait, by_leaf=by_leaf, moments=moments, scores=scores)


def _names(params: PyTree) -> tuple[str, ...]:
    """Such as "layers/0/kernel", without the attribute in which a Flax variable has its array."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    boxes = [(jax.tree_util.GetAttrKey(name),) for name in ("value", "raw_value")]
    short = [path[:-1] if len(path) > 1 and path[-1:] in boxes else path for path in paths]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path in short]
    return tuple(names if len(set(names)) == len(names) else map(jax.tree_util.keystr, paths))


def _short(value: Any) -> float:
    return float(f"{value:.5g}")
