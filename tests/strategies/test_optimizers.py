"""Each of Optax's optimizers keeps its meaning under each shape of strategy, or is refused."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import fnpar
from fnpar import rules, strategies
from tests import problem
from tests.replicas import assert_same_bits
from tests.strategies.optimizers import OPTIMIZERS, SHAPES, TAKE_VALUE
from tests.sweeps import slow

REFUSED = {
    "acprop": {"bmuf"},
    "cocob": {"adascale", "adasum"},
    "dadapt_adamw": {"adascale", "adasum", "outer", "bmuf"},
    "dog": {"adascale", "adasum", "bmuf"},
    "dowg": {"adascale", "adasum"},
    "mechanize": {"adascale", "adasum", "bmuf"},
    "momo": {"outer"},
    "prodigy": {"adascale", "adasum", "outer", "bmuf"},
    "sam": {"adascale"},
    "simplified_ademamix": {"outer"},
    "scale_by_distance_over_gradients": {"adascale", "adasum", "bmuf"},
}
UNUSABLE = {
    "differentially_private_aggregate": lambda: contrib.differentially_private_aggregate(1, 1, 0),
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 1.0, 0),
    "lookahead": lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5),
}
# Other names for these optimizers, their parts, and transformations that only look at a gradient.
PARTS = """
    adaptive_grad_clip add_decayed_weights add_noise centralize chain clip clip_by_block_rms
    clip_by_global_norm freeze identity inject_stateful_hyperparams measure_with_ema monitor
    multi_transform named_chain normalize normalize_by_update_norm optimistic_adam scale
    scale_by_acprop scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan scale_by_ademamix
    scale_by_adopt scale_by_amsgrad scale_by_belief scale_by_cocob scale_by_galore scale_by_lbfgs
    scale_by_learning_rate scale_by_lion scale_by_madgrad scale_by_muon scale_by_novograd
    scale_by_optimistic_gradient scale_by_param_block_norm scale_by_param_block_rms scale_by_polyak
    scale_by_radam scale_by_rms scale_by_rprop scale_by_rss scale_by_schedule scale_by_sign
    scale_by_simplified_ademamix scale_by_sm3 scale_by_stddev scale_by_trust_ratio scale_by_yogi
    schedule_free selective_transform set_to_zero snapshot stateless stateless_with_tree_map trace
    with_extra_args_support zero_nans
"""
CALL_THE_LOSS = {
    "scale_by_backtracking_linesearch": lambda: optax.lbfgs(
        linesearch=optax.scale_by_backtracking_linesearch(5)
    ),
    "scale_by_zoom_linesearch": optax.lbfgs,
    "sophia": lambda: contrib.sophia(0.01),
}
NONNEGATIVE = optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative())
BATCH = problem.batch_at(0, 96)


def after(strategy, params, grads, **extra_args):
    """The parameters after each step, for gradients of shape (replicas, steps, ...)."""

    def step(carry, grads):
        updates, state, _ = strategy.update(grads, *carry, axis_name="i", **extra_args)
        moved = optax.apply_updates(carry[1], updates)
        return (state, moved), moved

    def replica(grads):
        return jax.lax.scan(step, (strategy.init(params), params), grads)[1]

    return jax.tree.map(lambda x: x[0], jax.vmap(replica, axis_name="i")(grads))


def trace(strategy, replicas, **extra_args):
    grads = jnp.ones((replicas, 1, 4, 3))
    jax.eval_shape(lambda: after(strategy, jnp.ones((4, 3)), grads, **extra_args))


def test_every_transformation_of_optax_is_classified():
    found = {
        name
        for module in (optax, contrib)
        for name, value in vars(module).items()
        if inspect.isfunction(value) and not name.startswith("_")
        if "GradientTransformation" in str(inspect.signature(value).return_annotation)
    }
    assert len(found) > 100
    assert not found - {*OPTIMIZERS, *UNUSABLE, *CALL_THE_LOSS, *PARTS.split()}


@pytest.mark.parametrize("name", ["dog", *slow(*sorted(set(OPTIMIZERS) - {"dog"}))])
def test_only_what_breaks_is_refused(name):
    extra_args = {"value": 1.0} if name in TAKE_VALUE else {}
    for shape, make in SHAPES.items():
        expected = contextlib.nullcontext()
        if shape in REFUSED.get(name, ()):
            expected = pytest.raises(fnpar.UsageError, match=rf"\b{name} .*(Use|Pass) ")
        with expected:
            trace(make(OPTIMIZERS[name]()), 8, **extra_args)


def test_a_refusal_depends_on_the_replicas_and_sees_through_wrappers():
    wrapped = optax.chain(optax.clip(1), optax.apply_if_finite(contrib.prodigy(), 2))
    with pytest.raises(fnpar.UsageError, match=r"prodigy .* Adasum .* 4 replicas"):
        problem.create(strategies.local(wrapped, rules.one_bit(combine="adasum")))
    with pytest.raises(fnpar.UsageError, match=r"madgrad .* 32 replicas"):
        trace(strategies.adasum(contrib.madgrad(0.1)), 32)
    for name in ("adasum", "adascale"):
        trace(SHAPES[name](wrapped), 1)
    with pytest.raises(fnpar.UsageError, match="prodigy"):
        trace(SHAPES["bmuf"](wrapped), 1)
    trace(strategies.adasum(wrapped), 2)
    trace(strategies.adasum(wrapped, group_size=4), 4)
    trace(strategies.local(wrapped, rules.mean(), outer=optax.sgd(0.5)), 4)


@pytest.mark.parametrize("name", UNUSABLE)
def test_optimizers_that_need_other_gradients_are_refused(name):
    for shape in (strategies.mean, strategies.adasum):
        with pytest.raises(fnpar.UsageError, match=name):
            trace(shape(UNUSABLE[name]()), 1)


def test_an_unknown_optimizer_is_refused_if_it_steps_from_the_first_parameters():
    def own(update):
        return optax.GradientTransformation(lambda p: {"start": 2 * p}, update)

    anchored = own(lambda g, s, p: (-g * jnp.linalg.norm(p - s["start"]), s))
    for shape in ("adasum", "adascale", "bmuf"):
        with pytest.raises(fnpar.UsageError, match=r"own copy .* state\['start'\].* Use "):
            trace(SHAPES[shape](anchored), 2)
    trace(strategies.adasum(anchored), 1)
    trace(strategies.adasum(own(lambda g, s, p: (-g, {"start": (s["start"] + p) / 2}))), 2)


@pytest.mark.parametrize("shape", ["local", *slow("adasum", "outer", "bmuf")])
def test_master_weights_follow_a_sync(shape):
    def update(grads, master, params):
        return master - 0.1 * grads - params, master - 0.1 * grads

    master = optax.GradientTransformation(lambda params: params, update)
    grads = np.random.default_rng(0).normal(size=(3, 12, 4)).astype(np.float32)
    found, plain = (after(SHAPES[shape](x), jnp.ones(4), grads) for x in (master, optax.sgd(0.1)))
    np.testing.assert_allclose(found, plain, atol=1e-5)


@pytest.mark.parametrize("style", ["typed", *slow("raw")])
def test_each_replica_draws_its_own_noise(style):
    optimizer = optax.add_noise(1.0, 0.0, key=0)
    if style == "raw":
        draw = optimizer.update

        def update(grads, state, params):
            noise, state = draw(grads, optax.AddNoiseState(0, state["key"]))
            return noise, {"key": state.rng_key}

        optimizer = optax.GradientTransformation(lambda _: {"key": jax.random.PRNGKey(0)}, update)
    path = after(
        strategies.bmuf(optimizer, 1, block_momentum=0), jnp.zeros(4000), jnp.zeros((4, 2, 4000))
    )
    first, second = np.diff(path, axis=0, prepend=0)
    np.testing.assert_allclose(
        [first.std(), second.std(), (first + second).std()], [0.5, 0.5, 0.5**0.5], 0.05
    )


def projected(projection):
    return optax.stateless(lambda u, p: jax.tree.map(jnp.subtract, projection(p + u), p))


def from_step(first, inner):
    return optax.conditionally_transform(inner, lambda step: step >= first)


@pytest.mark.parametrize("shape", ["adasum", *slow("adascale", "outer")])
def test_bounds_hold_inside_wrappers_and_only_while_they_are_switched_on(shape):
    box = projected(lambda x: optax.projections.projection_box(x, -0.1, 0.2))
    nested = optax.chain(optax.identity(), optax.MultiSteps(NONNEGATIVE, 2))
    gated = optax.chain(optax.sgd(0.1), from_step(8, optax.keep_params_nonnegative()))
    grads = np.random.default_rng(0).normal(size=(8, 16, 16)).astype(np.float32)
    grads += np.linspace(-1, 1, 16, dtype=np.float32)
    box, nested, gated = (
        after(SHAPES[shape](x), jnp.full(16, 0.05), grads)
        for x in (optax.chain(optax.sgd(0.1), box), nested, gated)
    )
    assert -0.100001 < box.min() < box.max() < 0.200001
    assert min(nested.min(), gated[11:].min()) >= 0
    assert gated[:8].min() < -0.05


def test_another_projection_is_refused_unless_it_comes_last():
    ball = projected(optax.projections.projection_l2_ball)
    optimizer = optax.chain(optax.sgd(0.1), ball)
    for shape in ("adasum", "adascale", "outer"):
        with pytest.raises(fnpar.UsageError, match=r"projects .* outer=optax.chain"):
            trace(SHAPES[shape](optimizer), 2)
    trace(SHAPES["local"](optimizer), 2)
    trace(strategies.adasum(optimizer, outer=optax.chain(optax.sgd(1.0), ball)), 2)


def test_momentum_twice_and_a_clock_of_microbatches_are_refused():
    with pytest.raises(fnpar.UsageError, match="without momentum"):
        trace(strategies.synchronous(optax.sgd(0.1, 0.9), rules.top_k(momentum=0.9)), 2)
    gathered = optax.MultiSteps(optax.sgd(optax.linear_schedule(0.1, 0, 9)), 2)
    with pytest.raises(fnpar.UsageError, match="microbatches="):
        trace(strategies.adascale(gathered, clock="gain"), 2)


@pytest.mark.parametrize(
    "make", [contrib.schedule_free_sgd, *slow(contrib.madgrad, contrib.momo, contrib.momo_adam)]
)
def test_a_reset_rewinds_no_schedule_that_an_optimizer_counts_for_itself(make):
    def rate(count):
        return jnp.where(count < 4, 0, 0.1)

    if make is contrib.schedule_free_sgd:
        optimizer = contrib.schedule_free(optax.sgd(rate), rate)
    else:
        optimizer = make(rate)
    path = after(strategies.bmuf(optimizer, 2), jnp.zeros(1), jnp.ones((1, 8, 1)), value=9.0)
    assert abs(path[1]) < 1e-3
    assert path[-1] < -0.01


@pytest.mark.slow
def test_a_reset_optimizer_starts_from_the_parameters_after_the_sync():
    state = problem.create(strategies.bmuf(contrib.cocob(), 1))
    state, _ = problem.train_step(state, BATCH)
    np.testing.assert_allclose(
        optax.tree.get(state.strategy_state.optimizer.value, "init_particles")["w"][0],
        state.params["w"],
        1e-6,
    )


@pytest.mark.slow
def test_under_the_mean_sam_climbs_the_gradient_of_the_whole_batch():
    optimizer = contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True)

    def with_gradient(update, params, batch):
        def gradient(params, _):
            return jax.grad(problem.loss_fn)(params, batch)

        return update(gradient(params, 0), grad_fn=gradient)

    step = fnpar.parallelize(
        lambda s, batch: (with_gradient(s.apply_gradients, s.params, batch), {})
    )
    state, params = problem.create(strategies.mean(optimizer)), problem.initial_params()
    alone = functools.partial(optimizer.update, state=optimizer.init(params), params=params)
    expected = params["w"] + with_gradient(alone, params, BATCH)[0]["w"]
    np.testing.assert_allclose(step(state, BATCH)[0].params["w"], expected, atol=1e-5)


@pytest.mark.parametrize("shape", ["adasum", "adascale", *slow("mean", "local", "outer", "bmuf")])
@pytest.mark.parametrize("gathered", [False, *slow(True)])
def test_parameters_stay_nonnegative_where_the_optimizer_says_so(shape, gathered):
    labels = {"kept": "kept", "free": "free"}
    optimizer = optax.partition({"kept": NONNEGATIVE, "free": optax.sgd(0.1)}, labels)
    strategy = SHAPES[shape](optax.MultiSteps(optimizer, 2) if gathered else optimizer)
    grads = np.random.default_rng(0).normal(size=(8, 12, 16)).astype(np.float32)
    params = dict.fromkeys(labels, jnp.full(16, 0.05))
    found = jax.jit(lambda g: after(strategy, params, dict.fromkeys(labels, g)))(grads)
    assert found["kept"].min() >= 0
    assert found["kept"].max() > 0.06
    assert found["free"].min() < 0


@pytest.mark.parametrize(
    "name", ["apply_every", *slow("MultiSteps", "conditionally_mask", "reduce_on_plateau", "sam")]
)
def test_a_reset_interrupts_no_cycle(name):
    optimizer = OPTIMIZERS[name]()
    if name == "reduce_on_plateau":
        optimizer = optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, 2))
    extra_args = {"value": 1.0} if name in TAKE_VALUE else {}
    grads = np.random.default_rng(0).normal(size=(1, 6, 3)).astype(np.float32)
    reset, plain = (
        after(strategy, jnp.ones(3), grads, **extra_args)
        for strategy in (strategies.bmuf(optimizer, 1), strategies.mean(optimizer))
    )
    np.testing.assert_allclose(reset, plain, 1e-5)


def test_an_idle_replica_keeps_in_step_with_a_cycle():
    strategy = strategies.local(optax.chain(optax.sgd(1.0), optax.apply_every(2)), rules.mean())

    def replica(weights):
        def step(state, weight):
            updates, state, _ = strategy.update(
                1.0 + weight * 0, state, jnp.float32(0), axis_name="i", weight=weight
            )
            return state, updates

        return jax.lax.scan(step, strategy.init(jnp.float32(0)), weights)[1]

    updates = jax.vmap(replica, axis_name="i")(jnp.float32([[1, 1, 1, 1], [1, 1, 0, 1]]))
    assert updates[0].tolist() == [0, -2, 0, -1.5]


def with_loss(name, params, batch):
    """The gradient, and the extra arguments of an optimizer that evaluates the loss itself."""
    value, grads = jax.value_and_grad(problem.loss_fn)(params, batch)
    if name == "sophia":
        return grads, {"obj_fn": lambda params: problem.loss_fn(params, batch)}
    return grads, {"value": value, "grad": grads, "value_fn": problem.loss_fn, "batch": batch}


def calling_the_loss(name, shape):
    @fnpar.parallelize
    def step(state, batch):
        grads, extra_args = with_loss(name, state.params, batch)
        return state.apply_gradients(grads, **extra_args), {}

    state = problem.create(shape(CALL_THE_LOSS[name]()))
    for _ in range(4):
        state, _ = step(state, BATCH)
    return jax.device_get(state.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALL_THE_LOSS)
def test_under_the_mean_an_optimizer_calls_the_loss_of_the_whole_batch(name):
    optimizer, params = CALL_THE_LOSS[name](), problem.initial_params()

    @jax.jit
    def step(params, state):
        grads, extra_args = with_loss(name, params, BATCH)
        updates, state = optimizer.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(4):
        params, state = step(params, state)
    for key, found in calling_the_loss(name, strategies.mean).items():
        np.testing.assert_allclose(found, params[key], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALL_THE_LOSS)
def test_under_adasum_each_replica_calls_its_own_loss(name):
    before, now = problem.initial_params(), calling_the_loss(name, strategies.adasum)
    assert problem.loss_fn(now, BATCH) < problem.loss_fn(before, BATCH)


@pytest.mark.parametrize("shape", ["mean", "adasum", *slow("adascale", "local")])
def test_a_gradient_that_overflows_the_moments_is_skipped(shape):
    endless = optax.GradientTransformation(lambda _: jnp.full(2, jnp.inf), lambda g, s, _: (g, s))
    strategy = SHAPES[shape](optax.chain(endless, optax.adam(0.1)))
    step = fnpar.parallelize(lambda state, grads: (state.apply_gradients(grads[0]), {}))
    state = problem.create(strategy, 1, 2, np.zeros(1, "f"))
    for grads in ([1, 1e25], [1, 1], [1, 1], [1, 1]):
        state, _ = step(state, np.float32(grads)[:, None])
    assert int(state.health.skipped) == 1
    assert np.isfinite(optax.tree.get(state.strategy_state, "nu")).all()
    assert state.params[0] < -0.29


def fragile(part, costly=False):
    """SGD in which a gradient of 7 overflows one value of the updates or of the state."""

    def update(grads, total, params):
        burst = jnp.where(grads == 7, jnp.inf, 0) + (0 * grads @ grads if costly else 0)
        if part == "updates":
            return burst - grads, total + grads
        return -grads, total + grads + burst

    return optax.GradientTransformation(jnp.zeros_like, update)


OVERFLOWING = {
    "mean": lambda part: strategies.mean(fragile(part)),
    "costly": lambda part: strategies.mean(fragile(part, costly=True)),
    "adascale": lambda part: strategies.adascale(fragile(part)),
    "adasum": lambda part: strategies.adasum(fragile(part)),
    "outer": lambda part: strategies.local(optax.sgd(1.0), rules.mean(), outer=fragile(part)),
}
QUICK = [("mean", "updates"), ("costly", "state"), ("adasum", "state"), ("outer", "state")]
EVERY = [(shape, part) for shape in OVERFLOWING for part in ("updates", "state")]


@pytest.mark.parametrize(("shape", "part"), [*QUICK, *slow(*(x for x in EVERY if x not in QUICK))])
def test_an_overflow_in_the_optimizer_is_a_counted_skip_that_changes_nothing(shape, part):
    step = fnpar.parallelize(lambda s, grads: (s.apply_gradients(grads[0]), {}), donate=False)
    before = problem.create(OVERFLOWING[shape](part), 1, 2, np.zeros(2, "f"))
    before, _ = step(before, np.float32([[1, 2]] * 2))
    state, _ = step(before, np.float32([[1, 7]] * 2))
    assert (before.health.skipped, state.health.skipped) == (0, 1)
    assert_same_bits((state.params, state.strategy_state), (before.params, before.strategy_state))
    np.testing.assert_allclose(step(state, np.float32([[1, 2]] * 2))[0].params, [-2, -4], 1e-6)
