"""What a `local` strategy keeps from step to step."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar._trees import PerReplica, PyTree
from fnpar.strategies._local.period import Clock
from fnpar.strategies._local.safeguard import Guarded


class Pending(NamedTuple):
    """What one replica has done since the last sync."""

    displacement: PyTree
    weight: jax.Array
    skipped: jax.Array
    streak: jax.Array


class LocalState(NamedTuple):
    optimizer: PerReplica[PyTree]
    rule: PyTree
    outer: PyTree
    pending: PerReplica[Pending] | None = None
    """None at period 1, as is `clock`."""
    clock: Clock | None = None


def nothing_pending(params: PyTree) -> Pending:
    # At least float32: steps too small to change a bfloat16 parameter still add up.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")), params)
    return Pending(zeros, jnp.float32(0), jnp.int32(0), jnp.int32(0))


def unguarded(state: PyTree) -> PyTree:
    """Any strategy's state as it would be without Adasum's safeguard, which then stays off."""
    if isinstance(state, LocalState) and isinstance(state.rule, Guarded):
        return state._replace(rule=state.rule.rule)
    return state


def forgetting(state: PyTree, changed: PyTree) -> PyTree:
    """Any strategy's state, whose safeguard no longer leads the parameters that have `changed`.

    That is a prefix of the parameters, whose leaves are booleans.
    """
    if not (isinstance(state, LocalState) and isinstance(state.rule, Guarded)):
        return state
    recent = state.rule.recent
    marks = jax.tree.broadcast(changed, recent)
    # A product is placed as its factor is, and the average is always finite.
    recent = jax.tree.map(lambda x, mark: x * 0 if mark else x, recent, marks)
    return state._replace(rule=state.rule._replace(recent=recent))
