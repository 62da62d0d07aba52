"""From a state of all replicas to one replica's view of it inside a step, and back."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from fnpar._trees import PerReplica, PyTree

if TYPE_CHECKING:
    from fnpar.step.state import TrainState


class InStep(NamedTuple):
    """What a state carries only while a step runs."""

    replica: jax.Array
    weight: jax.Array
    """As last given to `apply_gradients`; negative before that."""
    synced: PyTree
    """With a period above 1, the shared `(params, model_state)` as of the last sync."""
    examples: jax.Array | None = None
    """For `insight`: the rows of this replica's batch, or 0 if its leaves disagree."""


def enter(state: TrainState, replica: jax.Array, batch: PyTree = None) -> TrainState:
    """One replica's view of a state, from its share of the leaves."""
    in_step = InStep(replica, jnp.float32(-1), None)
    if state.insight:
        rows = {len(x) for x in jax.tree.leaves(batch)}
        in_step = in_step._replace(examples=jnp.float32(rows.pop() if len(rows) == 1 else 0))
    if not (state.strategy.local_params and state.local_model_state):
        return dataclasses.replace(state, in_step=in_step)
    return dataclasses.replace(
        state,
        params=state.strategy.local_params(state.strategy_state, state.params),
        model_state=state.local_model_state.value,
        local_model_state=None,
        in_step=in_step._replace(synced=(state.params, state.model_state)),
    )


def leave(state: TrainState) -> TrainState:
    """Undoes `enter`."""
    params, model_state = synced(state)
    own = PerReplica(state.model_state) if state.strategy.local_params else None
    return dataclasses.replace(
        state, params=params, model_state=model_state, local_model_state=own, in_step=None
    )


def synced(state: TrainState) -> tuple[PyTree, PyTree]:
    """The shared `(params, model_state)` as of the last sync, inside a step or outside."""
    return (state.in_step and state.in_step.synced) or (state.params, state.model_state)
