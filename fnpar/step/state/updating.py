"""How a state takes a step or syncs: the strategy speaks, and the other fields follow."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar import insight as insights
from fnpar._trees import PyTree
from fnpar.collectives import STEP_AXES, Axes
from fnpar.step import inputs
from fnpar.step.precision import LossScale, next_scale
from fnpar.step.programs import weigh, weighed_alike, with_auto_axes, with_received
from fnpar.step.state import tables
from fnpar.step.state.accumulator import gathered
from fnpar.step.state.fields import Fields, State
from fnpar.step.state.model_state import agreed
from fnpar.step.state.views import each_replica, last_synced, leave, own_params
from fnpar.strategies import Outcome, Update, all_finite, check_inputs, rescaled, select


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
    own = _counted(weight)
    examples = state.in_step.rows if weight is None else own
    take = _gathering if state.accumulator else _applied
    new, kept = take(state, _Call(grads, model_state, marked, examples, extra_args))
    assert new.in_step
    return dataclasses.replace(
        new,
        step=state.step + 1,
        tables=tables.stepped(state, changes, kept, own, has_received),
        in_step=new.in_step if weight is None else new.in_step._replace(weight=own),
    )


class _Call(NamedTuple):
    grads: PyTree
    model_state: PyTree
    weight: Any
    examples: jax.Array
    extra_args: dict[str, Any]


def _counted(weight: Any) -> jax.Array:
    own = jnp.asarray(1 if weight is None else weight, jnp.float32)
    return own if weight is None else jnp.where(own > 0, own, 0)


def _applied(state: State, call: _Call, times: jax.Array | None = None) -> tuple[State, Any]:
    """After the strategy's update; and whether this replica's step counts."""
    strategy = state.strategy if times is None else rescaled(state.strategy, times)

    def update(grads: PyTree) -> Update:
        with state.layout.exchanging_shards():
            return strategy.update(
                grads,
                state.strategy_state,
                last_synced(state)[0],
                axis_name=STEP_AXES,
                weight=call.weight,
                **call.extra_args,
            )

    if state.insight:
        step = insights.Step(state.step, strategy, call.grads, _counted(call.weight), call.examples)
        (updates, strategy_state, outcome), seen = insights.observe(state.insight, step, update)
    else:
        (updates, strategy_state, outcome), seen = update(call.grads), None
    new = _updated(state, updates, strategy_state, outcome, call.model_state, outcome)
    new = dataclasses.replace(new, loss_scale=_next_scale(state, outcome), insight=seen)
    return new, outcome.kept


def _gathering(state: State, call: _Call) -> tuple[State, Any]:
    """As `_applied`, but the strategy gets the mean of several calls, with the last of them."""
    assert state.accumulator
    weight = check_inputs(call.grads, state.params, call.weight, Axes.of(STEP_AXES))
    own = jnp.float32(1) if weight is None else weight
    now = gathered(state.accumulator, call.grads, own, call.examples)
    kept = all_finite(call.grads) & (own > 0)
    model_state = select(kept, call.model_state, state.model_state)
    # Only what an update changes goes through the branches.
    others = {"extras": state.extras, "tables": state.tables}
    core = dataclasses.replace(
        state, model_state=model_state, accumulator=None, extras=None, tables={}
    )

    def update() -> State:
        mean, total, examples = now.own.value
        grads = state.layout.like_params(select(True, mean, call.grads))
        whole = _Call(
            grads, model_state, None if weight is None else total, examples, call.extra_args
        )
        return select(True, _applied(core, whole, now.calls)[0], core)

    is_due = now.calls >= now.length
    new = lax.cond(is_due, update, lambda: core)
    left = now._replace(calls=jnp.where(is_due, 0, now.calls))
    return dataclasses.replace(new, accumulator=left, **others), kept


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
    if not state.in_step.synced:
        return dataclasses.replace(state, params=params, model_state=agree(), **changes)
    synced = lax.cond(agreeing.applied, agree, lambda: synced_model_state)
    # A period goes on after a skipped sync, but a skipped batch is given up whole.
    ends = agreeing.applied if state.strategy.local_params else True
    return dataclasses.replace(
        state,
        params=own_params(state, strategy_state, params),
        model_state=select(ends, synced, model_state),
        in_step=state.in_step._replace(synced=(params, synced)),
        **changes,
    )


def _next_scale(state: Fields, outcome: Outcome) -> LossScale | None:
    if not (state.loss_scale and state.precision):
        return None
    progress = state.strategy.progress
    steps = progress(state.strategy_state).phase + 1 if progress else state.strategy.period
    return next_scale(state.loss_scale, state.precision, outcome, steps)
