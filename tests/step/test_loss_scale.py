"""Float16's loss scale, under strategies that carry something from step to step."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import rules, strategies
from tests import problem
from tests.replicas import assert_close

SGD = optax.sgd(0.1, momentum=0.5)
STRATEGIES = {
    "one_bit": strategies.one_bit_sgd(SGD, min_size=0),
    "dgc": strategies.dgc(0.1, sparsity=0.8, min_size=0, warmup_steps=2),
    "power_sgd": strategies.power_sgd(SGD, 1, min_size=0),
    "int8": strategies.synchronous(SGD, rules.mean(wire="int8", min_size=0)),
    "adascale": strategies.adascale(SGD),
}


@fnpar.parallelize
def step(state, slopes):
    result = fnpar.gradients(lambda w, x, _: jnp.sum(w * x[0]), state, slopes)
    return state.apply_gradients(result.grads), {}


def assert_scale_and_overflow_leave_no_trace(strategy):
    slopes = np.random.default_rng(0).normal(size=(7, 4, 8, 6)).astype(np.float16).astype("f4")
    slopes[3, 2, 0, 0] = 1000  # Which float16 holds, but not times the scale.
    precision = fnpar.Precision("float16", initial_scale=256, grow_after=2, shrink=0.25)
    start = np.zeros((8, 6), np.float32)
    scaled = problem.create(strategy, params=start, precision=precision)
    plain, scales = problem.create(strategy, params=start), []
    for index, batch in enumerate(slopes):
        scaled, _ = step(scaled, batch)
        scales.append(float(scaled.loss_scale.scale))
        if index != 3:
            plain, _ = step(plain, batch)
    assert scales == [256, 512, 512, 128, 128, 256, 256]
    assert (int(scaled.health.skipped), int(scaled.health.replica)) == (1, 2)
    assert_close((scaled.params, scaled.strategy_state), (plain.params, plain.strategy_state))


@pytest.mark.parametrize("name", ["dgc", "adascale"])
def test_a_changing_scale_and_an_overflow_leave_no_trace(name):
    assert_scale_and_overflow_leave_no_trace(STRATEGIES[name])


@pytest.mark.parametrize(
    ("options", "scale"),
    [({"period": 4}, 4), ({"period": 4, "warmup_steps": 99}, 4), ({"period": 9}, 1)],
)
def test_the_scale_grows_by_the_steps_that_syncs_have_covered(options, scale):
    precision = fnpar.Precision("float16", initial_scale=1, grow_after=4)
    strategy = strategies.local_sgd(SGD, **options)
    state = problem.create(strategy, params=np.zeros(2, np.float32), precision=precision)
    for _ in range(8):
        state, _ = step(state, np.ones((4, 2), np.float32))
    assert float(state.loss_scale.scale) == scale


def test_fit_lets_the_scale_shrink_after_a_lost_period_but_gives_up_on_nan():
    strategy = strategies.local_sgd(optax.sgd(1.0), 6)

    def fit(slope):
        options = {"params": np.zeros(2, np.float32), "precision": fnpar.Precision("float16")}
        data = np.full((4, 2), slope, np.float32)
        state = problem.create(strategy, **options)
        return fnpar.fit(step, state, data, batch_size_per_replica=1, steps=24, max_skipped=3)

    # Times 2**15 the slope overflows. The sync of step 6 halves that, and from step 7 on all count.
    np.testing.assert_array_equal(fit(3).params, [-3 * 18] * 2)
    with pytest.raises(fnpar.Diverged, match="At step 21,"):
        fit(np.nan)
