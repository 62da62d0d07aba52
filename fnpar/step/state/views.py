"""A state as one replica sees it inside a step, and the way back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PerReplica, PyTree
from fnpar.step.replicate import map_replicas
from fnpar.step.state.fields import Fields, InStep, State


def enter(state: State, replica: jax.Array, batch: PyTree = None) -> State:
    """One replica's view of a state, from its share of the leaves."""
    lengths = {len(x) for x in jax.tree.leaves(batch)}
    rows = jnp.float32(lengths.pop() if len(lengths) == 1 else 0)
    in_step = InStep(replica, jnp.float32(-1), rows)
    if not state.local_model_state:
        return dataclasses.replace(state, in_step=in_step)
    return dataclasses.replace(
        state,
        params=own_params(state, state.strategy_state, state.params),
        model_state=state.local_model_state.value,
        local_model_state=None,
        in_step=in_step._replace(synced=(state.params, state.model_state)),
    )


def leave(state: State) -> State:
    """Undoes `enter`."""
    params, model_state = last_synced(state)
    is_local = state.strategy.local_params or state.accumulator
    own = PerReplica(state.model_state) if is_local else None
    return dataclasses.replace(
        state, params=params, model_state=model_state, local_model_state=own, in_step=None
    )


def last_synced(state: Fields) -> tuple[PyTree, PyTree]:
    """The shared `(params, model_state)` as of the last sync, inside a step or outside."""
    if not (state.in_step and state.in_step.synced):
        return state.params, state.model_state
    params, model_state = state.in_step.synced
    # Without a period the parameters are shared, and the step may have replaced them.
    return params if state.strategy.local_params else state.params, model_state


def own_params(state: Fields, strategy_state: PyTree, shared: PyTree) -> PyTree:
    local = state.strategy.local_params
    return local(strategy_state, shared) if local else shared


def each_replica(state: State, function: Callable[[State], Any]) -> Any:
    """`function` sees no tables."""
    return _each_replica(dataclasses.replace(state, tables={}), function)


@functools.partial(jax.jit, static_argnums=1)
def _each_replica(state: State, function: Callable[[State], Any]) -> Any:
    return map_replicas(lambda state, _, i: function(enter(state, i)), state.layout, state)


def compiled(function: Callable[..., State], state: State, *args: Any) -> State:
    """The tables stay outside, since a compiled function would copy them."""
    dense = dataclasses.replace(state, tables={})
    with state.layout.context():
        new = jax.jit(function, out_shardings=state.layout.shardings(dense))(dense, *args)
    return dataclasses.replace(new, tables=state.tables)
