"""AdaScale against its formulas in float64 NumPy."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import fnpar
from fnpar.strategies import adascale


@fnpar.parallelize
def step(state, batch):
    grads, weight = batch
    return state.apply_gradients(grads[0], weight=weight[0]), {}


def run(strategy, grads, weights=None, devices=2):
    """The update of each step, from gradients of shape [steps, replicas, size]."""
    mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
    grads = np.asarray(grads, np.float32)
    weights = np.ones(grads.shape[:2], np.float32) if weights is None else weights
    state = fnpar.TrainState.create(0 * grads[0, 0], strategy, mesh=mesh, replicas=grads.shape[1])
    positions = [np.array(state.params)]
    for batch in zip(grads, weights, strict=True):
        state, _ = step(state, batch)
        positions.append(np.array(state.params))
    return np.diff(positions, axis=0), state


def gains(grads):
    count, variance, signal = grads.shape[1], 0.0, 0.0
    decay = 1 - count / 1000
    for time, rows in enumerate(grads, 1):
        a, c = np.square(rows).sum(1).mean(), np.square(rows.mean(0)).sum()
        sample = count * (a - c) / (count - 1)
        variance = decay * variance + (1 - decay) * sample
        signal = decay * signal + (1 - decay) * max(c - sample / count, 0)
        v, s = variance / (1 - decay**time), signal / (1 - decay**time)
        yield (v + s) / (v / count + s)


def test_a_worked_example():
    updates, _ = run(adascale(optax.sgd(1.0)), [[[3, 1], [1, 3]]])
    np.testing.assert_allclose(updates, [[-2.5, -2.5]], rtol=1e-6)


@pytest.mark.parametrize(
    ("clock", "sgd"),
    [("steps", optax.sgd), ("gain", optax.sgd), ("gain", optax.inject_hyperparams(optax.sgd))],
)
def test_the_gain_scales_the_rate_and_may_drive_the_schedule(clock, sgd):
    grads = np.random.default_rng(0).normal(0.4, 1, (12, 8, 30))
    gain = np.array(list(gains(grads)))
    assert 2 < gain.min() < gain.max() < 7
    time = np.arange(12) if clock == "steps" else np.floor(np.cumsum(gain) - gain)
    optimizer = sgd(optax.linear_schedule(1.0, 0.0, 100))
    updates, _ = run(adascale(optimizer, clock=clock), grads)
    wanted = -(gain * (1 - time / 100))[:, None] * grads.mean(1)
    np.testing.assert_allclose(updates, wanted, rtol=1e-3, atol=1e-5)


def test_unequal_weights_leave_the_estimates_unbiased():
    weights, size = np.float32([8, 2, 4, 0]), 4000
    noise = np.random.default_rng(1).normal(size=(10, 4, size))
    grads = 0.25 + noise / np.sqrt(np.maximum(weights, 1))[:, None]
    grads[:, 3] = np.nan
    _, state = run(adascale(optax.sgd(1e-3)), grads, np.tile(weights, (10, 1)))
    variance, signal = size / 8, size * 0.25**2
    wanted = (variance + signal) / (variance / (14 / 8) + signal)
    assert float(state.strategy_state.rule.gain) == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("noise", [0, 1])
def test_the_scale_of_the_loss_does_not_matter(noise):
    grads = 0.4 + noise * np.random.default_rng(3).normal(size=(5, 8, 30))
    wanted = -np.array(list(gains(grads)))[:, None] * grads.mean(1)
    strategy = adascale(optax.sgd(1.0))
    for scale in (1e-12, 1e-4, 1e12):
        np.testing.assert_allclose(run(strategy, scale * grads)[0] / scale, wanted, atol=1e-4)


def test_one_replica_steps_as_its_optimizer_does():
    grads = np.random.default_rng(2).normal(size=(3, 1, 5))
    updates, _ = run(adascale(optax.sgd(0.5)), grads, devices=1)
    np.testing.assert_allclose(updates, -0.5 * grads[:, 0], atol=1e-6)


@pytest.mark.parametrize("options", [{"clock": "examples"}, {"smoothing": 1.0}])
def test_bad_options_are_refused(options):
    with pytest.raises(fnpar.UsageError, match=next(iter(options))):
        adascale(optax.sgd(1.0), **options)
