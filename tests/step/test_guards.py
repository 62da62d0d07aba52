"""Mistakes that no single part can see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import fnpar
from tests.loop import toy


def test_parameters_that_a_step_has_ruined_are_neither_saved_nor_returned(tmp_path):
    @fnpar.parallelize
    def step(state, batch):
        state, metrics = toy.replica_step(state, batch)
        params = jax.tree.map(lambda x: x * jnp.sqrt(3.0 - state.step), state.params)
        return state.replace(params=params), metrics

    options = {"batch_size_per_replica": 2, "checkpoint_every": 2, "directory": tmp_path}
    with pytest.raises(fnpar.UsageError, match=r"At step 4, the parameter \['w'\] is not finite"):
        fnpar.fit(step, toy.new_state(), toy.DATA, steps=9, progress=False, **options)
    assert toy.saved_steps(tmp_path) == [2]


def test_insight_is_not_split_like_a_parameter_of_its_shape():
    mesh = Mesh(np.array(jax.devices()[:2]).reshape(1, 2), ("data", "model"))
    options = {"mesh": mesh, "replicas": 4, "param_specs": PartitionSpec("model")}
    state = fnpar.TrainState.abstract(np.ones(4, np.float32), toy.MEAN, insight=True, **options)
    assert not state.params.sharding.is_fully_replicated
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(state.insight))


def test_microbatches_do_not_round_a_model_state_that_was_created_whole():
    def loss(params, batch, key, average):
        return params["w"].sum(), 0.9 * average + 0.1 * batch["x"].mean()

    def step(state, batch):
        result = fnpar.gradients(loss, state, batch, has_model_state=True)
        return state.apply_gradients(result.grads, model_state=result.model_state), {}

    options = {"mesh": toy.mesh_of(2), "model_state": 0}
    state = fnpar.TrainState.abstract({"w": np.ones(3, np.float32)}, toy.MEAN, **options)
    with pytest.raises(fnpar.UsageError, match="would lose the fraction"):
        fnpar.parallelize(step).trace(state, {"x": toy.DATA["x"][:8]})
