"""What a strategy's exchange costs, from shapes alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnpar import sparse
from fnpar._trees import PyTree
from fnpar.collectives import DATA_AXIS, Traffic, count_traffic
from fnpar.step.replicate import map_replicas
from fnpar.step.state import TrainState, enter, leave


def exchange_cost(state: TrainState, ids: Mapping[str, int] | None = None) -> Traffic:
    """What one device sends per step, once any warm-up is over, and the rounds of one exchange.

    It is counted from the traced program: all that `apply_gradients` sends to other replicas, the
    model state included, metrics and insight aside. With a period, a sync's bytes are spread over
    its steps; an adaptive one counts as it now stands, as does a batch that grows. `ids` says how
    many a replica looks up and updates in each sparse table at every step. They are taken to spread
    evenly over the devices.
    """

    def exchange(tree: Any, _: None, replica: jax.Array) -> tuple[TrainState]:
        state = enter(tree, replica)
        # Stand-ins for values that this replica has computed.
        computed = state.params, state.model_state, replica.astype("float32")
        grads, model_state, loss = jax.lax.optimization_barrier(computed)
        extra_args = {"value": loss} if state.strategy.progress else {}  # A period may follow it.
        return (leave(state.apply_gradients(grads, model_state=model_state, **extra_args)),)

    def of_tables(tree: Any, _: None, replica: jax.Array) -> PyTree:
        tables = []
        for name, count in (ids or {}).items():
            table, keys = (
                tree.tables[name],
                sparse.Keys(*[jnp.full(count, replica, jnp.uint32)] * 2),
            )
            change = sparse.change(table, (keys, table.lookup(keys)))
            tables.append(sparse.stepped(table, change, jnp.float32(1), jnp.bool_(True)))
        return tables

    def traffic(function: Any, state: TrainState, sizes: Mapping[str, int]) -> Traffic:
        traced = jax.jit(lambda state: map_replicas(function, state.layout, state)).trace(state)
        return count_traffic(traced.jaxpr, sizes)

    rows = traffic(of_tables, state, state.mesh.shape) if ids else Traffic(0, 0)
    dense = dataclasses.replace(state, insight=None, tables={})
    sync = traffic(exchange, dense, {DATA_AXIS: state.layout.devices})
    period, progress = state.strategy.period, state.strategy.progress
    if progress and isinstance(state.step, jax.Array):
        period = int(progress(state.strategy_state).period)
    if state.accumulator and isinstance(state.accumulator.length, jax.Array):
        period *= int(state.accumulator.length)
    return Traffic(round(sync.bytes / period) + rows.bytes, sync.rounds + rows.rounds)
