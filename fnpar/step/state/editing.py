"""Changes to a state that are no training steps: other values, replicas or observers."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from fnpar import insight as insights
from fnpar._checks import whole_number
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten
from fnpar.rules import inherit
from fnpar.step import inputs
from fnpar.step.layout import place
from fnpar.step.precision import cast_floats
from fnpar.step.state.accumulator import shared_out
from fnpar.step.state.fields import Fields, State
from fnpar.step.state.model_state import for_each_replica, pooled
from fnpar.step.state.updating import synchronized
from fnpar.step.state.views import compiled
from fnpar.strategies import copy_leaves, forgetting, shifted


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
    changes = {name: inputs.unshared(new, getattr(state, name)) for name, new in changes.items()}
    params = changes.pop("params", state.params)
    new = dataclasses.replace(state, **changes)
    if state.local_model_state and "model_state" in changes:
        own = for_each_replica(new.model_state, state.layout.replicas).value
        if changed := _changed(new.model_state, state.model_state):
            own = _mixed(changed, own, state.local_model_state.value)
        new = dataclasses.replace(new, local_model_state=PerReplica(own))
    return _with_params(new, params)


def _with_params(state: State, params: PyTree) -> State:
    changed = _changed(params, state.params)
    arrays = jax.tree.leaves((state.params, state.strategy_state))
    is_abstract = any(
        isinstance(x, jax.ShapeDtypeStruct) for x in (*arrays, *jax.tree.leaves(params))
    )
    if not any(changed) or state.strategy_state is None or is_abstract:
        return dataclasses.replace(state, params=params)
    if state.strategy.progress:
        phase = state.strategy.progress(state.strategy_state).phase
        # Or the next sync would add the old moves to the new values.
        if isinstance(phase, jax.core.Tracer) or phase > 0:
            state = compiled(synchronized, state)
            params = _mixed(changed, params, state.params)
    marks = flatten(params)[1].unflatten(changed)
    strategy_state = forgetting(state.strategy_state, marks)
    new = dataclasses.replace(state, params=params, strategy_state=strategy_state)
    if not copy_leaves(state.strategy.init, state.params):
        return new
    return compiled(_rebased, new, state.params, marks)


def _changed(new: PyTree, old: PyTree) -> list[bool]:
    """For each leaf, whether it is another array; nothing if the two trees differ in form."""
    (leaves, structure), (olds, old_structure) = flatten(new), flatten(old)
    if structure != old_structure or list(map(np.shape, leaves)) != list(map(np.shape, olds)):
        return []
    return [x is not y for x, y in zip(leaves, olds, strict=True)]


def _mixed(changed: list[bool], new: PyTree, old: PyTree) -> PyTree:
    leaves, structure = flatten(new)
    triples = zip(changed, leaves, jax.tree.leaves(old), strict=True)
    return structure.unflatten(x if is_new else y for is_new, x, y in triples)


def _rebased(state: State, before: PyTree, changed: PyTree) -> State:
    """An optimizer that remembers the parameters `before` would lead back to them."""
    state = state.layout.unpadded(state)
    init, average = state.strategy.init, state.strategy.average
    moved = shifted(init, state.strategy_state, copy_leaves(init, before), before, state.params)
    if average:
        moved = average.restart(moved, state.params, changed)
    return state.layout.padded(dataclasses.replace(state, strategy_state=moved))


def at_step(state: State, step: int) -> State:
    number = np.int32(whole_number("step", step))
    return dataclasses.replace(state, step=place(number, state.layout.replicated))


def resized(state: State, replicas: int) -> State:
    layout = dataclasses.replace(state.layout, replicas=replicas)
    if state.local_model_state and state.strategy.progress:
        own = pooled(state.local_model_state, state.strategy.progress(state.strategy_state).weight)
        state = dataclasses.replace(state, local_model_state=own)
    elif state.local_model_state and state.accumulator:
        own = pooled(state.local_model_state, state.accumulator.own.value.weight)
        state = dataclasses.replace(state, local_model_state=own)
    rest = inherit(dataclasses.replace(state, strategy_state=None), replicas)
    if state.accumulator:
        rest = dataclasses.replace(rest, accumulator=shared_out(state.accumulator, replicas))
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


def averaged(state: State) -> State:
    average, state = state.strategy.average, state.layout.unpadded(state)
    assert average
    params = average.params(state.strategy_state, state.params)
    restarted = average.restart(state.strategy_state, params)
    return state.layout.padded(dataclasses.replace(state, params=params, strategy_state=restarted))
