import jax
import numpy as np
import optax
import pytest

from fnpar import strategies
from fnpar.insight.outliers import Scores, judge
from tests.insight import digits
from tests.insight.support import given_step, gradients

SETTINGS = {
    "adasum, SGD, 4": (strategies.adasum(optax.sgd(0.02, momentum=0.9)), 4),
    "adasum, Adam, 64": (strategies.adasum(optax.adam(1e-3)), 64),
}


@pytest.fixture(scope="module", params=SETTINGS)
def first(request):
    return digits.create(*SETTINGS[request.param])


def named(*args):
    return [insight.record().get("outliers") for insight in digits.run(*args)]


@pytest.mark.parametrize("spoil", [digits.shuffle_labels, digits.scale_inputs])
def test_a_spoiled_replica_is_named_and_no_other(first, spoil):
    history = named(first, 0, 120, {2: spoil})
    assert history[-1] == [2]
    assert all(replicas in (None, [], [2]) for replicas in history)


def test_healthy_runs_name_nobody_early_or_late(first):
    for seed, steps in (1, 240), (2, 56), (3, 56):
        history = named(first, seed, steps)
        assert history[-1] == []
        assert not any(history)


def test_idle_replicas_are_not_judged_and_short_batches_are_allowed_for(first):
    def idle(inputs, labels, mask, rng):
        inputs[:], mask[:] = np.nan, False

    def short(inputs, labels, mask, rng):
        mask[2:] = False

    history = named(first, 0, 120, {0: idle, 3: short})
    assert history[-1] == []
    assert not any(history)


def test_direction_alone_gives_a_replica_away_whatever_its_own_share(averaging):
    """Its gradient has the usual size, but none of what the others have in common."""
    state = averaging
    for step in range(12):
        grads = gradients(step, shared=1.0)
        for x in grads.values():
            x[1] = np.sqrt(2) * (x[1] - 1)
        state, _ = given_step(state, (grads, np.ones(4, np.float32)))
    assert state.insight.outliers.tolist() == [False, True, False, False]


def names_after(history, weights=(1, 1, 1, 1)):
    scores, weights = Scores.empty(4), np.array(weights, np.float32)
    for norms in np.array(history, np.float32):
        scores, _ = jax.jit(judge)(scores, weights, norms, 0 * norms)
    return scores.named.tolist()


def test_a_spike_is_forgiven_and_a_cured_replica_is_cleared_in_time():
    calm, wild = [1, 1, 1, 1], [1, 1, 1e9, 1]
    assert names_after([calm] * 20 + [wild]) == [0] * 4
    assert names_after([wild] * 8 + [calm] * 60)[2] > 0
    assert names_after([wild] * 8 + [calm] * 100) == [0] * 4


def test_of_two_active_replicas_neither_is_judged():
    assert names_after([[1, 1, 1e9, 1]] * 20, weights=(0, 1, 1, 0)) == [-1] * 4
