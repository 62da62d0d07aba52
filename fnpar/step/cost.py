"""What a strategy's exchange costs, from shapes alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from fnpar.collectives import Traffic, count_traffic
from fnpar.step.replicate import map_replicas
from fnpar.step.state import TrainState, enter, leave


def exchange_cost(state: TrainState) -> Traffic:
    """What one device sends per step, once any warm-up is over, and the rounds of one exchange.

    It is counted from the traced program: all that `apply_gradients` sends, the model state
    included, metrics and insight aside. With a period, a sync's bytes are spread over its steps;
    an adaptive one counts as it now stands.
    """

    def exchange(tree: Any, _: None, replica: jax.Array) -> tuple[TrainState]:
        state = enter(tree, replica)
        # Stand-ins for values that this replica has computed.
        computed = state.params, state.model_state, replica.astype("float32")
        grads, model_state, loss = jax.lax.optimization_barrier(computed)
        extra_args = {"value": loss} if state.strategy.progress else {}  # A period may follow it.
        return (leave(state.apply_gradients(grads, model_state=model_state, **extra_args)),)

    state = dataclasses.replace(state, insight=None)
    traced = jax.jit(lambda state: map_replicas(exchange, state.layout, state)).trace(state)
    sync = count_traffic(traced.jaxpr, state.mesh.shape)
    period, progress = state.strategy.period, state.strategy.progress
    if progress and isinstance(state.step, jax.Array):
        period = int(progress(state.strategy_state).period)
    return sync._replace(bytes=round(sync.bytes / period))
