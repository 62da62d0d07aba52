"""Under a compressor, a stack's layers get what they would get as separate leaves."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from fnpar import rules
from tests.replicas import assert_close
from tests.sweeps import slow

COMPRESSORS = {
    "top_k": functools.partial(rules.top_k, 0.8, momentum=0.5, min_size=1),
    "power_sgd": functools.partial(rules.power_sgd, 2, min_size=1),
    "one_bit": functools.partial(rules.one_bit, min_size=1),
    "float16": lambda combine, **mask: getattr(rules, combine)(wire="float16", min_size=1, **mask),
    "too small": functools.partial(rules.one_bit, min_size=121),
}
STACKS = np.random.default_rng(0).normal(0.5, size=(3, 2, 4, 12, 10)).astype(np.float32)
STACKS[:, :, 1] *= 1e-9


def exchanged(rule, as_tree):
    """The results of two exchanges between three replicas, for each layer."""

    def replica(stacks, weight):
        def exchange(state, stack):
            result, state = rule.combine(as_tree(stack), state, axis_name="i", weight=weight)
            return state, jax.numpy.stack(jax.tree.leaves(result)).reshape(stack.shape)

        return jax.lax.scan(exchange, rule.init(as_tree(stacks[0])), stacks)[1]

    results = jax.jit(jax.vmap(replica, axis_name="i"))(STACKS, np.float32([1, 3, 2]))[0]
    return list(results.swapaxes(0, 1))


def marked(stack):
    return nnx.Param(stack, stacked=True)


@pytest.mark.parametrize("name", ["power_sgd", *slow("top_k", "one_bit")])
def test_a_stack_is_combined_like_its_layers(name):
    make = functools.partial(COMPRESSORS[name], combine="adasum")
    assert_close(exchanged(make(stacked=True), lambda x: x), exchanged(make(), list))


@pytest.mark.parametrize("name", slow(*COMPRESSORS))
def test_a_variable_may_say_that_it_is_a_stack(name):
    for rule in (COMPRESSORS[name](combine=combine) for combine in ("adasum", "mean")):
        assert_close(exchanged(rule, marked), exchanged(rule, list))
