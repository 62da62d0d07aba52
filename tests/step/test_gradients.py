"""Microbatches and low precision."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import strategies
from tests import hlo
from tests.problem import batch_at, create, gradient, initial_params, loss_fn, poisoned
from tests.replicas import assert_close, assert_copies_agree, assert_same_bits


def masked_loss(params, batch, key):
    errors = jnp.mean((batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2, axis=1)
    seen = batch["mask"].sum()
    return (errors * batch["mask"]).sum() / seen, {"seen": seen}


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (2, 3), (4, 6)])
def test_microbatches_add_up_to_the_real_examples_in_one_exchange(devices, microbatches):
    @fnpar.parallelize
    def step(state, batch):
        options = {
            "microbatches": microbatches,
            "count": lambda b: b["mask"].sum(),
            "has_aux": True,
        }
        result = fnpar.gradients(masked_loss, state, batch, **options)
        state = state.apply_gradients(result.grads, weight=result.weight)
        return state, {"loss": result.loss, **result.aux}

    mask = np.random.default_rng(0).random(24) < 0.6
    mask[:2] = mask[18:] = False  # A whole microbatch and a whole replica, whose losses are 0 / 0.
    state = create(strategies.mean(optax.sgd(lambda count: 0.1 / (1 + count))), devices)
    params = initial_params()
    for count in range(2):
        real = {name: x[mask] for name, x in batch_at(count).items()}
        state, metrics = step(state, batch_at(count) | {"mask": mask})
        assert_close(metrics, {"loss": loss_fn(params, real), "seen": mask.sum()})
        params = jax.tree.map(
            lambda p, g, c=count: p - 0.1 / (1 + c) * g, params, gradient(params, real)
        )
    assert_close(state.params, params)
    text = step.lower(state, batch_at(0) | {"mask": mask}).compile().as_text()
    assert not any(map(hlo.collectives, hlo.loop_bodies(text)))


def test_each_microbatch_has_its_own_key_and_the_last_ones_model_state():
    def loss(params, batch, key, model_state):
        calls, draws = model_state["calls"], model_state["draws"]
        return params["b"].sum(), {
            "calls": calls + 1,
            "draws": draws.at[calls].set(jax.random.bits(key)),
        }

    @fnpar.parallelize
    def step(state, batch):
        result = fnpar.gradients(loss, state, batch, microbatches=3, has_model_state=True)
        return state, fnpar.PerReplica(result.model_state["draws"])

    model_state = {"calls": 0, "draws": np.zeros(3, np.uint32)}
    _, draws = step(create(strategies.mean(optax.sgd(1)), model_state=model_state), batch_at(0))
    assert len(set(np.ravel(draws)) - {0}) == 12


def test_bfloat16_parts_are_added_in_float32():
    """In bfloat16, 256 + 1 is 256."""

    @fnpar.parallelize
    def step(state, x):
        def loss(params, x, key):
            assert params.dtype == jnp.bfloat16
            return jnp.sum(params * state.precision.cast(x))

        return state.apply_gradients(fnpar.gradients(loss, state, x, microbatches=4).grads), {}

    options = {"params": jnp.ones(1, jnp.bfloat16), "precision": fnpar.Precision("bfloat16")}
    state, _ = step(
        create(strategies.mean(optax.sgd(2**-16)), 1, 1, **options), np.float32([256, 1, 1, 1])
    )
    assert state.params.dtype == jnp.float32
    assert state.params.tolist() == [1 - 259 / 4 * 2**-16]
    assert state.loss_scale is None


@fnpar.parallelize(donate=False)
def half_step(state, batch, size=1.0):
    def loss(params, batch, key):
        return size * loss_fn(params, state.precision.cast(batch)).astype(jnp.float32)

    return state.apply_gradients(fnpar.gradients(loss, state, batch).grads), {}


def half_state(strategy, **options):
    return create(strategy, precision=fnpar.Precision("float16", **options))


def test_the_scale_rescues_small_gradients_and_no_rule_sees_it():
    def combine(tree, state, *, axis_name, weight=None):
        mean = fnpar.collectives.mean(tree, axis_name)
        return mean, mean

    rule = fnpar.rules.Rule(name="recorder", init=lambda tree: tree, combine=combine)
    strategy = strategies.synchronous(optax.sgd(1), rule)
    expected = jax.tree.map(lambda g: 1e-8 * g, gradient(initial_params(), batch_at(0)))
    scaled, _ = half_step(half_state(strategy, initial_scale=2.0**24), batch_at(0), 1e-8)
    assert_close(scaled.strategy_state.rule, expected, 5e-3)
    unscaled, _ = half_step(half_state(strategy, initial_scale=1), batch_at(0), 1e-8)
    assert not np.any(unscaled.strategy_state.rule["w"])


def test_paddles_rule_with_a_floor_on_all_replicas_and_across_a_resume(tmp_path):
    options = {
        "initial_scale": 16,
        "grow_after": 2,
        "shrink_after": 2,
        "shrink": 0.25,
        "min_scale": 3,
    }
    strategy = strategies.one_bit_sgd(optax.sgd(0.01), min_size=0)
    state, scales = half_state(strategy, **options), []
    for step, good in enumerate([1, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 1]):
        before = state
        state, _ = half_step(state, batch_at(step) if good else poisoned(batch_at(step), 3, 4, 1e5))
        scales.append(float(state.loss_scale.scale))
        if not good:
            assert_same_bits(state.strategy_state, before.strategy_state)
        if step == 7:
            with fnpar.Checkpointer(tmp_path) as checkpoints:
                checkpoints.save(state)
                state = checkpoints.restore(before)
    assert scales == [16, 32, 32, 32, 32, 8, 8, 8, 3, 3, 3, 3, 6]
    assert_copies_agree(state)


def test_with_a_period_the_scale_falls_at_syncs_until_training_starts():
    state = half_state(strategies.local_sgd(optax.sgd(0.05), 4), initial_scale=2.0**20)
    for step in range(16):
        state, _ = half_step(state, batch_at(step))
    assert state.loss_scale.scale < 2**16
    assert state.health.streak == 0
    assert loss_fn(state.params, batch_at(0)) < 0.9 * loss_fn(initial_params(), batch_at(0))


def test_mistakes():
    def run(loss, **options):
        step = fnpar.parallelize(lambda s, b: (s, fnpar.gradients(loss, s, b, **options).loss))
        step(create(strategies.mean(optax.sgd(1))), batch_at(0))

    with pytest.raises(fnpar.UsageError, match=r"6 examples.*4 microbatches.*\[1, 2, 3, 6\]"):
        run(None, microbatches=4)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        run(lambda params, batch, key: loss_fn(params, batch), has_aux=True)
    with pytest.raises(fnpar.UsageError, match="float8"):
        fnpar.Precision("float8")
    with pytest.raises(fnpar.UsageError, match=r"initial_scale=0\.5"):
        fnpar.Precision("float16", initial_scale=0.5)
