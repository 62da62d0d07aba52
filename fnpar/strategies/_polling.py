"""How the replicas agree on whether an update is applied, and on who is to blame if it is not."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar.collectives import WHOLE_LEAVES, Axes, any_shard, typed_like
from fnpar.strategies._base import Outcome


def is_faulty(is_finite: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Whether this replica has a say and something unusable to say."""
    if weight is None:
        return ~is_finite
    return (weight != 0) & ~(is_finite & jnp.isfinite(weight) & (weight > 0))


class Poll(NamedTuple):
    culprit: jax.Array
    """The first faulty replica, or -1."""
    active: jax.Array
    """Whether any replica has examples."""
    reports: jax.Array
    """What each replica reported, in a row each."""


def poll(
    faulty: jax.Array,
    weight: jax.Array | None,
    axes: Axes,
    report: jax.Array | None = None,
    *,
    after: jax.Array | None = None,
) -> Poll:
    """One small round, which also carries any vector that each replica has to `report`.

    It waits for the scalar `after`, which should come of the exchange. A poll needs the whole
    backward pass, so an exchange that XLA queued behind it would overlap with none of that.
    """
    active = jnp.bool_(True) if weight is None else weight > 0
    own = jnp.stack([any_shard(faulty), active]).astype(jnp.float32)
    with jax.named_scope(WHOLE_LEAVES):  # A report may differ by shard; no vote does.
        unread = None if after is None else after.astype(jnp.float32)[None]
        rows = axes.all_rows(jnp.concatenate([x for x in (own, report, unread) if x is not None]))
        votes = typed_like(rows[:, :2], own) > 0
        culprit = jnp.where(votes[:, 0].any(), votes[:, 0].argmax(), -1)
    return Poll(
        culprit.astype(jnp.int32), votes[:, 1].any(), rows[:, 2 : None if after is None else -1]
    )


def judge(
    culprit: jax.Array, active: jax.Array, is_finite: jax.Array, weight: jax.Array | None
) -> Outcome:
    """Skips an update if a replica was faulty or what came of the combination is not finite."""
    skip = (culprit >= 0) | any_shard(~is_finite)
    # Or XLA would work the verdict out again for every leaf that depends on it.
    skip, applied = jax.lax.optimization_barrier((skip, active & ~skip))
    count = skip.astype(jnp.int32)
    kept = applied if weight is None else applied & (weight > 0)
    return Outcome(applied, count, count, culprit, kept, weight)
