"""Local steps between syncs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import strategies
from tests import hlo, reference
from tests.problem import batch_at, create, gradient, initial_params, poisoned, share, train_step
from tests.replicas import assert_close, assert_same_bits


@fnpar.parallelize(donate=False)
def pull(state, targets, loss=1.0):
    """Each replica minimizes `|w - target|^2 / 2`."""
    return state.apply_gradients(state.params - targets[0], value=loss), {}


@pytest.mark.parametrize(
    ("options", "anchors"),
    [
        ({"form": "cntk"}, [-1.375, -2.640625, -1.427734375]),
        ({"form": "cntk", "nesterov": False}, [-0.25, -1.9375, -2.078125]),
        ({}, [-1.375, -1.515625]),
    ],
)
def test_block_momentums_worked_example(options, anchors):
    state = create(strategies.bmuf(optax.sgd(0.5), 2, **options), 2, 2, np.float32([1, 2]))
    for anchor in anchors:
        for _ in range(2):
            state, _ = pull(state, np.float32([[0, 0], [2, -2]]))
        assert state.params.tolist() == [1, anchor]


def rate(count):
    return 0.2 / (1 + 0.1 * count)


def simulate(steps, period, combine, outer_rate=1.0, outer_momentum=0.0, reset=False):
    """Four replicas with momentum SGD; yields the shared parameters and each replica's."""
    anchor = jax.tree.map(np.float64, initial_params())
    own, velocity, outer = [dict(anchor) for _ in range(4)], {}, {}
    for t in range(steps):
        for r, params in enumerate(own):
            for name, g in gradient(params, share(batch_at(t), r, 4)).items():
                velocity[r, name] = 0.9 * velocity.get((r, name), 0) + g
                params[name] = params[name] - rate(t) * velocity[r, name]
        if (t + 1) % period == 0:
            for name in anchor:
                moved = combine(np.array([params[name] - anchor[name] for params in own]))
                outer[name] = outer_momentum * outer.get(name, 0) + moved
                anchor[name] = anchor[name] + outer_rate * (moved + outer_momentum * outer[name])
            own, velocity = [dict(anchor) for _ in range(4)], {} if reset else velocity
        yield dict(anchor), jax.tree.map(lambda *x: np.stack(x), *own)


def mean(rows):
    return rows.mean(0)


SGD = optax.sgd(rate, 0.9)


@pytest.mark.parametrize(
    ("strategy", "devices", "expected"),
    [
        (strategies.local_sgd(SGD, 3), 4, (mean,)),
        (strategies.adasum(SGD, 3, trust=None), 2, (reference.adasum,)),
        (strategies.diloco(SGD, 3), 1, (mean, 0.6, 0.9)),
        (strategies.diloco(SGD, 3, rule=fnpar.rules.adasum()), 4, (reference.adasum, 0.6, 0.9)),
        (strategies.bmuf(SGD, 3), 2, (mean, 1.0, 0.75, True)),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_against_numpy(strategy, devices, expected):
    state = create(strategy, devices)
    for step, (anchor, own) in enumerate(simulate(8, 3, *expected)):
        state, _ = train_step(state, batch_at(step))
        assert_close((state.params, state.per_replica["params"]), (anchor, own))


def syncs(state, losses):
    """The steps, from 1, after which the shared parameters have moved."""
    found = []
    for step, loss in enumerate(losses, start=1):
        before = state.params
        state, _ = pull(state, np.float32([[100], [200]]), float(loss))
        found += [step] * bool(before != state.params)
    return found


def scalar_state(strategy):
    return create(strategy, 2, 2, np.float32([0]))


@pytest.mark.parametrize(("replicas", "rate"), [(1, 0.4), (2, 0.6), (6, 0.7), (8, 0.8), (32, 0.8)])
def test_dilocos_outer_rate_is_that_of_its_scaling_study(replicas, rate):
    """Every replica moves by 1, and Nesterov's first step is 1.9 times the rate."""
    state = create(strategies.diloco(optax.sgd(1.0), 1), 1, replicas, np.float32([0]))
    state, _ = pull(state, np.ones((replicas, 1), np.float32))
    assert state.params.tolist() == pytest.approx([1.9 * rate])


def test_a_warm_up_syncs_at_every_step():
    strategy = strategies.local_sgd(optax.sgd(0.01), 3, warmup_steps=2)
    assert syncs(scalar_state(strategy), [1] * 9) == [1, 2, 5, 8]


def test_paddles_adaptive_period():
    """With k0 = 16, ratios of 1, 0.25, 2.5 and 100 give 4, 2, 7 and 16; a negative one, no news."""
    ratios = {17: 1, 21: 0.25, 23: 2.5, 30: -1, 37: 100}
    losses = [2 * ratios.get(step, 1) for step in range(1, 55)]
    strategy = strategies.local_sgd(optax.sgd(0.01), 16, adaptive=True)
    assert syncs(scalar_state(strategy), losses) == [1, 17, 21, 23, 30, 37, 53]

    def schedule(count):
        return jnp.where(count < 1, 0.5, 0.5 / 9)

    strategy = strategies.local_sgd(optax.sgd(schedule), 1, adaptive=True, learning_rate=schedule)
    assert syncs(scalar_state(strategy), [1] * 8) == [1, 2, 5, 8]
    with pytest.raises(fnpar.UsageError, match="value=loss"):
        train_step(create(strategy), batch_at(0))


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("rule", [fnpar.rules.adasum(), fnpar.rules.one_bit(min_size=0)])
def test_no_collective_runs_between_syncs(devices, rule):
    @fnpar.parallelize
    def step(state, x):
        state = state.apply_gradients(state.params, model_state=x.mean(), weight=x[0])
        return state, {"x": fnpar.PerReplica(x.sum())}

    state = create(strategies.diloco(SGD, 4, rule=rule), devices, model_state=0.0)
    text = step.lower(state, np.ones(8, np.float32)).compile().as_text()
    assert hlo.collectives(text)
    assert not hlo.collectives(hlo.outside_conditionals(text))
    for branch in hlo.first_branches(text):
        assert not hlo.collectives(branch)


def test_synchronizing_is_pure_and_is_the_sync_that_was_not_yet_due():
    state, short = create(strategies.adasum(SGD, 4)), create(strategies.adasum(SGD, 2))
    for step in range(2):
        state, short = (train_step(s, batch_at(step))[0] for s in (state, short))
    before = jax.device_get(state)
    synced = state.synchronized()
    assert_same_bits(state, before)
    assert_same_bits(state.params, initial_params())
    assert_close(synced.params, short.params)
    assert_same_bits(synced.synchronized(), synced)


def test_weights_add_up_over_a_period_for_parameters_and_model_state():
    @fnpar.parallelize
    def step(state, batch):
        weight, x = batch[0]
        return state.apply_gradients(x[None], model_state=x, weight=weight), {}

    state = create(strategies.local_sgd(optax.sgd(1), 2), 2, 2, np.float32([0]), model_state=0.0)
    state, _ = step(state, np.float32([[1, 10], [3, 20]]))
    assert (state.model_state, state.per_replica["model_state"].tolist()) == (0, [10, 20])
    state, _ = step(state, np.float32([[4, 30], [0, np.nan]]))
    assert_close(state.params, np.array([-(5 * 40 + 3 * 20) / 8]))
    assert_close(state.per_replica["model_state"], np.full(2, (5 * 30 + 3 * 20) / 8))


def test_between_syncs_a_replica_skips_alone():
    state = create(strategies.local_sgd(optax.sgd(0.1), 2))
    state, _ = train_step(state, poisoned(batch_at(0), 1, 4))
    moved = np.abs(state.per_replica["params"]["b"] - initial_params()["b"]).max(axis=1)
    assert (moved > 0).tolist() == [True, False, True, True]
    state, _ = train_step(state, batch_at(1))
    assert tuple(state.health) == (1, 0, 1)
    assert np.isfinite(state.params["b"]).all()
    assert not np.array_equal(state.params["b"], initial_params()["b"])


def test_a_replica_that_stays_broken_builds_a_streak():
    state = create(strategies.local_sgd(optax.sgd(0.1), 3))
    for step in range(5):
        state, _ = train_step(state, poisoned(batch_at(step), 2, 4))
    assert tuple(state.health) == (5, 5, 2)


def test_small_steps_of_bfloat16_parameters_add_up():
    state = create(strategies.local_sgd(optax.sgd(2**-10), 8), 2, 2, jnp.ones(1, jnp.bfloat16))
    for _ in range(8):
        state, _ = pull(state, np.zeros((2, 1), np.float32))
    assert state.params.tolist() == [1 - 2**-7]


def test_a_resize_in_the_middle_of_a_period_keeps_the_progress():
    state, _ = train_step(create(strategies.local_sgd(SGD, 4)), batch_at(0))
    assert_close(state.resized(2).synchronized().params, state.synchronized().params)


def test_an_average_of_the_synced_parameters_may_be_kept_in_extras():
    @fnpar.parallelize
    def step(state, targets):
        state = state.apply_gradients(state.params - targets[0])
        return state.replace(extras=state.synced_params), {}

    state = create(
        strategies.local_sgd(optax.sgd(1), 2), 2, 2, np.float32([0]), extras=np.float32([9])
    )
    for expected in (0, 3):
        state, _ = step(state, np.float32([[2], [4]]))
        assert state.extras.tolist() == [expected]
    with pytest.raises(fnpar.UsageError, match="cannot replace params"):
        fnpar.parallelize(lambda s, _: (s.replace(params=s.params), {}))(state, None)


def test_the_reset_of_bmuf_rewinds_neither_a_decay_schedule_nor_noise():
    decay = optax.add_decayed_weights(lambda count: jnp.where(count >= 2, 0.5, 0))
    optimizer = optax.chain(decay, optax.add_noise(0.01, 0.5, key=0), optax.sgd(1.0))
    expected, params = optimizer.init(jnp.ones(3)), jnp.ones(3)
    state = create(strategies.bmuf(optimizer, 2, block_momentum=0), 1, 1, params)
    step = fnpar.parallelize(lambda state, _: (state.apply_gradients(jnp.zeros(3)), {}))
    for _ in range(4):
        state, _ = step(state, None)
        updates, expected = optimizer.update(jnp.zeros(3), expected, params)
        params += updates
    np.testing.assert_allclose(state.params, params, rtol=1e-5)
