"""Changes to a state that are no training steps: other values, replicas or observers."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from fnpar import insight as insights
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.rules import inherit
from fnpar.step import inputs
from fnpar.step.layout import place
from fnpar.step.precision import cast_floats
from fnpar.step.state.fields import Fields, State
from fnpar.step.state.model_state import for_each_replica, pooled
from fnpar.step.state.views import compiled


def replaced(state: State, changes: dict[str, PyTree]) -> State:
    if state.in_step and state.strategy.period > 1 and "params" in changes:
        raise UsageError(
            f"Under {state.strategy.name} a step cannot replace params, which differ between "
            "replicas until the next sync. Make the change part of the optimizer."
        )
    if state.in_step:
        return dataclasses.replace(state, **changes)
    if state.precision and "params" in changes:
        changes["params"] = cast_floats(changes["params"], jnp.float32)
    for name in changes:
        changes[name] = inputs.unshared(changes[name], getattr(state, name))
    new = dataclasses.replace(state, **changes)
    if state.local_model_state and "model_state" in changes:
        own = for_each_replica(new.model_state, state.layout.replicas)
        new = dataclasses.replace(new, local_model_state=own)
    if keeps_average(state) and _ids(new.params) != _ids(state.params):
        return compiled(_restarted, new)
    return new


def resized(state: State, replicas: int) -> State:
    layout = dataclasses.replace(state.layout, replicas=replicas)
    if state.local_model_state and state.strategy.progress:
        own = pooled(state.local_model_state, state.strategy.progress(state.strategy_state).weight)
        state = dataclasses.replace(state, local_model_state=own)
    rest = inherit(dataclasses.replace(state, strategy_state=None), replicas)
    strategy_state = state.strategy.resize(state.strategy_state, replicas)
    insight = insights.resize(state.insight, replicas) if state.insight else None
    return dataclasses.replace(rest, strategy_state=strategy_state, insight=insight, layout=layout)


def observed_every(state: State, every: int | None) -> State:
    """With no observer, or with its own, or else with a new one that has that interval."""
    if every is None:
        return dataclasses.replace(state, insight=None)
    if state.insight:
        return state
    new = insights.start(state.params, state.strategy, state.layout.replicas, every)
    new = jax.tree.map(lambda x: place(np.asarray(x), state.layout.replicated), new)
    return dataclasses.replace(state, insight=new)


def keeps_average(state: Fields) -> bool:
    return bool(state.strategy.average and state.strategy.average.is_kept(state.strategy_state))


def _ids(tree: PyTree) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def averaged(state: State) -> State:
    assert state.strategy.average
    params = state.strategy.average.params(state.strategy_state, state.params)
    return _restarted(dataclasses.replace(state, params=params))


def _restarted(state: State) -> State:
    assert state.strategy.average
    restarted = state.strategy.average.restart(state.strategy_state, state.params)
    return dataclasses.replace(state, strategy_state=restarted)
