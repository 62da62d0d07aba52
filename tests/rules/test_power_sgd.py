import numpy as np
import pytest

from fnpar import rules
from tests import reference
from tests.replicas import assert_close
from tests.rules.running import Exchanger, normal


@pytest.mark.parametrize("combine", ["mean", "adasum"])
def test_against_numpy(combine):
    """The first exchange starts from a random factor; every later one follows from the last."""
    exchange = Exchanger(rules.power_sgd(3, combine=combine), normal(0, 4, 2, 3, 9, 20), 2)
    exchange(normal(0, 4, 2, 3, 9, 20))
    (state,) = exchange.state.leaves.values()
    residuals, factor = (np.asarray(x, np.float64) for x in (state.residual.value, state.factor))
    residuals = residuals.reshape(4, 54, 20)
    for step in range(1, 4):
        grads = normal(step, 4, 2, 3, 9, 20)
        matrices = grads.reshape(4, 54, 20) + residuals
        left = np.linalg.qr(matrices.mean(0) @ factor)[0]
        approximations = left @ left.T @ matrices
        expected = approximations.mean(0) if combine == "mean" else reference.adasum(approximations)
        residuals, factor = matrices - approximations, expected.T @ left
        assert_close(exchange(grads), expected.reshape(2, 3, 9, 20), 1e-4)


@pytest.mark.slow
def test_replicas_equal_one_that_is_given_their_mean():
    four, one = (Exchanger(rules.power_sgd(2), normal(0, n, 40, 30), n) for n in (4, 1))
    for step in range(4):
        grads = normal(step, 4, 40, 30)
        assert_close(four(grads), one(grads.mean(0, keepdims=True)), 1e-4)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_a_low_rank_is_exact_even_after_a_zero_gradient(scale):
    """Its first rows and columns are zero, where a dead factor's stand-in would look."""
    left, right = normal(0, 1, 40, 2)[0], normal(1, 1, 2, 30)[0]
    left[:8] = right[:, :8] = 0
    noise = normal(2, 1, 40, 30)[0]
    grads = np.float32(scale) * np.stack([left @ right + noise, left @ right - noise])
    exchange = Exchanger(rules.power_sgd(3), grads, 2)
    assert not exchange(0 * grads).any()
    assert_close(exchange(grads), scale * left @ right, 1e-4)


def test_what_would_not_shrink_is_sent_whole():
    tree = {"vector": normal(0, 2, 4096), "thin": normal(0, 2, 512, 8)}
    assert_close(Exchanger(rules.power_sgd(4), tree)(tree), {k: x.mean(0) for k, x in tree.items()})
