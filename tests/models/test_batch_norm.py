"""Against Flax's BatchNorm on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fnpar
from tests.replicas import assert_close, mesh_of
from tests.sweeps import slow

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(16, 2, 3)) + np.arange(16)[:, None, None] / 4)
Y = np.float32(RANDOM.normal(size=(16, 2, 3)))
WEIGHTS = {"in": np.float32(RANDOM.normal(size=(3, 3))), "scale": X[0, 0], "bias": Y[0, 0]}


def losses(norm, weights, x, y, **options):
    norm.scale.set_value(weights["scale"])
    norm.bias.set_value(weights["bias"])
    outputs = norm(jnp.tanh(x @ weights["in"]), **options)
    return jnp.square(jnp.tanh(outputs) - y).mean((1, 2)), (norm.mean[...], norm.var[...])


@jax.jit
def whole(x, y):
    def loss(weights):
        norm = nnx.BatchNorm(3, momentum=0.9, use_fast_variance=False, rngs=nnx.Rngs(0))
        values, statistics = losses(norm, weights, x, y)
        return values.mean(), statistics

    return jax.grad(loss, has_aux=True)(WEIGHTS)


def on_replicas(scope, devices, mask):
    @fnpar.parallelize
    def step(state, batch):
        x, y, mask = batch

        def loss(weights):
            norm = fnpar.models.BatchNorm(3, scope=scope)
            values, statistics = losses(norm, weights, x, y, mask=mask)
            return (values * mask).sum() / mask.sum(), statistics

        grads, statistics = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads, model_state=statistics, weight=mask.sum()), {}

    strategy, statistics = fnpar.strategies.mean(optax.sgd(1)), (np.zeros(3, "f4"),) * 2
    state = fnpar.TrainState.create(
        WEIGHTS, strategy, mesh=mesh_of(devices), replicas=4, model_state=statistics
    )
    state, _ = step(state, (X, Y, mask))
    return jax.tree.map(np.subtract, WEIGHTS, state.params), state.model_state


@pytest.mark.parametrize(("devices", "padding"), [(2, [0, 4, 5, 6, 7, 9, 10]), *slow((4, []))])
def test_synchronized_is_the_whole_batch_even_with_unequal_and_empty_replicas(devices, padding):
    mask = ~np.isin(np.arange(16), padding)
    assert_close(on_replicas("synchronized", devices, mask), whole(X[mask], Y[mask]), 1e-4)


def test_per_replica_is_the_mean_of_separate_batches():
    parts = map(whole, np.split(X, 4), np.split(Y, 4))
    expected = jax.tree.map(lambda *values: np.mean(values, 0), *parts)
    assert_close(on_replicas("per_replica", 2, np.ones(16, bool)), expected, 1e-4)


def test_outside_a_step_and_in_low_precision():
    @jax.jit
    def twice(x):
        norm = fnpar.models.BatchNorm(3, scope="synchronized", momentum=0)
        trained = norm(x)
        norm.eval()
        return trained, norm(x[:1]), norm.var[...]

    x = jnp.asarray(X, jnp.bfloat16)
    trained, evaluated, variance = twice(x)
    assert (trained.dtype, variance.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(variance, np.float64(x).var((0, 1)))
    assert_close(evaluated, trained[:1], 1e-2)
    with pytest.raises(fnpar.UsageError, match="'global', but must be 'synchronized' or"):
        fnpar.models.BatchNorm(3, scope="global")
