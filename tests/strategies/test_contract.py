"""Every strategy keeps the contract, and the contract notices one that does not."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import fnpar
from fnpar import rules, strategies
from fnpar.testing import check_strategy
from tests.sweeps import slow

SGD = optax.sgd(0.1, 0.9)
ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, 20))

NAMED = {
    "mean": strategies.mean(ADAM),
    "adascale": strategies.adascale(ADAM, clock="gain"),
    "adasum": strategies.adasum(ADAM),
    "one_bit_sgd": strategies.one_bit_sgd(SGD),
    "dgc": strategies.dgc(0.1, 0.9, (0.5, 0.99), ramp_steps=2, clip_norm=9.0, weight_decay=0.01),
    "power_sgd": strategies.power_sgd(SGD, rank=2),
    "local_sgd": strategies.local_sgd(SGD, 3, warmup_steps=2),
    "bmuf": strategies.bmuf(SGD, 2),
    "diloco": strategies.diloco(ADAM, 2, rule=rules.one_bit(warmup_steps=2)),
    "sparse_loco": strategies.sparse_loco(ADAM, 2, sparsity=0.9, chunk=256),
    "synchronous": strategies.synchronous(SGD, rules.mean(wire="int8")),
    "local": strategies.local(SGD, rules.top_k(0.9), 2),
}
COMPOSED = {
    "adasum with a period": strategies.adasum(SGD, 3, optax.sgd(0.5)),
    "adaptive": strategies.local_sgd(SGD, 2, adaptive=True),
    "adasum of one_bit": strategies.local(SGD, rules.one_bit(combine="adasum")),
    "two levels": strategies.synchronous(
        SGD, rules.two_level(rules.mean(), rules.one_bit(min_size=512), group_size=2)
    ),
    "two compressed levels": strategies.local(
        SGD, rules.two_level(rules.top_k(0.5), rules.power_sgd(2, warmup_steps=1), group_size=2)
    ),
}


def test_no_strategy_is_left_out():
    assert set(NAMED) == {
        n for n in strategies.__all__ if inspect.isfunction(getattr(strategies, n))
    }


# Both shapes, with a period and without, and each compressor.
QUICK = ["mean", "adasum", "adascale", "dgc", "power_sgd", "diloco", "two levels"]


@pytest.mark.parametrize("name", [*QUICK, *slow(*(x for x in NAMED | COMPOSED if x not in QUICK))])
def test_contract(name):
    check_strategy((NAMED | COMPOSED)[name])


def test_sixteen_bits_round_more_coarsely():
    check_strategy(strategies.local(SGD, rules.adasum(wire="float16")), tolerance=2e-3)


def test_a_rule_that_ignores_weights_is_found_out():
    def combine(tree, state, *, axis_name, weight=None):
        return fnpar.collectives.mean(tree, axis_name), state

    with pytest.raises(AssertionError, match="weight 0 change the update"):
        check_strategy(strategies.synchronous(SGD, rules.Rule(name="blind", combine=combine)))


def test_a_rule_that_loses_values_is_found_out():
    rule = dataclasses.replace(
        rules.top_k(0.5),
        resize=lambda state, n: jax.tree.map(jnp.zeros_like, rules.top_k().resize(state, n)),
    )
    with pytest.raises(AssertionError, match="exchange 5, on 2 replicas"):
        check_strategy(strategies.synchronous(SGD, rule))
