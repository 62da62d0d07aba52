"""Schedule-free optimizers are evaluated at their average, and train on from their own weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import fnpar
from fnpar import strategies
from tests import problem
from tests.sweeps import slow

FREE = contrib.schedule_free_sgd(0.3)
DATA = problem.batch_at(0, 48)


def assert_close(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), a, b)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def trained(state, steps=5, **more):
    for step in range(steps):
        state, _ = problem.train_step(state, problem.batch_at(step) | more)
    return state


def by_hand(period, replicas, steps=5):
    """Both sets of weights, as means over plain Optax runs that meet every `period` steps."""
    ys = [problem.initial_params()] * len(replicas)
    states, update = [FREE.init(y) for y in ys], jax.jit(FREE.update)
    for step in range(steps):
        for i, replica in enumerate(replicas):
            grads = problem.gradient(ys[i], problem.share(problem.batch_at(step), replica, 4))
            updates, states[i] = update(grads, states[i], ys[i])
            ys[i] = optax.apply_updates(ys[i], updates)
        if (step + 1) % period == 0:
            ys, z = [mean(ys)] * len(ys), mean([state.z for state in states])
            states = [state._replace(z=z) for state in states]
    return mean(ys), mean(list(map(contrib.schedule_free_eval_params, states, ys)))


def mean(trees):
    return jax.tree.map(lambda *x: np.mean(x, 0), *trees)


def measure(state, batch):
    return {"bias": jnp.full(len(batch["x"]), state.params["b"][0])}


def bias_seen(state):
    return fnpar.evaluate(measure, state, DATA)["bias"]


def test_the_average_in_mid_period_leaves_out_a_replica_without_examples():
    weight = np.repeat(np.float32([0, 1, 1, 1]), 6)
    state = trained(problem.create(strategies.local_sgd(FREE, 3)), weight=weight)
    training, average = by_hand(3, [1, 2, 3])
    assert_close(state.synchronized().params, training)
    assert_close(state.for_evaluation().params, average)
    assert_same(state.for_evaluation().for_evaluation().params, state.for_evaluation().params)


WRAPPED = {
    "flatten": optax.chain(optax.identity(), optax.flatten(FREE)),
    "partition": optax.partition({"w": FREE, "b": optax.flatten(FREE)}, {"w": "w", "b": "b"}),
    "inject": optax.inject_hyperparams(contrib.schedule_free_sgd, "b1")(0.3),
    "if_finite": optax.apply_if_finite(FREE, 2),
    "multi": optax.MultiSteps(FREE, 1),
}


@pytest.mark.parametrize("name", ["flatten", *slow("partition", "inject", "if_finite", "multi")])
def test_wrappers_hide_nothing(name):
    state = trained(problem.create(strategies.mean(WRAPPED[name])))
    assert_close(state.for_evaluation().params, by_hand(1, range(4))[1])


def test_masked_and_complex_leaves():
    params = {"a": np.complex64([1 + 2j]), "b": np.float32([3])}
    optimizer = optax.masked(contrib.split_real_and_imaginary(FREE), {"a": True, "b": False})
    strategy, moved = strategies.mean(optimizer), {"a": params["a"] + 9j, "b": params["b"] + 9}
    stepped = optax.tree.set(strategy.init(params), weight_sum=jnp.float32(1))
    average = strategy.average.params(stepped, moved)
    assert_close(average, {"a": np.complex64([1 + 12j]), "b": np.float32([12])})


def test_fit_evaluates_the_average_once_and_trains_on_as_if_it_had_not(tmp_path):
    def converted(state):
        return contrib.schedule_free_eval_params(state.strategy_state.optimizer, state.params)

    seen = []

    def evaluation(state):
        seen[:] = state.params["b"][0], converted(state)["b"][0], bias_seen(state)
        return {}

    strategy = strategies.mean(FREE)

    def fit(steps, **options):
        options |= {"batch_size_per_replica": 6, "steps": steps, "progress": False}
        return fnpar.fit(problem.train_step, problem.create(strategy), DATA, **options)

    options = {"evaluation": evaluation, "eval_every": 2, "directory": tmp_path}
    fit(3, **options)
    last, plain = fit(5, **options), fit(5)
    assert_same(jax.tree.leaves(last), jax.tree.leaves(plain))
    average = converted(last)
    assert abs(average["b"][0] - last.params["b"][0]) > 1e-3
    seen += bias_seen(last), bias_seen(last.replace(params=average))
    seen.append(bias_seen(last.replace(params=last.params)))
    np.testing.assert_allclose(seen, float(average["b"][0]), atol=1e-6)


@pytest.mark.parametrize(
    "shape", [strategies.adasum, *slow(strategies.mean, lambda x: strategies.diloco(x, 3))]
)
def test_replaced_weights_are_where_training_starts(shape):
    strategy, loaded = shape(FREE), jax.tree.map(lambda x: x + 5, problem.initial_params())
    options = {"mesh": jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), "replicas": 4}
    replaced = fnpar.TrainState.create(problem.initial_params(), strategy, **options)
    replaced = trained(replaced.replace(params=loaded), 2)
    created = trained(fnpar.TrainState.create(loaded, strategy, **options), 2)
    assert_same(replaced.for_evaluation().params, created.for_evaluation().params)


def test_replicas_with_other_data_and_other_weights_are_evaluated_at_the_optimum():
    targets, weights = np.float32([0, 10]), np.float32([9, 1])

    @fnpar.parallelize
    def step(state, batch):
        return state.apply_gradients(state.params - batch[0], weight=batch[1][0]), {}

    state = problem.create(strategies.local_sgd(FREE, 2), 1, 2, np.zeros(1, "f"))
    for _ in range(100):
        state, _ = step(state, (targets, weights))
    np.testing.assert_allclose(state.for_evaluation().params, 1, atol=0.02)


@pytest.mark.slow
def test_under_adascale_the_average_of_one_iterate_is_that_iterate():
    state = problem.create(strategies.adascale(FREE))
    state, _ = problem.train_step(state, problem.batch_at(0))
    assert state.strategy_state.rule.gain > 1.2
    assert_close(state.for_evaluation().params, state.strategy_state.optimizer.z)


@pytest.mark.slow
def test_replacing_one_leaf_keeps_the_average_of_the_other():
    state = trained(problem.create(strategies.mean(FREE)))
    replaced = state.replace(params=state.params | {"b": np.zeros(3, "f")})
    expected = state.for_evaluation().params | {"b": np.zeros(3)}
    assert_close(replaced.for_evaluation().params, expected)


@pytest.mark.slow
def test_split_parameters_stay_split():
    mesh = jax.make_mesh((2, 3), ("data", "model"), devices=jax.devices()[:6])
    specs = {"w": jax.P(None, "model"), "b": jax.P("model")}
    state = fnpar.TrainState.create(
        problem.initial_params(),
        strategies.local_sgd(FREE, 3),
        mesh=mesh,
        replicas=4,
        param_specs=specs,
    )
    average = trained(state).for_evaluation().params
    assert_close(average, by_hand(3, range(4))[1])
    assert average["w"].sharding.is_equivalent_to(state.params["w"].sharding, 2)
