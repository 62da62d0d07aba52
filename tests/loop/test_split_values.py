"""Evaluation, the drift check and the hash, where leaves are split."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.loop import evaluation
from fnpar.loop.consistency import check_drift, tree_sha256
from tests import hlo
from tests.replicas import put
from tests.step.test_sharded import grid

W = np.float32(np.random.default_rng(0).normal(size=(64, 256)))
X = np.float32(np.random.default_rng(1).normal(size=(7, 64)))
MEAN = fnpar.strategies.mean(optax.sgd(1))


def test_evaluation_gathers_no_parameter():
    def measure(state, x):
        return {"size": ((x @ state.params) ** 2).mean(1)}

    mesh = grid(2, 2, kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        state = fnpar.TrainState.create(W, MEAN, mesh=mesh, param_specs=P(None, "model"))
        result = fnpar.evaluate(measure, state, X, batch_size_per_replica=2)
    assert result == {"size": pytest.approx(((np.float64(X) @ W) ** 2).mean()), "examples": 7}
    lowered = jax.jit(evaluation._measure_batch, static_argnums=0).lower(measure, state, X[:4])
    assert 0 < hlo.bytes_sent(lowered.compile().as_text()) < 100


@pytest.mark.parametrize(
    "kind", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit]
)
def test_evaluation_sees_one_value_of_what_each_replica_keeps(kind):
    def measure(state, x):
        return {name: x[:, 0] * 0 + value for name, value in state.model_state.value.items()}

    mesh, own = grid(2, names=("data",), kind=kind), {"mean": np.float32(0), "count": np.int32(0)}
    state = fnpar.TrainState.create(
        W, MEAN, mesh=mesh, replicas=4, model_state=fnpar.PerReplica(own)
    )
    own = {"mean": np.float32([1, 2, 3, 6]), "count": np.int32([5, 6, 7, 8])}
    state = state.replace(model_state=fnpar.PerReplica(put(own, mesh, "data")))
    assert fnpar.evaluate(measure, state, X) == {"mean": 3, "count": 5, "examples": 7}


def test_drift_in_one_copy_of_one_shard_is_found():
    mesh = grid(3, 2)
    sound = put(W, mesh, None, "model")
    check_drift({"w": sound, "own": put(W[:3], mesh, "data")}, mesh, 1)
    parts = [np.array(shard.data) for shard in sound.addressable_shards]
    parts[3][-1, -1] = np.nextafter(parts[3][-1, -1], 9)
    parts = jax.device_put(parts, [shard.device for shard in sound.addressable_shards])
    drifted = jax.make_array_from_single_device_arrays(W.shape, sound.sharding, parts)
    with pytest.raises(RuntimeError, match=r"\['w'\] on device 3 .* device 1 .* 2 of 3"):
        check_drift({"w": drifted, "own": put(W[:3], mesh, "data")}, mesh, 1)


def test_the_hash_ignores_the_layout():
    specs = [P(), P("model"), P("data", "model")]
    hashes = {tree_sha256(jax.device_put(W, NamedSharding(grid(2, 2), spec))) for spec in specs}
    assert hashes == {tree_sha256(jax.device_put(W))}
