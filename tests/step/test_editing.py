"""`replace`, syncs and resizing lose no progress, leave nothing stale and move no constant."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import fnpar
from fnpar import rules, strategies
from tests.problem import batch_at, create, initial_params, train_step
from tests.replicas import assert_close, assert_same_bits
from tests.sweeps import slow

SGD = optax.sgd(0.1)


def trained(state, steps, size=24, **more):
    for step in range(steps):
        state, _ = train_step(state, batch_at(step, size) | more)
    return state


@pytest.mark.parametrize("rule", [rules.mean(), *slow(rules.top_k(0.5, min_size=1))])
def test_params_replaced_in_mid_period_are_where_all_replicas_go_on_from(rule):
    state = trained(create(strategies.diloco(SGD, 3, rule=rule)), 5)
    new, progress = np.float32([1, 2, 3]), state.synchronized().params
    replaced = state.replace(params=state.params | {"b": new})
    assert_same_bits(replaced.for_evaluation().params, progress | {"b": new})
    assert_same_bits(replaced.per_replica["params"]["b"], np.stack([new] * 4))
    assert_same_bits(state.replace(params=state.params).synchronized().params, progress)


@pytest.mark.parametrize(
    "strategy", [strategies.adasum(contrib.madgrad(0.1)), *slow(strategies.mean(contrib.cocob()))]
)
def test_an_optimizer_does_not_lead_back_to_the_replaced_weights(strategy):
    loaded = jax.tree.map(lambda x: x + 5, initial_params())
    replaced, created = create(strategy).replace(params=loaded), create(strategy, params=loaded)
    assert_same_bits(trained(replaced, 2).params, trained(created, 2).params)


@fnpar.parallelize(donate=False)
def note(state, x):
    seen = state.model_state | {"seen": x[0]}
    state = state.apply_gradients(state.params, model_state=seen)
    return state.replace(model_state=state.model_state | {"steps": state.step * 1.0}), {}


def test_replaced_model_state_outlasts_a_sync_and_leaves_the_rest_its_progress():
    model_state = dict.fromkeys(("seen", "steps", "mine"), 0.0)
    state = create(strategies.local_sgd(SGD, 2), 1, 2, model_state=model_state)
    state, _ = note(state, np.float32([1, 3]))
    state = state.replace(model_state=state.model_state | {"mine": 7.0})
    assert state.synchronized().model_state == {"seen": 2, "steps": 1, "mine": 7}
    state, _ = note(state, np.float32([5, 7]))
    assert state.synchronized().model_state == {"seen": 6, "steps": 2, "mine": 7}


@pytest.mark.parametrize(
    ("rule", "counts"),
    [
        (rules.adasum(stacked={"w": True, "b": False}), (6, 2)),
        *slow(
            (rules.adasum(group_size=2), (6, 4)), (rules.adasum(), (2, 6)), (rules.sum(), (6, 2))
        ),
    ],
)
def test_a_resize_in_mid_period_keeps_the_whole_move(rule, counts):
    weight = np.repeat(np.float32([3, 1, 0, 2, 5, 4]), 4)
    state = trained(create(strategies.local(SGD, rule, 4), 1, counts[0]), 1, weight=weight)
    assert_close(state.resized(counts[1]).synchronized().params, state.synchronized().params)


@pytest.mark.parametrize(
    "optimizer", [optax.MultiSteps(SGD, 2), *slow((contrib.schedule_free_sgd(),))]
)
def test_a_resize_keeps_what_the_optimizers_of_all_replicas_have_gathered(optimizer):
    state = trained(create(strategies.local_sgd(optimizer, 4)), 1)
    field = "acc_grads" if isinstance(optimizer, optax.MultiSteps) else "z"
    old, new = (
        getattr(x.strategy_state.optimizer.value, field)["w"] for x in (state, state.resized(2))
    )
    assert_close(new.mean(0), np.asarray(old).mean(0))


@pytest.mark.parametrize(
    ("replicas", "devices", "period", "weighted"),
    [(6, 2, 2, True), *slow((3, 3, 1, False), (7, 1, 1, True), (7, 7, 2, False), (6, 6, 1, True))],
)
def test_values_that_all_replicas_share_keep_their_bits(replicas, devices, period, weighted):
    values = np.random.default_rng(0).normal(size=200).astype(np.float32)
    values[:3] = -np.inf, np.finfo("f").min, -0.0
    constants = {"wide": values, "narrow": values.astype(jnp.bfloat16)}

    @fnpar.parallelize(donate=False)
    def step(state, weight):
        # As a model's constants come back from it: equal, but no longer the same object.
        new = jax.lax.optimization_barrier(state.model_state)
        new["count"] += 1
        new["partly"] = new["partly"].at[-1].set(weight[0])
        weight = weight[0] if weighted else None
        return state.apply_gradients(state.params, model_state=new, weight=weight), {}

    model_state = constants | {"count": np.float32(2**20), "partly": values}
    state = create(strategies.local_sgd(SGD, period), devices, replicas, model_state=model_state)
    weights = np.float32([0, 7, 3, 11, 1, 13, 5])[:replicas]
    for _ in range(5):
        state, _ = step(state, weights)
    for end in (state, state.resized(2 * replicas)):
        found = jax.device_get(end.synchronized().model_state)
        assert_same_bits({name: found[name] for name in constants}, constants)
        assert_same_bits(found["partly"][:-1], values[:-1])
        assert found["count"] == 2**20 + 5
        assert_close(
            found["partly"][-1], np.average(weights, weights=weights if weighted else None)
        )


@pytest.mark.slow
def test_what_replicas_hold_alike_for_a_rule_keeps_its_bits_in_a_resize():
    rule = rules.two_level(rules.power_sgd(1, min_size=1), rules.mean(), group_size=1)
    params = np.ones((9, 9), "f")
    state = create(strategies.synchronous(SGD, rule), 1, 7, params)
    grads = np.random.default_rng(0).normal(size=(9, 9)).astype("f")
    state, _ = fnpar.parallelize(lambda s, _: (s.apply_gradients(grads), {}))(state, None)
    rows = [jax.tree.map(lambda x: x[0], s.per_replica) for s in (state, state.resized(3))]
    assert_same_bits(*rows)


@pytest.mark.parametrize(("shape", "group_size"), slow(((2,), 1), ((2, 3), 2)))
def test_edits_in_mid_period_work_on_an_explicit_mesh(shape, group_size):
    strategy = strategies.adasum(contrib.schedule_free_sgd(0.1), 4, group_size=group_size)
    mesh = jax.make_mesh(
        shape, ("data", "model")[: len(shape)], devices=jax.devices()[: np.prod(shape)]
    )
    specs = {"w": jax.P(None, "model"), "b": jax.P()} if len(shape) > 1 else None
    options = {"mesh": mesh, "replicas": 4, "model_state": 0.1, "param_specs": specs}
    state = trained(fnpar.TrainState.create(initial_params(), strategy, **options), 1)
    expected = state.for_evaluation().params
    assert_close(state.resized(2).for_evaluation().params, expected)
    zeros = {"b": np.zeros(3, "f")}
    assert_close(
        state.replace(params=state.params | zeros).for_evaluation().params, expected | zeros
    )
