"""A batch that spans several calls of the step, whose gradients each replica averages by itself.

The number of calls is a value in the state, so it can change without a new compilation.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._trees import PerReplica, PyTree
from fnpar.rules import ratio
from fnpar.step.inputs import bare_shapes
from fnpar.step.layout import place
from fnpar.step.state.fields import Accumulator, Fields, Gathered, State
from fnpar.step.state.model_state import for_each_replica


def accumulating(state: State, length: int) -> State:
    """The state that updates once `length` calls have been gathered. It takes no copy."""
    if state.accumulator is None:
        shardings = jax.tree.map(lambda x: x.sharding, _added(with_room(state)))
        with state.layout.context():
            added = jax.jit(_empty, out_shardings=shardings)(_needed(state))
        state = _with(state, added)
    assert state.accumulator
    number = place(np.int32(length), state.layout.replicated)
    return dataclasses.replace(state, accumulator=state.accumulator._replace(length=number))


def with_room(state: State) -> State:
    """With shapes for what `accumulating` would add."""
    if state.accumulator:
        return state
    shapes = _with(bare_shapes(state), jax.eval_shape(_empty, bare_shapes(_needed(state))))
    return _with(state, _added(state.layout.with_shardings(shapes)))


def without_room(state: State) -> State:
    own = state.local_model_state if state.strategy.local_params else None
    return dataclasses.replace(state, accumulator=None, local_model_state=own)


def _needed(state: State) -> State:
    return dataclasses.replace(state, extras=None, strategy_state=None, tables={})


def _empty(state: Fields) -> tuple[Accumulator, Any]:
    replicas = state.layout.replicas
    grads = jax.tree.map(
        lambda x: jnp.zeros((replicas, *x.shape), jnp.promote_types(x.dtype, jnp.float32)),
        state.params,
    )
    own = Gathered(grads, jnp.zeros(replicas, jnp.float32), jnp.zeros(replicas, jnp.float32))
    model_state = None if state.local_model_state else for_each_replica(state.model_state, replicas)
    return Accumulator(jnp.int32(1), jnp.int32(0), PerReplica(own)), model_state


def _added(state: Fields) -> tuple[Accumulator | None, Any]:
    return state.accumulator, None if state.strategy.local_params else state.local_model_state


def _with(state: State, added: tuple[Accumulator | None, Any]) -> State:
    own = state.local_model_state or added[1]
    return dataclasses.replace(state, accumulator=added[0], local_model_state=own)


def gathered(before: Accumulator, grads: PyTree, weight: Any, examples: Any) -> Accumulator:
    """Inside a step: after one more call. A weight that is no count spoils the whole batch."""
    old = before.own.value
    weight = jnp.where(weight >= 0, weight, jnp.nan)
    # What an update has used is overwritten now, which saves it a pass to clear it.
    earlier, seen = (jnp.where(before.calls > 0, x, 0) for x in (old.weight, old.examples))
    total = earlier + weight

    def mean(held: jax.Array, new: jax.Array) -> jax.Array:
        held = jnp.where(earlier > 0, held, 0)
        return jnp.where(weight > 0, held + (new - held) * ratio(weight, total), held)

    own = Gathered(jax.tree.map(mean, old.grads, grads), total, seen + examples)
    return Accumulator(before.length, before.calls + 1, PerReplica(own))


def shared_out(before: Accumulator, replicas: int) -> Accumulator:
    """For another count of replicas, which all get the mean of what the old ones had gathered."""
    old = before.own.value
    shares = ratio(old.weight, old.weight.sum())

    def mean(rows: jax.Array) -> jax.Array:
        value = jnp.tensordot(shares, rows, 1, precision="highest")
        return jnp.broadcast_to(value, (replicas, *value.shape))

    counts = (jnp.full(replicas, x.sum() / replicas) for x in (old.weight, old.examples))
    return before._replace(own=PerReplica(Gathered(jax.tree.map(mean, old.grads), *counts)))
