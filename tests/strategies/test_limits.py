"""The size of gradient up to which an optimizer provably stays finite, against running it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import rules, strategies
from fnpar.strategies._finite import magnitude, proved_limit
from fnpar.strategies._probes import TracedStep
from tests import problem
from tests.replicas import assert_same_bits
from tests.strategies.optimizers import OPTIMIZERS, TAKE_VALUE
from tests.sweeps import slow

PARAMS = np.float32([3e38, -3e38, 0, 1, -1, 1e-30])
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 1000)
USUAL = {
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE, b2=0.95)),
    "nesterov": optax.sgd(0.7, 0.9, nesterov=True),
    "narrow": optax.adam(optax.linear_schedule(0.1, 0, 50), mu_dtype="bfloat16"),
}


def limit_of(optimizer, params=PARAMS):
    state = jax.eval_shape(optimizer.init, params)
    return proved_limit(TracedStep(optimizer.update, params, state, params))


def survives(optimizer, limit):
    """Long runs of the largest gradients, with changes of sign, zeros and tiny ones between."""
    sizes = np.float32([limit, -limit, 0, 1e-30, 1])
    grads = np.random.default_rng(0).choice(sizes, (12, len(PARAMS))).repeat([1, 400] * 6, 0)

    def step(state, grads):
        found = optimizer.update(grads, state, PARAMS)
        return found[1], jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(found)]).all()

    return jax.jit(lambda: jax.lax.scan(step, optimizer.init(PARAMS), grads)[1].all())()


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_optimizers_have_a_limit_near_their_overflow(name):
    limit = limit_of(USUAL[name])
    assert limit >= 2.0**63
    assert survives(USUAL[name], limit)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - TAKE_VALUE))
def test_no_optimizer_overflows_within_its_limit(name):
    limit = limit_of(OPTIMIZERS[name]())
    assert limit is None or survives(OPTIMIZERS[name](), limit)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.1, eps=0),
        optax.sgd(0.1, momentum=1.01),
        optax.sgd(1e30),
        optax.adamw(2.0, weight_decay=1.0),
        optax.inject_hyperparams(optax.sgd)(0.0),
        optax.sgd(lambda count: 1 / jnp.sqrt(count)),
        optax.sgd(lambda count: jnp.sqrt(1 - count / 1000)),
        optax.sgd(lambda count: 1 / jnp.sqrt(1.0 + count * count)),
        optax.sgd(lambda count: 1.5**count),
        optax.sgd(float("nan")),
    ],
)
def test_what_can_overflow_has_no_limit(optimizer):
    assert limit_of(optimizer) is None


def test_a_formula_that_has_a_limit_is_finite_up_to_it():
    random, proved = np.random.default_rng(0), 0
    unary = "abs", "negative", "sqrt", "square", "sign", "exp", "cos"
    binary = "add", "subtract", "multiply", "divide", "maximum", "minimum"

    def formula(depth):
        if not depth:
            number = np.float32(random.choice([0, 1, -2, 1e-8, 1e20]))
            return (lambda _, x: x) if random.random() < 0.6 else (lambda _, x: number)
        name = random.choice([*unary, *binary])
        parts = [formula(depth - 1) for _ in range(1 + (name in binary))]
        return lambda library, x: getattr(library, name)(*(part(library, x) for part in parts))

    for _ in range(150):
        function = formula(3)
        limit = limit_of(optax.stateless(lambda grads, _, f=function: f(jnp, grads)))
        if limit:
            sizes = np.float32([0, 1e-30, 1e-8, 1, 2, 100, 1e10, limit / 3, limit])
            with np.errstate(all="ignore"):
                assert np.isfinite(function(np, np.concatenate([sizes, -sizes]))).all()
            proved += 1
    assert 30 < proved < 120


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_magnitude_misses_no_leaf(value):
    shapes = [(), (2, 3), (5000,), (), (2, 3), (0,), (2, 3)]
    find = jax.jit(magnitude)
    assert find([np.full(shape, -2, "f") for shape in shapes]) == 10_000
    for i in (0, 2, 3, 6):
        leaves = [np.full(shape, value if j == i else 1, "f") for j, shape in enumerate(shapes)]
        assert not np.isfinite(find(leaves))


@pytest.mark.parametrize("shape", [strategies.mean, *slow(strategies.adasum)])
def test_a_step_below_the_limit_is_taken_and_one_above_is_a_counted_skip(shape):
    step = fnpar.parallelize(lambda s, grads: (s.apply_gradients(grads[0]), {}), donate=False)
    before = problem.create(shape(optax.adam(0.1)), 1, 2, np.zeros(1, "f"))
    before, _ = step(before, np.float32([[1e18], [1e18]]))
    state, _ = step(before, np.float32([[1], [5e19]]))
    assert (before.health.skipped, state.health.skipped) == (0, 1)
    np.testing.assert_allclose(before.params, -0.1, 1e-4)
    assert_same_bits((state.params, state.strategy_state), (before.params, before.strategy_state))


def test_a_state_that_is_narrower_than_its_step_counts_with_its_own_range():
    """A NumPy scalar makes this step float32, and a local strategy stores it as float16."""
    optimizer = optax.sgd(1e-4, momentum=np.float32(0.9))
    assert limit_of(optimizer, np.zeros(1, "f2")) is None
    assert limit_of(optimizer, np.zeros(1, jnp.bfloat16))


def test_a_rule_that_only_keeps_the_name_of_the_mean_has_its_result_checked():
    def normalized(grads, state, **options):
        mean, state = rules.mean().combine(grads, state, **options)
        return mean / jnp.abs(mean), state

    rule = dataclasses.replace(rules.mean(), combine=normalized)
    step = fnpar.parallelize(lambda s, grads: (s.apply_gradients(grads[0]), {}))
    state = problem.create(strategies.synchronous(optax.sgd(0.1), rule), 1, 2, np.ones(1, "f"))
    state, _ = step(state, np.float32([[1], [-1]]))
    assert (state.health.skipped, state.params[0]) == (1, 1)
