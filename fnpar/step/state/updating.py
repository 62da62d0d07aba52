"""How a state takes a step or syncs: the strategy speaks, and the other fields follow."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar import insight as insights
from fnpar._trees import PyTree
from fnpar.collectives import STEP_AXES
from fnpar.step import inputs
from fnpar.step.precision import LossScale, next_scale
from fnpar.step.programs import weigh, weighed_alike, with_auto_axes, with_received
from fnpar.step.state import tables
from fnpar.step.state.fields import Fields, State
from fnpar.step.state.model_state import agreed
from fnpar.step.state.views import each_replica, last_synced, leave
from fnpar.strategies import Outcome, Update, select


def stepped(
    state: State,
    grads: PyTree,
    model_state: PyTree,
    weight: Any,
    rows: Any,
    extra_args: dict[str, Any],
) -> State:
    """One replica's view after `apply_gradients`, whose `tables` are `rows`."""
    if model_state is None:
        model_state = state.model_state
    inputs.require_like(model_state, state.model_state, "model_state", check_dtypes=False)
    tables.require_tables(state, rows)
    rows = dict(rows or {})
    of_rows = {name: x[1:2] for name, x in rows.items() if isinstance(x, tuple | list)}
    weigh(grads, weight, of_rows)
    of_rows, has_received = with_received(of_rows, weight)
    rows |= {name: (*rows[name][:1], *x, *rows[name][2:]) for name, x in of_rows.items()}
    if callable(gradient := extra_args.get("grad_fn")):
        extra_args = extra_args | {"grad_fn": lambda *args: weigh(gradient(*args), weight)}
    losses = {name: x for name in ("value_fn", "obj_fn") if callable(x := extra_args.get(name))}
    extra_args = extra_args | jax.tree.map(weighed_alike, losses, is_leaf=callable)
    return with_auto_axes(
        _stepped, state, grads, model_state, weight, rows, has_received, extra_args
    )


def _stepped(
    state: State,
    grads: PyTree,
    model_state: PyTree,
    weight: Any,
    rows: Any,
    has_received: Any,
    extra_args: dict[str, Any],
) -> State:
    assert state.in_step
    changes, grads, marked = tables.proposed(state, rows, grads, weight)
    grads = state.layout.like_params(grads)

    def update(grads: PyTree) -> Update:
        with state.layout.exchanging_shards():
            return state.strategy.update(
                grads,
                state.strategy_state,
                last_synced(state)[0],
                axis_name=STEP_AXES,
                weight=marked,
                **extra_args,
            )

    own = jnp.float32(1)
    if weight is not None:
        own = jnp.asarray(weight, jnp.float32)
        own = jnp.where(own > 0, own, 0)
    if state.insight:
        examples = state.in_step.rows if weight is None else own
        step = insights.Step(state.step, state.strategy, grads, own, examples)
        (updates, strategy_state, outcome), seen = insights.observe(state.insight, step, update)
    else:
        (updates, strategy_state, outcome), seen = update(grads), None
    new = _updated(state, updates, strategy_state, outcome, model_state, outcome)
    assert new.in_step
    return dataclasses.replace(
        new,
        step=state.step + 1,
        loss_scale=_next_scale(state, outcome),
        insight=seen,
        tables=tables.stepped(state, changes, outcome, own, has_received),
        in_step=new.in_step if weight is None else new.in_step._replace(weight=own),
    )


def synchronized(state: State) -> State:
    (synced,) = each_replica(state, _synchronize)
    return synced


def _synchronize(state: State) -> tuple[State]:
    assert state.strategy.synchronize
    with state.layout.exchanging_shards():
        update = state.strategy.synchronize(
            state.strategy_state, last_synced(state)[0], axis_name=STEP_AXES
        )
    outcome = update[2]
    # With no step to combine, the model state may still have been replaced since the last sync.
    weight = None if outcome.weight is None else jnp.where(outcome.applied, outcome.weight, 1)
    agreeing = Outcome(jnp.bool_(True), weight=weight)
    return (leave(_updated(state, *update, state.model_state, agreeing)),)


def _updated(
    state: State,
    updates: PyTree,
    strategy_state: PyTree,
    outcome: Outcome,
    model_state: PyTree,
    agreeing: Outcome,
) -> State:
    """One replica's view after the strategy has spoken. The model state follows `agreeing`."""
    assert state.in_step
    params, synced_model_state = last_synced(state)
    params = select(outcome.applied, optax.apply_updates(params, updates), params)
    model_state = select(outcome.kept, model_state, state.model_state)

    def agree() -> PyTree:
        return agreed(model_state, synced_model_state, agreeing)

    changes = {"strategy_state": strategy_state, "health": state.health.after(outcome)}
    if not state.strategy.local_params:
        return dataclasses.replace(state, params=params, model_state=agree(), **changes)
    synced = lax.cond(agreeing.applied, agree, lambda: synced_model_state)
    return dataclasses.replace(
        state,
        params=state.strategy.local_params(strategy_state, params),
        model_state=select(agreeing.applied, synced, model_state),
        in_step=state.in_step._replace(synced=(params, synced)),
        **changes,
    )


def _next_scale(state: Fields, outcome: Outcome) -> LossScale | None:
    if not (state.loss_scale and state.precision):
        return None
    progress = state.strategy.progress
    steps = progress(state.strategy_state).phase + 1 if progress else state.strategy.period
    return next_scale(state.loss_scale, state.precision, outcome, steps)
