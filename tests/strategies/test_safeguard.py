"""Adasum's safeguard, against the same method in float64 NumPy."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import strategies
from fnpar.strategies import _stacks
from fnpar.strategies._local import safeguard
from tests import reference
from tests.sweeps import slow

SGD, SYNCS = optax.sgd(1.0), 4
STACKED = {"wide": False, "zero": False, "stack": True, "scalar": False, "empty": True}
SPECS = {"wide": P(None, "model"), "zero": P(), "stack": P("model"), "scalar": P(), "empty": P()}
# The cap is far off for "wide" and the last layer, and below one replica's step for "zero".
SIZES = {"wide": 1e3, "zero": 0, "stack": np.array([0, 30, 45, 1e3])[:, None], "scalar": 9}
SHAPES = {"wide": (3, 8), "zero": (12,), "stack": (4, 16), "scalar": (), "empty": (2, 0)}


def problem(replicas, steps):
    """Parameters, and gradients that differ between replicas and change slowly."""
    rng = np.random.default_rng(0)
    params = {k: np.float32(SIZES.get(k, 1) * rng.normal(size=s)) for k, s in SHAPES.items()}
    grads = {
        k: np.float32(
            rng.normal(0.3, 1, (replicas, *s)) + rng.normal(0, 0.5, (steps, replicas, *s))
        )
        for k, s in SHAPES.items()
    }
    return params, grads


def expected_move(start, moves, weights, is_stack, trust=0.04):
    if is_stack:
        layers = zip(start, np.moveaxis(moves, 2, 0), strict=True)
        return np.stack([expected_move(*layer, weights, False, trust) for layer in layers])
    return reference.safeguarded(start, moves, weights, trust) - start


def assert_moved_as_expected(found, params, grads, weights, period=1, trust=0.04):
    for name, start in params.items():
        moves = (
            -grads[name].reshape(len(grads[name]) // period, period, *grads[name].shape[1:]).sum(1)
        )
        move = expected_move(start, moves, weights, STACKED[name], trust * period**0.5)
        np.testing.assert_allclose(found[name], start + move, rtol=2e-6, atol=2e-4, err_msg=name)


@fnpar.parallelize
def step(state, batch):
    grads, weight = jax.tree.map(lambda x: x[0], batch)
    return state.apply_gradients(grads, weight=weight), {}


def mesh_of(devices, ways=1):
    grid = np.array(jax.devices()[: devices * ways])
    return Mesh(grid.reshape(devices, ways), ("data", "model")) if ways > 1 else Mesh(grid, "data")


@pytest.mark.parametrize(
    ("devices", "ways", "period", "kernel", "trust"),
    [
        (2, 2, 2, "auto", 0.04),
        *slow((1, 1, 1, "xla", 0.04), (3, 1, 3, "xla", 0.03), (6, 1, 1, "auto", 0.04)),
        *slow((2, 2, 1, "xla", 0.04), (1, 2, 1, "auto", 0.05)),
    ],
)
def test_a_parallel_step(devices, ways, period, kernel, trust):
    """The replica of weight 0 is ignored, whatever it holds."""
    weights = np.float32([3, 1, 0, 3, 2, 3])
    params, grads = problem(6, SYNCS * period)
    grads["stack"][:, 2] = np.nan
    strategy = strategies.adasum(SGD, period, trust=trust, kernel=kernel, stacked=STACKED)
    specs = {"param_specs": SPECS} if ways > 1 else {}
    state = fnpar.TrainState.create(
        params, strategy, mesh=mesh_of(devices, ways), replicas=6, **specs
    )
    for i in range(SYNCS * period):
        state, _ = step(state, ({name: x[i] for name, x in grads.items()}, weights))
    assert_moved_as_expected(state.params, params, grads, weights, period, trust)


@pytest.fixture
def like_an_accelerator(monkeypatch):
    monkeypatch.setattr(safeguard, "on_cpu", lambda: False)
    monkeypatch.setattr(safeguard, "_DIVIDED_FROM", 16)


@pytest.mark.usefixtures("like_an_accelerator")
@pytest.mark.parametrize(
    ("devices", "period", "own_slice"), [(2, 1, "3x4"), *slow((3, 2, "1x8"), (6, 1, "3x8"))]
)
def test_accelerators_divide_the_reading_of_large_layers(devices, period, own_slice):
    """A replica of weight 0 still reports its device's share. Not every layer can be divided."""
    weights = np.float32([0, 1, 0, 3, 2, 3])
    params, grads = problem(6, SYNCS * period)
    grads["wide"][:, 0] = np.nan
    strategy = strategies.adasum(SGD, period, stacked=STACKED)
    state = fnpar.TrainState.create(params, strategy, mesh=mesh_of(devices), replicas=6)
    batches = [({k: x[i] for k, x in grads.items()}, weights) for i in range(SYNCS * period)]
    assert f"tensor<{own_slice}xf32>" in step.lower(state, batches[0]).as_text()
    # The square of this result overflows in the last device's slice alone.
    spoiled = batches[0][0] | {"wide": np.zeros((6, 3, 8), "f")}
    spoiled["wide"][3:5, 2, 6:] = 1.5e19 * np.eye(2)
    spoiled["wide"][5, 2, 5] = 1.5e19
    if period == 1:
        batches.insert(2, (spoiled, weights))
    for batch in batches:
        state, _ = step(state, batch)
    assert_moved_as_expected(state.params, params, grads, weights, period)


def scanned(tx, params, grads):
    def one(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(one, (params, tx.init(params)), grads)[0]


def mapped(strategy, params, grads):
    tx = fnpar.distributed_optimizer(strategy, "i")
    run = jax.vmap(lambda grads: scanned(tx, params, grads), 1, axis_name="i")
    return jax.tree.map(lambda x: x[0], jax.jit(run)(grads))


def test_a_skipped_step_leaves_no_trace():
    params, grads = problem(5, SYNCS)
    spoiled = {name: np.insert(x, 2, np.inf, 0) for name, x in grads.items()}
    found, state = mapped(strategies.adasum(SGD, kernel="xla", stacked=STACKED), params, spoiled)
    assert_moved_as_expected(found, params, grads, np.ones(5))
    assert state.skipped == 1


@pytest.mark.usefixtures("like_an_accelerator")
@pytest.mark.parametrize(("ways", "checked"), [(2, True), *slow((2, False), (1, True))])
def test_a_distributed_optimizer(ways, checked):
    params, grads = problem(4, SYNCS)
    specs = SPECS if ways > 1 else dict.fromkeys(SPECS, P())
    strategy = strategies.adasum(SGD, stacked=STACKED)
    tx = fnpar.distributed_optimizer(strategy, "data", param_specs=specs)

    @jax.jit
    @jax.shard_map(
        mesh=mesh_of(4, ways),
        in_specs=(specs, {name: P(None, "data", *spec) for name, spec in specs.items()}),
        out_specs=specs,
        check_vma=checked,
    )
    def run(params, grads):
        return scanned(tx, params, jax.tree.map(lambda x: x[:, 0], grads))[0]

    assert_moved_as_expected(run(params, grads), params, grads, np.ones(4))


def test_the_outer_optimizer_gets_the_capped_step():
    found, _ = mapped(strategies.adasum(SGD, outer=optax.sgd(0.5)), jnp.zeros(4), jnp.eye(4)[None])
    np.testing.assert_allclose(found, np.full(4, -0.25))


@pytest.mark.parametrize("replicas", [1, 3])
def test_replicas_that_agree_take_the_step_of_one(replicas):
    grads = np.linspace(1, 2, 15, dtype="f").reshape(5, 1, 3).repeat(replicas, 1)
    found, _ = mapped(strategies.adasum(optax.adam(0.1)), jnp.zeros(3), grads)
    alone, _ = jax.jit(lambda: scanned(optax.adam(0.1), jnp.zeros(3), grads[:, 0]))()
    np.testing.assert_allclose(found, alone, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 400.0), *slow(("bfloat16", 1.0))])
def test_narrow_parameters_keep_their_type_and_do_not_overflow(dtype, size):
    grads = jnp.tile(size * jnp.eye(4, dtype=dtype), (2, 1, 1))
    found, state = mapped(strategies.adasum(SGD), jnp.zeros(4, dtype), grads)
    assert (found.dtype, state.skipped, found.tolist()) == (dtype, 0, [-size] * 4)


def test_a_step_whose_square_overflows_is_skipped():
    found, state = mapped(strategies.adasum(SGD), jnp.zeros(4), 1e30 * jnp.eye(4)[None])
    assert (found.tolist(), state.skipped) == ([0] * 4, 1)


@pytest.mark.parametrize("replicas", [2, *slow(1, 12)])
def test_a_resize_in_mid_period_changes_no_step(replicas):
    params, grads = problem(6, 1)
    strategy = strategies.adasum(SGD, 2, stacked=STACKED)
    state = fnpar.TrainState.create(params, strategy, mesh=mesh_of(1), replicas=6)
    state, _ = step(state, ({name: x[0] for name, x in grads.items()}, np.ones(6, "f")))
    found = state.resized(replicas).synchronized().params
    assert_moved_as_expected(found, params, grads, [1] * 6, trust=0.04 * 2**0.5)


@pytest.mark.parametrize("trust", [None, False])
def test_without_trust_it_is_the_plain_method(trust):
    def program(strategy):
        return str(jax.make_jaxpr(lambda *args: mapped(strategy, *args))(*problem(2, 1)))

    plain = strategies.local(SGD, fnpar.rules.adasum())
    assert program(strategies.adasum(SGD, trust=trust)).count("\n") == program(plain).count("\n")
    found, _ = mapped(strategies.adasum(SGD, trust=trust), jnp.zeros(4), jnp.eye(4)[None])
    assert found.tolist() == [-1] * 4


def operations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from operations(inner)


@pytest.mark.parametrize("period", [1, 2])
def test_it_adds_no_round(period):
    def rounds(trust):
        params, grads = problem(4, 1)
        strategy = strategies.adasum(SGD, period, trust=trust, stacked=STACKED)
        state = fnpar.TrainState.abstract(params, strategy, mesh=mesh_of(4))
        batch = {name: x[0] for name, x in grads.items()}, np.ones(4, "f")
        names = operations(jax.make_jaxpr(step)(state, batch).jaxpr)
        kinds = "all_", "psum", "pmax", "pmin", "ppermute", "reduce_scatter"
        return collections.Counter(name for name in names if name.startswith(kinds))

    assert rounds(0.04) == rounds(None) != {}


def test_a_run_goes_on_with_the_method_that_it_began_with(tmp_path):
    def fresh(**options):
        strategy = strategies.adasum(SGD, **options)
        return fnpar.TrainState.create(jnp.zeros(4), strategy, mesh=mesh_of(1), replicas=4)

    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(fresh(trust=None))
        state, _ = step(checkpoints.restore(fresh()), (jnp.eye(4), jnp.ones(4)))
    assert state.params.tolist() == [-1] * 4


def test_an_update_without_parameters_is_plain_and_says_so(caplog):
    tx = fnpar.distributed_optimizer(strategies.adasum(SGD), "i")
    update = jax.vmap(lambda grads: tx.update(grads, tx.init(grads))[0], axis_name="i")
    assert update(jnp.eye(2)).tolist() == [[-1, -1]] * 2
    assert "update(grads, state, params)" in caplog.text


@pytest.mark.parametrize("trust", [0, -1.0, np.nan, np.inf, True, "0.04"])
def test_other_values_of_trust_are_refused(trust):
    with pytest.raises(fnpar.UsageError, match=r"trust=.* must be a finite number above 0"):
        strategies.adasum(SGD, trust=trust)


def test_a_sharp_fall_of_the_gradients_never_turns_the_step_round():
    scales, start = np.float32([1, 1, 1, 1, 0.5, 0.1, 0.1, 0.001]), np.full(4, 100, np.float32)
    grads = scales[:, None, None] * np.eye(4, dtype=np.float32)
    optimizer = fnpar.distributed_optimizer(strategies.adasum(SGD), "i")

    def replica(grads):
        def step(state, grad):
            return optimizer.update(grad, state, start)[::-1]

        return jax.lax.scan(step, optimizer.init(start), grads)[1]

    steps = jax.vmap(replica, 1, axis_name="i")(grads)[0]
    assert (steps <= -0.499 * scales[:, None]).all()  # One replica's step is half of Adasum's.
    expected = reference.safeguarded(start, -grads, np.ones(4)) - start
    np.testing.assert_allclose(steps.sum(0), expected, rtol=1e-4)


@pytest.mark.parametrize("is_cpu", [True, *slow(False)])
def test_leaves_of_one_shape_keep_their_own_factors(is_cpu, monkeypatch):
    monkeypatch.setattr(_stacks, "on_cpu", lambda: is_cpu)
    rng = np.random.default_rng(0)
    shapes, sizes = [(3,), (2, 2), (3,), (), (2, 2), (), (3,)], [0, 1e3, 40, 0, 30, 1e3, 1e3]
    shapes, sizes = [*shapes, (3,), (3,)], [*sizes, 20, 60]  # More than are cut out one by one.
    params = [np.float32(n * rng.normal(size=s)) for s, n in zip(shapes, sizes, strict=True)]
    grads = [np.float32(rng.normal(0.3, 1, (SYNCS, 3, *shape))) for shape in shapes]
    found, _ = mapped(strategies.adasum(SGD), params, grads)
    for end, start, moves in zip(found, params, grads, strict=True):
        np.testing.assert_allclose(end, reference.safeguarded(start, -moves, [1] * 3), 2e-6, 2e-4)


def test_a_large_leaf_keeps_its_average_in_half_the_memory():
    start, rng = np.full(2**20, 100, "f"), np.random.default_rng(0)
    grads = rng.standard_normal((2, 2**20), "f") + rng.standard_normal((3, 2, 2**20), "f") / 2
    found, state = mapped(strategies.adasum(SGD), start, grads)
    assert state.strategy.rule.recent.dtype == jnp.bfloat16
    expected = reference.safeguarded(start, -grads, [1, 1])
    assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected - start)


def test_the_lead_begins_anew_for_replaced_leaves_and_after_a_lone_replica():
    params = {"kept": np.full(4, 1e3, "f"), "new": np.full(4, 1e3, "f")}
    batch = dict.fromkeys(params, np.eye(4, dtype="f")), np.ones(4, "f")

    def after_a_step(state):
        before = jax.device_get(state.params)
        grads = jax.tree.map(lambda x: 2 * x, batch[0])
        after = step(state, (grads, batch[1]))[0].params
        return [float(before[name][0] - after[name][0]) for name in params]

    def started():
        state = fnpar.TrainState.create(params, strategies.adasum(SGD), mesh=mesh_of(1), replicas=4)
        return step(state, batch)[0]

    state = started()
    assert after_a_step(state.replace(params=state.params | {"new": params["new"]})) == [5, 2]
    assert after_a_step(started().resized(1).resized(4)) == [2, 2]
    assert after_a_step(started().resized(2).resized(4)) == [5, 5]
