"""`state.insight`: the running averages, and the figures that users read from them."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._trees import PyTree
from fnpar.collectives import stacked_leaves
from fnpar.insight.averages import Average
from fnpar.insight.outliers import Scores
from fnpar.rules import ratio
from fnpar.strategies import Strategy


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
        """`|adasum(x)|^2 / sum |x_i|^2` by the leaves' names; NaN where there is no figure.

        It is 1 for orthogonal inputs, and `1 / replicas` for equal ones of equal weight. In the
        sum, each input is scaled by its weight over the largest weight. A leaf that the rule has as
        `stacked` has a figure for each layer, such as "blocks/w/3".
        """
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


def start(params: PyTree, strategy: Strategy, replicas: int, every: int) -> Insight:
    """Before any measurement. Of the strategy, only its rule's `stacked` changes the shapes."""
    marks = stacked_leaves(strategy.rule.stacked if strategy.rule else None, params)
    names: list[str] = []
    for name, leaf, mark in zip(_names(params), jax.tree.leaves(params), marks, strict=True):
        names += [f"{name}/{layer}" for layer in range(leaf.shape[0])] if mark else [name]
    return _empty(tuple(names), replicas, every)


def _empty(names: tuple[str, ...], replicas: int, every: int) -> Insight:
    return Insight(
        wait=jnp.int32(0),
        by_leaf=Average.empty(len(names)),
        moments=Average.empty(2),
        scores=Scores.empty(replicas),
        names=names,
        every=every,
    )


def resize(insight: Insight, replicas: int) -> Insight:
    """Only the noise scale means the same for another set of replicas."""
    if replicas == len(insight.scores.named):
        return insight
    return dataclasses.replace(
        _empty(insight.names, replicas, insight.every), moments=insight.moments
    )


def _names(params: PyTree) -> tuple[str, ...]:
    """Such as "layers/0/kernel", without the attribute in which a Flax variable has its array."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    boxes = [(jax.tree_util.GetAttrKey(name),) for name in ("value", "raw_value")]
    short = [path[:-1] if len(path) > 1 and path[-1:] in boxes else path for path in paths]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path in short]
    return tuple(names if len(set(names)) == len(names) else map(jax.tree_util.keystr, paths))


def _short(value: Any) -> float:
    return float(f"{value:.5g}")
