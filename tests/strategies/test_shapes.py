"""The two shapes with the dense rules, against NumPy and single-device Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import rules, strategies
from tests import reference
from tests.problem import (
    batch_at,
    create,
    gradient,
    initial_params,
    loss_fn,
    poisoned,
    share,
    train_step,
)
from tests.replicas import assert_close, assert_copies_agree, assert_same_bits


@pytest.mark.parametrize(("devices", "replicas"), [(1, 1), (1, 6), (3, 6), (4, 4)])
def test_mean_equals_one_device_on_the_whole_batch(devices, replicas):
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05))
    state = create(strategies.mean(optimizer), devices, replicas)
    params = initial_params()
    optimizer_state = optimizer.init(params)
    for step in range(8):
        batch = batch_at(step)
        state, metrics = train_step(state, batch)
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        params = optax.apply_updates(params, updates)
        assert_close(metrics["loss"], loss)
    assert_close(state.params, params)


def weighted_mean(rows, w):
    return np.tensordot(w / w.sum(), rows, 1)


def by_largest(rows, w):
    return (rows.T * w / w.max()).T


@pytest.mark.parametrize("shape", [strategies.synchronous, strategies.local])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.mean(), weighted_mean),
        (rules.sum(), lambda rows, w: by_largest(rows, w).sum(0)),
        (rules.adasum(), reference.weighted_adasum),
        (rules.adasum(group_size=2), lambda rows, w: reference.weighted_adasum(rows, w, 2)),
    ],
    ids=["mean", "sum", "adasum", "grouped"],
)
def test_weights(shape, rule, expected):
    weight, params = np.array([3, 0, 6, 1], np.float32), initial_params()
    grads = [gradient(params, share(batch_at(0), r, 4)) for r in range(4)]
    losses = np.array([loss_fn(params, share(batch_at(0), r, 4)) for r in range(4)])
    batch = poisoned(batch_at(0), 1, 4) | {"weight": weight}
    state, metrics = train_step(create(shape(optax.sgd(0.1), rule)), batch)
    for name, start in params.items():
        rows = np.array([grad[name] for grad in grads])
        assert_close(state.params[name], start - 0.1 * expected(rows, weight))
    assert_close(metrics["loss"], weighted_mean(losses, weight))
    assert state.health.skipped == 0


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(lambda count: 0.1 / (1 + count), 0.9),
        optax.inject_hyperparams(optax.sgd)(lambda count: 0.1 / (1 + count), 0.9),
    ],
    ids=["schedule", "injected"],
)
def test_an_idle_replica_keeps_its_momentum_but_not_an_old_learning_rate(optimizer):
    state = create(strategies.local(optimizer, rules.mean()), 2, 2)
    state, _ = train_step(state, poisoned(batch_at(0), 1, 2) | {"weight": np.float32([1, 0])})
    before = jax.device_get(state.params)
    state, _ = train_step(state, batch_at(1) | {"weight": np.float32([0, 1])})
    grads = gradient(before, share(batch_at(1), 1, 2))
    assert_close(state.params, jax.tree.map(lambda p, g: p - 0.05 * g, before, grads))


@pytest.mark.parametrize("shape", [strategies.synchronous, strategies.local])
def test_multi_steps_stay_in_phase_after_an_idle_step(shape):
    state, moved = create(shape(optax.MultiSteps(optax.sgd(0.1), 2), rules.mean()), 2, 2), []
    for step, weight in enumerate([[1, 0], [1, 1], [1, 1], [0, 1], [1, 1]]):
        before = state.params["b"]
        state, _ = train_step(state, batch_at(step) | {"weight": np.float32(weight)})
        moved.append(not np.array_equal(before, state.params["b"]))
    assert moved == [False, True, False, True, False]


@pytest.mark.parametrize("strategy", [strategies.mean, strategies.adasum])
def test_without_any_examples_nothing_happens(strategy):
    start = create(strategy(optax.adamw(0.1)))
    state, metrics = train_step(start, batch_at(0) | {"weight": np.zeros(4, np.float32)})
    assert_same_bits((state.params, state.strategy_state), (start.params, start.strategy_state))
    assert (state.step, state.health.skipped, np.isnan(metrics["loss"])) == (1, 0, True)


@pytest.mark.parametrize("strategy", [strategies.mean, strategies.adasum])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_non_finite_gradient_skips_the_update_everywhere(strategy, devices):
    # Clipping would make an infinite gradient look finite to anything that comes after it.
    optimizer = optax.chain(optax.zero_nans(), optax.clip(1), optax.adam(lambda n: 0.1 / (1 + n)))
    healthy, _ = train_step(create(strategy(optimizer), devices), batch_at(0))
    state = healthy
    for streak, (replica, value) in enumerate([(2, np.nan), (3, np.inf)], start=1):
        state, _ = train_step(state, poisoned(batch_at(1), replica, 4, value))
        assert tuple(state.health) == (streak, streak, replica)
        assert_same_bits(state.params, healthy.params)
        assert_same_bits(state.strategy_state, healthy.strategy_state)
    state, _ = train_step(state, batch_at(1))
    assert (state.step, *state.health) == (4, 2, 0, 3)
    assert_same_bits(state.params, train_step(healthy, batch_at(1))[0].params)
    assert_copies_agree(state)


def test_an_overflowing_sum_and_a_bad_weight_are_skipped_too():
    @fnpar.parallelize
    def step(state, weight, size):
        grads = jax.tree.map(lambda x: jnp.zeros_like(x).at[(0,) * x.ndim].set(size), state.params)
        return state.apply_gradients(grads, weight=weight[0]), {}

    state = create(strategies.synchronous(optax.sgd(1), rules.sum()))
    state, _ = step(state, np.float32([1, 1, 1, 1]), 3e38)
    assert tuple(state.health) == (1, 1, -1)
    for count, weight in enumerate([-1, np.nan], start=2):
        state, _ = step(state, np.float32([1, 1, weight, 1]), 1.0)
        assert tuple(state.health) == (count, count, 2)
    assert_same_bits(state.params, initial_params())


def test_extra_arguments_are_averaged_for_a_shared_optimizer_only():
    def update(updates, state, params, *, value, label):
        assert label == "static"
        return updates, value

    recorder = optax.GradientTransformationExtraArgs(lambda _: jnp.float32(0), update)

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients(state.params, value=x[0], label="static", weight=x[0]), {}

    x = np.float32([1, 2, 3, 4])
    shared, _ = step(create(strategies.mean(recorder)), x)
    assert_close(shared.strategy_state.optimizer, 30 / 10)
    own, _ = step(create(strategies.adasum(recorder)), x)
    assert_close(own.per_replica["strategy_state"].optimizer, x)


def test_an_optimizer_may_insist_on_an_extra_argument_of_its_own():
    def update(grads, state, params, **extra_args):
        return -extra_args["rate"] * grads, state

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    state = create(strategies.adasum(optimizer), params=np.zeros(2, np.float32))
    step = fnpar.parallelize(lambda state, x: (state.apply_gradients(x[0], rate=0.5), {}))
    assert_close(step(state, np.ones((4, 2), np.float32))[0].params, np.full(2, -0.5))


def test_weight_decay_under_adasum_keeps_pace_with_one_replica():
    """After as many examples of pure noise, weights have shrunk about as far, unlike the mean's."""
    noise = np.random.default_rng(0).standard_normal((1600, 4000), np.float32)
    step = fnpar.parallelize(lambda state, x: (state.apply_gradients(x[0]), {}))

    def left(make, replicas):
        strategy = make(optax.adamw(0.01, b1=0.0, weight_decay=0.1))
        state = create(strategy, 1, replicas, np.ones(4000, np.float32))
        for batch in noise.reshape(-1, replicas, 4000):
            state, _ = step(state, batch)
        return float(state.params.mean())

    alone = (1 - 0.01 * 0.1) ** 1600
    assert left(lambda x: strategies.adasum(x, trust=None), 16) == pytest.approx(alone, abs=0.05)
    assert left(strategies.mean, 16) == pytest.approx(alone ** (1 / 16), abs=0.05)


def test_an_outer_optimizer_gets_the_negated_displacement():
    strategy = strategies.local(optax.sgd(0.1), rules.mean(), outer=optax.sgd(0.5, 0.9))
    state, direct = create(strategy), create(strategies.mean(optax.sgd(0.05, 0.9)))
    for step in range(3):
        state, direct = (train_step(s, batch_at(step))[0] for s in (state, direct))
    assert_close(state.params, direct.params)


@pytest.mark.parametrize("shape", [strategies.synchronous, strategies.local])
def test_a_users_rule_with_state(shape):
    def combine(tree, state, *, axis_name, weight=None):
        total = jax.tree.map(jnp.add, state["total"].value, tree)
        state = {"total": fnpar.PerReplica(total), "calls": state["calls"] + 1}
        return fnpar.collectives.broadcast(tree, axis_name, root=3), state

    def init(tree):
        return {"total": fnpar.PerReplica(jax.tree.map(jnp.zeros_like, tree)), "calls": 0}

    rule = rules.Rule(name="last", init=init, combine=combine)
    state, _ = train_step(create(shape(optax.sgd(1), rule)), batch_at(0))
    grads = np.array([gradient(initial_params(), share(batch_at(0), r, 4))["b"] for r in range(4)])
    assert_close(state.params["b"], initial_params()["b"] - grads[3])
    assert_close(abs(state.per_replica["strategy_state"].rule["total"]["b"]), abs(grads))
    assert state.strategy_state.rule["calls"] == 1


def test_a_users_strategy():
    def update(grads, state, params, *, axis_name, weight=None):
        mean = fnpar.collectives.mean(grads, axis_name)
        return jax.tree.map(lambda g: -0.5 * jnp.sign(g), mean), state, fnpar.experimental.Outcome()

    strategy = strategies.Strategy(name="sign", init=lambda _: (), update=update)
    state, _ = train_step(create(strategy), batch_at(0))
    signs = np.sign(gradient(initial_params(), batch_at(0))["w"])
    assert_close(state.params["w"], initial_params()["w"] - 0.5 * signs)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: strategies.mean(optax.sgd), TypeError, "must be an Optax transformation"),
        (lambda: strategies.local(optax.sgd(1), rules.mean), TypeError, "must be a rule"),
        (lambda: strategies.adasum(optax.sgd(1), period=0), fnpar.UsageError, "period=0"),
        (lambda: strategies.adasum(optax.sgd(1), kernel="gpu"), fnpar.UsageError, "gpu"),
        (lambda: create(optax.sgd(1)), TypeError, "Wrap an Optax optimizer"),
        (
            lambda: strategies.Strategy(name="x", init=None, update=None, period=2),
            fnpar.UsageError,
            "local_params",
        ),
    ],
)
def test_mistakes(build, error, message):
    with pytest.raises(error, match=message):
        build()
