"""What becomes of the work of an unfinished period when the number of replicas changes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from fnpar import collectives
from fnpar._trees import PerReplica, PyTree
from fnpar.rules import Rule, inherit, ratio
from fnpar.strategies._consensus import distance, offset
from fnpar.strategies._local.safeguard import Guarded
from fnpar.strategies._local.state import LocalState, Pending, forgetting
from fnpar.strategies._local.syncing import Sync

# The fields in which an optimizer holds progress that the parameters do not show yet.
_UNAPPLIED = {
    optax.MultiStepsState: "acc_grads",
    optax.ApplyEvery: "grad_acc",
    contrib.ScheduleFreeState: "z",
}


def resized(sync: Sync, state: LocalState, replicas: int) -> LocalState:
    """Optimizers are inherited; mid-period, all go on from where the old ones would meet."""
    old = state.pending.value if state.pending else None
    pooled = PerReplica(_pooled(state.optimizer.value, old.weight if old else None))
    new = inherit(state._replace(optimizer=pooled, rule=()), replicas)
    new = new._replace(rule=sync.rule.resize(state.rule, replicas))
    if old is None:  # A safeguard that rests does not keep its average up to date.
        return forgetting(new, not sync.needs_guard(replicas))
    common = _common_move(old.displacement, old.weight, sync.rule, replicas)
    if sync.safeguard and isinstance(new.rule, Guarded):
        rule = sync.safeguard.resize(new.rule, old.displacement, old.weight, common)
        new = new._replace(rule=rule)
    displacement = jax.tree.map(
        lambda x, like: jnp.broadcast_to(x, (replicas, *x.shape)).astype(like.dtype),
        common,
        old.displacement,
    )
    none = jnp.zeros(replicas, jnp.int32)
    weight = jnp.full(replicas, old.weight.sum() / replicas)
    pending = Pending(displacement, weight, none.at[0].set(old.skipped.sum(dtype=jnp.int32)), none)
    return new._replace(pending=PerReplica(pending))


def _pooled(states: PyTree, weights: jax.Array | None) -> PyTree:
    """The replicas' states, in which each has the mean of what would be lost with a replica."""

    def pool(x: jax.Array) -> jax.Array:
        shares = jnp.ones(len(x)) if weights is None else jnp.where(weights.any(), weights, 1)
        mean = offset(x[0], _mean(distance(x, x[0]), shares))
        return jnp.broadcast_to(mean, x.shape)

    def one(node: Any) -> Any:
        if type(node) not in _UNAPPLIED:
            return node
        field = _UNAPPLIED[type(node)]
        inner = type(node)(*_pooled(tuple(node), weights))
        return inner._replace(**{field: jax.tree.map(pool, getattr(node, field))})

    return jax.tree.map(one, states, is_leaf=lambda node: type(node) in _UNAPPLIED)


def _common_move(moves: PyTree, weights: jax.Array, rule: Rule, replicas: int) -> PyTree:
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
