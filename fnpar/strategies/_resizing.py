"""What becomes of the work of an unfinished period when the number of replicas changes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from fnpar import collectives
from fnpar._trees import PyTree
from fnpar.rules import Rule, ratio
from fnpar.strategies._base import distance, offset

# The fields in which an optimizer holds progress that the parameters do not show yet.
_UNAPPLIED = {
    optax.MultiStepsState: "acc_grads",
    optax.ApplyEvery: "grad_acc",
    contrib.ScheduleFreeState: "z",
}


def pooled_optimizers(states: PyTree, weights: jax.Array | None) -> PyTree:
    """The replicas' states, in which each has the mean of what would be lost with a replica."""

    def pool(x: jax.Array) -> jax.Array:
        shares = jnp.ones(len(x)) if weights is None else jnp.where(weights.any(), weights, 1)
        mean = offset(x[0], _mean(distance(x, x[0]), shares))
        return jnp.broadcast_to(mean, x.shape)

    def one(node: Any) -> Any:
        if type(node) not in _UNAPPLIED:
            return node
        field = _UNAPPLIED[type(node)]
        inner = type(node)(*pooled_optimizers(tuple(node), weights))
        return inner._replace(**{field: jax.tree.map(pool, getattr(node, field))})

    return jax.tree.map(one, states, is_leaf=lambda node: type(node) in _UNAPPLIED)


def common_move(moves: PyTree, weights: jax.Array, rule: Rule, replicas: int) -> PyTree:
    """The move that, made by all of `replicas`, syncs to where these moves would have."""
    if "adasum" in rule.name:
        return _adasum(moves, weights, rule)
    factor = ratio(weights.sum(), weights.max() * replicas) if rule.name == "sum" else 1
    return jax.tree.map(lambda x: factor * _mean(x, weights), moves)


def _mean(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.tensordot(ratio(weights, weights.sum()), rows, 1, precision="highest")


def _adasum(moves: PyTree, weights: jax.Array, rule: Rule) -> PyTree:
    """A level at a time, each row with one partner, so that no device has to hold all rows."""
    if (size := rule.adasum_group or 1) > 1:
        groups = weights.reshape(-1, size)
        moves = jax.tree.map(
            lambda x: jax.vmap(_mean)(x.reshape(*groups.shape, *x.shape[1:]), groups), moves
        )
        weights = groups.sum(1)

    def pair(rows: PyTree, weights: jax.Array) -> PyTree:
        return collectives.adasum_stacked(rows, "xla", weights=weights, stacked=rule.stacked)

    for level in range((len(weights) - 1).bit_length()):
        gap = 2**level
        rows = jax.tree.map(lambda x, gap=gap: jnp.stack([x, jnp.roll(x, -gap, 0)], 1), moves)
        both = jnp.stack([weights, jnp.pad(weights[gap:], (0, gap))], 1)
        moves, weights = jax.vmap(pair)(rows, both), both.max(1)
    return jax.tree.map(lambda x: x[0], moves)
