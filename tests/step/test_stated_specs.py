"""A strategy may say how its own state is split, also over the replicas."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.strategies import Outcome, Strategy
from tests.step.programs.support import make_mesh

GRADS = np.random.default_rng(0).normal(size=(3, 4, 6, 8)).astype(np.float32)


def update(grads, state, params, *, axis_name, weight=None):
    """Momentum of which each replica keeps two columns."""
    mean = fnpar.collectives.mean(grads, axis_name)
    columns = jax.lax.dynamic_slice_in_dim(mean, 2 * jax.lax.axis_index(axis_name), 2, 1)
    velocity = 0.9 * state["velocity"] + columns
    whole = jnp.concatenate(fnpar.collectives.all_gather(velocity, axis_name), 1)
    return -whole, {**state, "velocity": velocity}, Outcome()


def strategy_with(specs):
    def init(params):
        zeros = jnp.zeros_like(params)
        return {"velocity": zeros, "like": zeros, "own": fnpar.PerReplica(zeros.T)}

    return Strategy(name="sliced", init=init, update=update, specs=specs)


SLICED = strategy_with(
    lambda _, spec: {"velocity": P(*spec or [None], "data"), "like": None, "own": P(None, *spec)}
)


@fnpar.parallelize
def step(state, grads):
    return state.apply_gradients(grads[0]), {}


def test_slices_train_and_restore_on_another_mesh(tmp_path):
    zeros, options = np.zeros((6, 8), np.float32), {"replicas": 4}
    mesh = make_mesh(data=2, t=2)
    state = fnpar.TrainState.create(zeros, SLICED, mesh=mesh, param_specs=P("t"), **options)
    for grads in GRADS[:2]:
        state, _ = step(state, grads)
    held = [x.addressable_data(0).shape for x in jax.tree.leaves(state.strategy_state)]
    assert held == [(3, 8), (2, 8, 3), (3, 4)]
    with fnpar.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state)
        mesh = make_mesh(jax.sharding.AxisType.Explicit, data=4)
        state = checkpointer.restore(fnpar.TrainState.abstract(zeros, SLICED, mesh=mesh, **options))
    state, _ = step(state, GRADS[2])

    optimizer, params = optax.sgd(1.0, momentum=0.9), zeros
    moments = optimizer.init(params)
    for grads in GRADS:
        updates, moments = optimizer.update(grads.mean(0), moments)
        params = params + updates
    np.testing.assert_allclose(state.params, params, atol=1e-6)
    np.testing.assert_allclose(state.strategy_state["velocity"], moments[0].trace, atol=1e-6)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"velocity": P("data")}, r"shape \(6, 8\), and .* splits it in 4 for 4 replicas"),
        ({"own": P("data")}, "not for a leaf that is marked PerReplica"),
        ({"velocity": P(None, ("t", "data"))}, "Name 'data' first"),
        ({"like": P("model")}, "names the axis 'model'"),
    ],
)
def test_specs_that_do_not_fit_are_refused(specs, message):
    strategy = dataclasses.replace(SLICED, specs=lambda state, _: dict.fromkeys(state) | specs)
    with pytest.raises(fnpar.UsageError, match=message):
        fnpar.TrainState.abstract(GRADS[0, 0], strategy, mesh=make_mesh(data=2, t=2), replicas=4)
