"""Compressors that combine by Adasum, on replicas with unequal numbers of examples."""

import jax
import numpy as np
import pytest

from fnpar import rules
from tests import reference
from tests.replicas import assert_close
from tests.rules.running import Exchanger, normal
from tests.sweeps import slow

WEIGHTS = np.array([900, 90, 0, 300], np.float32)
BY_ADASUM = {"combine": "adasum", "min_size": 20}


def signs(seed):
    """Two values in each column, which one bit carries exactly."""
    return np.sign(normal(seed, 4, 40, 12))


def of_rank_one(seed):
    return normal(seed, 1, 40, 1) * normal(seed + 1, 4, 1, 12)


CASES = {
    "int8": (rules.adasum(wire="int8", min_size=20), signs, 1e-2),
    "top_k": (rules.top_k(0, **BY_ADASUM), signs, 1e-5),
    "power_sgd": (rules.power_sgd(1, **BY_ADASUM), of_rank_one, 1e-5),
    "float16": (rules.adasum(wire="float16", min_size=20), signs, 1e-3),
    "bfloat16": (rules.adasum(wire="bfloat16", min_size=20), signs, 1e-2),
    "warm-up": (rules.one_bit(warmup_steps=1, **BY_ADASUM), signs, 1e-5),
}


@pytest.mark.parametrize("name", ["power_sgd", *slow(*(x for x in CASES if x != "power_sgd"))])
def test_what_loses_nothing_gives_the_weighted_adasum(name):
    rule, make, tolerance = CASES[name]
    tree = {"matrix": make(0), "small": normal(5, 4, 7)}
    for leaf in tree.values():
        leaf[2] = np.nan
    expected = jax.tree.map(lambda x: reference.weighted_adasum(x, WEIGHTS), tree)
    assert_close(Exchanger(rule, tree, 2)(tree, WEIGHTS), expected, tolerance)


def test_what_is_held_back_goes_out_with_the_weight_that_it_came_with():
    """The replicas' inputs are orthogonal, so that all results must add up to a weighted sum."""
    x = np.zeros((3, 3, 4), np.float32)
    x[np.arange(3), np.arange(3)] = normal(0, 3, 4)
    exchange = Exchanger(rules.top_k(0.9, combine="adasum", min_size=0), x)
    first = np.array([1, 100, 10], np.float32)
    total = exchange(x, first)
    idle = exchange(0 * x, np.array([0, 1, 1], np.float32))
    assert not idle[0].any()
    total = total + idle + sum(exchange(0 * x, first[::-1] * [3, 0.01, 1]) for _ in range(3))
    assert_close(total, np.tensordot(first / 100, x, 1))


@pytest.mark.parametrize("devices", [1, *slow(2)])
def test_an_idle_replica_keeps_its_own_residual_but_sends_that_of_its_columns(devices):
    x = normal(0, 4, 40, 12)
    exchange = Exchanger(rules.one_bit(**BY_ADASUM), x, devices)
    exchange(x, WEIGHTS + 1)
    (before,) = jax.device_get(exchange.state).leaves.values()
    exchange(x, WEIGHTS)
    (after,) = jax.device_get(exchange.state).leaves.values()
    for part, idle_changes in (("sender", False), ("owner", True)):
        changed = (getattr(before, part).value != getattr(after, part).value).any((1, 2))
        assert changed.tolist() == [True, True, idle_changes, True]
