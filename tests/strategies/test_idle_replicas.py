"""Replicas of weight 0, where they meet resizing, groups and several states."""

import jax.numpy as jnp
import numpy as np
import optax

import fnpar
from fnpar import rules, strategies
from tests import problem

SGD = optax.sgd(1.0)


@fnpar.parallelize(donate=False)
def step(state, batch):
    grads, weight, seen = (x[0] for x in batch)
    model_state = state.model_state and {"mean": seen, "last": seen.astype(int)}
    return state.apply_gradients(grads, weight=weight, model_state=model_state), {}


def test_a_resize_in_mid_period_keeps_the_model_state_of_those_with_examples():
    model_state = {"mean": np.float32(0), "last": np.int32(0)}
    options = {"params": np.zeros(4, np.float32), "model_state": model_state}
    state = problem.create(strategies.adasum(SGD, 4, trust=None), **options)
    batch = np.eye(4, dtype="f4"), np.float32([0, 1, 0, 3]), np.float32([np.nan, 10, 7, 2])
    state, _ = step(state, batch)
    assert state.resized(2).synchronized().model_state == {"mean": 4, "last": 10}
    np.testing.assert_allclose(state.resized(4).synchronized().params, [0, -1 / 3, 0, -1], 1e-6)


def test_a_group_without_examples_keeps_its_residual():
    rule = rules.two_level(rules.top_k(0.5, min_size=1), rules.mean(), group_size=2)
    state = problem.create(strategies.synchronous(SGD, rule), params=np.zeros(2, np.float32))
    grads = np.float32([[2, 0], [2, 0], [2, 1], [2, 1]])
    for x, weights in [(grads, [1, 1, 1, 1]), (0 * grads, [1, 1, 0, 0]), (0 * grads, [1, 1, 1, 1])]:
        state, _ = step(state, (x, np.float32(weights), np.zeros(4)))
    np.testing.assert_array_equal(state.params, -grads.mean(0))


def test_metrics_follow_the_state_that_was_given_a_weight():
    @fnpar.parallelize
    def both(states, count):
        first = states[0].apply_gradients(jnp.ones(1))
        second = states[1].apply_gradients(jnp.ones(1), weight=count[0])
        return (first, second), {"loss": 1 / count[0]}

    states = tuple(problem.create(strategies.mean(SGD), params=jnp.ones(1)) for _ in range(2))
    assert both(states, np.float32([2, 0, 0, 2]))[1] == {"loss": 0.5}
