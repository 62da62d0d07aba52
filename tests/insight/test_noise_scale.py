import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnpar
from fnpar import strategies
from fnpar.insight.sketch import sketch
from tests.insight.support import create, flat, given_step, gradients
from tests.replicas import assert_same_bits

FROZEN = optax.sgd(0.0)


@given(st.lists(st.integers(0, 9), min_size=4, max_size=4), st.integers(0, 99))
def test_one_measurement_matches_numpy_for_any_weights(averaging, weights, seed):
    weights, grads = np.array(weights, np.float32), gradients(seed, shared=1.0)
    grads["w"][weights == 0] = np.nan
    record = given_step(averaging, (grads, weights))[0].insight.record()
    rows, counts = flat(grads)[weights > 0], weights[weights > 0]
    if len(rows) < 2:
        assert record == {}
        return
    # McCandlish et al., from the expected squares at the mean batch and at the whole one.
    small, large = counts.mean(dtype=float), counts.sum(dtype=float)
    apart, together = counts @ np.sum(rows**2, 1) / large, np.sum((counts @ rows / large) ** 2)
    signal = (large * together - small * apart) / (large - small)
    noise = (apart - together) / (1 / small - 1 / large)
    assert record == {"noise_scale": pytest.approx(noise / signal, rel=1e-3)}


def test_a_skipped_step_leaves_the_averages_alone(averaging):
    weights, grads = np.ones(4, np.float32), gradients(1)
    state, _ = given_step(averaging, (gradients(0), weights))
    grads["b"][2, 0] = np.inf
    after, _ = given_step(state, (grads, weights))
    assert after.health.skipped == 1
    assert_same_bits(after.insight, state.insight)


def test_a_gradient_whose_square_overflows_leaves_no_trace(averaging):
    grads = gradients(0)
    grads["w"][1] *= 1e25
    state, _ = given_step(averaging, (grads, np.ones(4, np.float32)))
    assert state.health.skipped == 0
    assert state.insight.record() == {}
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.insight))


def loss_fn(params, batch, key):
    """An example's gradient is `params - x`."""
    losses = jnp.sum((params["w"].astype(jnp.float32) - batch["x"]) ** 2, (1, 2)) / 2
    return losses.mean(where=batch.get("real"))


@fnpar.parallelize
def train_step(state, batch):
    count = (lambda part: part["real"].sum()) if "real" in batch else None
    result = fnpar.gradients(loss_fn, state, batch, microbatches=2, count=count)
    state = state.apply_gradients(result.grads, weight=result.weight)
    return state, {"noise_scale": state.insight.noise_scale}


@pytest.mark.parametrize(
    ("strategy", "precision", "real"),
    [
        (strategies.power_sgd(FROZEN, rank=1), None, None),
        (strategies.synchronous(FROZEN, fnpar.rules.adasum()), "float16", [8, 3, 0, 5]),
    ],
)
def test_it_finds_the_known_scale_of_a_model_larger_than_its_sketch(strategy, precision, real):
    """With x normal round 0.25 in every coordinate, the scale is 1 / 0.25^2 examples."""
    precision = precision and fnpar.Precision(precision, initial_scale=256.0)
    state = create(strategy, shapes={"w": (60, 50)}, precision=precision)
    mask = {"real": (np.arange(8) < np.array(real)[:, None]).ravel()} if real else {}
    rng = np.random.default_rng(0)
    for _ in range(30):
        batch = {"x": 0.25 + rng.standard_normal((32, 60, 50), np.float32), **mask}
        state, metrics = train_step(state, batch)
    assert state.health.skipped == 0
    assert state.insight.record()["noise_scale"] == pytest.approx(16, rel=0.08)
    assert metrics["noise_scale"] == pytest.approx(state.insight.noise_scale)


def test_sketches_are_unbiased_for_gradients_of_rank_one():
    leaves = [jnp.ones((40, 30)), jnp.ones((40, 30)), jnp.ones((3, 3, 5, 20)) * 1j, jnp.ones(70)]
    sketches = jax.jit(jax.vmap(lambda seed: sketch(leaves, 64, seed)))(jnp.arange(400))
    assert sketches.shape == (400, 64)
    squares = np.sum(np.square(sketches), 1) / sum(x.size for x in leaves)
    assert squares.mean() == pytest.approx(1, abs=0.04)
    assert abs(np.corrcoef(squares[1:], squares[:-1])[0, 1]) < 0.2
    assert squares.std() < 1.3 * np.sqrt(2 / 64)
