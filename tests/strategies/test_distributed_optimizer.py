import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import fnpar
from tests.problem import batch_at, create, initial_params, loss_fn, poisoned, train_step
from tests.replicas import assert_close, mesh_of, one_copy

BATCHES = [batch_at(0), poisoned(batch_at(1), 2, 4), batch_at(2), batch_at(3)]


@pytest.fixture(scope="module", params=[fnpar.strategies.adasum, fnpar.strategies.mean])
def case(request):
    """A strategy, and where `parallelize` ends up with it."""
    strategy = request.param(optax.adam(0.05))
    state = create(strategy)
    for batch in BATCHES:
        state, _ = train_step(state, batch)
    return strategy, state.params


def step_with(tx, params, state, batch, *, cast=False):
    own = lax.pcast(params, "data", to="varying") if cast else params
    grads = jax.grad(loss_fn)(own, batch)
    updates, state = tx.update(grads, state, params, weight=len(batch["x"]))
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("transform", [jax.pmap, jax.vmap])
def test_with_a_leading_axis(case, transform):
    strategy, expected = case
    tx = fnpar.distributed_optimizer(strategy, "i")
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    params = initial_params()
    params, state = jax.tree.map(lambda x: np.stack([x] * 4), (params, tx.init(params)))
    step = transform(lambda *args: step_with(tx, *args), axis_name="i")
    for batch in BATCHES:
        params, state = step(params, state, {k: x.reshape(4, 6, -1) for k, x in batch.items()})
    assert_close(one_copy(params), expected)
    assert state.skipped.tolist() == [1] * 4


@pytest.mark.parametrize("checked", [True, False])
def test_in_a_chain_in_shard_map_with_the_specs(case, checked):
    strategy, expected = case
    tx = optax.chain(fnpar.distributed_optimizer(strategy, "data"), optax.identity())
    params, options = initial_params(), {"mesh": mesh_of(4), "check_vma": checked}
    specs = fnpar.state_specs(jax.eval_shape(tx.init, params), "data")
    state = jax.jit(jax.shard_map(tx.init, in_specs=P(), out_specs=specs, **options))(params)
    step = jax.shard_map(
        lambda *args: step_with(tx, *args, cast=checked),
        in_specs=(P(), specs, P("data")),
        out_specs=(P(), specs),
        **options,
    )
    step = jax.jit(step)
    for batch in BATCHES:
        params, state = jax.device_get(step(params, state, batch))
    assert_close(params, expected)


def whole_run(tx, *, cast):
    def run(params, batches):
        def body(carry, batch):
            return step_with(tx, *carry, batch, cast=cast), None

        return lax.scan(body, (params, tx.init(params)), batches)[0][0]

    run = jax.shard_map(run, mesh=mesh_of(4), in_specs=(P(), P(None, "data")), out_specs=P())
    return jax.jit(run)(initial_params(), jax.tree.map(lambda *x: np.stack(x), *BATCHES))


def test_as_the_carry_of_a_checked_scan(case):
    strategy, expected = case
    assert_close(whole_run(fnpar.distributed_optimizer(strategy, "data"), cast=True), expected)


def test_summed_gradients_are_refused(case):
    with pytest.raises(fnpar.UsageError, match="already the sum"):
        whole_run(fnpar.distributed_optimizer(case[0], "data"), cast=False)


def test_a_longer_period_is_refused():
    with pytest.raises(fnpar.UsageError, match=r"period of 4.*would diverge"):
        fnpar.distributed_optimizer(fnpar.strategies.adasum(optax.sgd(1), period=4), "i")
