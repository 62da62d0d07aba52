"""What a strategy adds to the compiled step, as far as a CPU's compiler shows."""

import functools
import re

import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar import strategies
from tests.replicas import mesh_of

LARGE = [jax.ShapeDtypeStruct((256, 256), "float32")] * 4


def lowered(strategy, params):
    state = fnpar.TrainState.abstract(params, strategy, mesh=mesh_of(2))
    grads = [jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in params]
    step = fnpar.parallelize(lambda s, grads: (s.apply_gradients([x[0] for x in grads]), {}))
    return step.lower(state, grads)


@pytest.mark.parametrize(
    "shape", [strategies.adasum, functools.partial(strategies.diloco, period=4)]
)
def test_a_step_holds_no_second_copy_of_the_moments(shape):
    """The exchange takes up to three times the parameters, and the moments would add two."""
    memory = lowered(shape(optax.adam(0.1)), LARGE).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 3.5 * sum(4 * np.prod(x.shape) for x in LARGE)


@pytest.mark.parametrize("shape", [strategies.mean, strategies.adasum])
def test_small_leaves_share_their_reductions_and_the_optimizer_is_traced_once(shape):
    adam, calls = optax.adam(0.1), []

    def update(*arguments):
        calls.append(1)
        return adam.update(*arguments)

    def reductions(leaves):
        params = [jax.ShapeDtypeStruct((4, 4), "float32")] * leaves
        module = lowered(shape(optax.GradientTransformation(adam.init, update)), params)
        return len(re.findall(r"stablehlo\.reduce|call @_(sums|are_finite)", module.as_text()))

    assert reductions(3) == reductions(9) > 0
    assert len(calls) == 2
