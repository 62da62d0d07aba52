"""A sharded gradient is the replicas' mean, so a later weight would be ignored."""

import jax
import optax
import pytest

import fnpar
from tests.step.programs.support import make_mesh
from tests.step.programs.weights.support import BATCH, W


def new_state():
    strategy = fnpar.strategies.mean(optax.adam(1.0), shard_optimizer=True)
    return fnpar.TrainState.abstract(W, strategy, mesh=make_mesh(data=2))


def trace(count, weight):
    def step(state, batch):
        options = {"microbatches": 2, "count": count, "shard": True}
        found = jax.jit(
            lambda: fnpar.gradients(lambda w, x, _: (x[0] @ w).sum(), state, batch, **options)
        )()
        state = state.apply_gradients(found.grads / 2, weight=weight(found, batch))
        return state.apply_gradients(state.params, weight=batch[2].sum()), {}

    return fnpar.parallelize(step).trace(new_state(), BATCH)


@pytest.mark.parametrize("count", [None, lambda part: part[2].sum()])
def test_only_the_weight_that_came_with_it_is_taken(count):
    trace(count, lambda found, _: found.weight)
    with pytest.raises(fnpar.UsageError, match="the weight that it returns"):
        trace(count, lambda _, batch: batch[1][0, 0] > 0)


def test_a_gradient_taken_a_step_further_has_its_own_weight():
    def step(state, batch):
        def at(shift):
            def loss(w, x, _):
                return jax.numpy.tanh(x[0] @ (w + shift)).sum()

            return fnpar.gradients(loss, state, batch, count=lambda x: x[2].sum(), shard=True)

        found = at(at(0).grads)
        return state.apply_gradients(found.grads, weight=found.weight), {}

    traced = fnpar.parallelize(step).trace(new_state(), BATCH)
    assert traced.out_info[0].params.shape == W.shape
