"""`distributed_optimizer` in a `shard_map` that also splits the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import rules, strategies
from tests import reference
from tests.sweeps import slow

SGD, ADAM = optax.sgd(1.0), optax.adam(0.1)
SHAPES = {"whole": (5,), "split": (3, 4), "stack": (4, 6)}
SPECS = {"whole": P(), "split": P(None, "model"), "stack": P("model")}
STACKED = {"whole": False, "split": True, "stack": True}
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), SGD)


def gradients(replicas, shapes=SHAPES):
    """Of three steps, and far from orthogonal."""
    rng = np.random.default_rng(0)
    return {k: rng.normal(0.5, 1, (replicas, 3, *s)).astype("f") for k, s in shapes.items()}


def run(strategy, grads, ways=2, *, checked=False, stated=True, specs=SPECS):
    """The parameters, and the state, which passes through its specs after every step."""
    replicas = len(grads["split"])
    devices = np.array(jax.devices()[: replicas * ways]).reshape(replicas, ways)
    tx = fnpar.distributed_optimizer(strategy, "data", param_specs=specs if stated else None)
    params = {name: np.ones(x.shape[2:], x.dtype) for name, x in grads.items()}
    held = fnpar.state_specs(jax.eval_shape(tx.init, params), "data", param_specs=specs)
    options = {"mesh": Mesh(devices, ("data", "model")), "check_vma": checked}

    def step(params, state, grads):
        grads, weight = jax.tree.map(lambda x: x[0], grads), 1.0 + lax.axis_index("data")
        updates, state = tx.update(grads, state, params, weight=weight)
        return optax.apply_updates(params, updates), state

    own = {name: P("data", *spec) for name, spec in specs.items()}
    step = jax.shard_map(step, in_specs=(specs, held, own), out_specs=(specs, held), **options)
    state = jax.jit(jax.shard_map(tx.init, in_specs=(specs,), out_specs=held, **options))(params)
    step = jax.jit(step)
    for i in range(3):
        now = {name: x[:, i] for name, x in grads.items()}
        params, state = jax.device_get(step(params, jax.device_get(state), now))
    return params, state


def assert_close(a, b, tolerance=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), a, b)


@pytest.mark.parametrize(
    ("replicas", "checked", "stated", "kernel", "width"),
    [
        (2, True, False, "auto", 4),
        *slow((3, False, False, "auto", 4), (4, True, True, "xla", 4), (2, False, True, "xla", 4)),
        *slow((2, True, False, "auto", 6000), (4, False, False, "auto", 6000)),
    ],
)
def test_adasum_is_that_of_whole_leaves_and_all_parts_skip(
    replicas, checked, stated, kernel, width
):
    grads = gradients(replicas, SHAPES | {"split": (3, width)})
    grads["split"][1, 1, 0, 0] = np.nan
    strategy = strategies.adasum(SGD, trust=None, kernel=kernel)
    params, state = run(strategy, grads, checked=checked, stated=stated)
    weights = 1.0 + np.arange(replicas)
    for name, x in grads.items():
        moves = [reference.weighted_adasum(x[:, i], weights) for i in (0, 2)]
        assert_close(params[name], 1 - sum(moves))
    assert state.skipped == 1


def median(tree, state, *, axis_name, weight=None):
    gathered = fnpar.collectives.all_gather(tree, axis_name)
    return jax.tree.map(lambda x: jnp.sort(x, 0)[len(x) // 2], gathered), state


def by_hand(grads, state, params=None):
    """Normalizes one leaf, and knows that it is split."""
    norm = jnp.sqrt(lax.psum(jnp.sum(grads["split"] ** 2), "model"))
    return grads | {"split": grads["split"] / norm}, state


ALIKE = {
    "stacked": strategies.adasum(ADAM, stacked=STACKED),
    "adascale": strategies.adascale(SGD, smoothing=0.5),
    "mean": strategies.mean(optax.apply_if_finite(ADAM, 2)),
    "synchronous": strategies.synchronous(ADAM, rules.adasum(group_size=2)),
    "outer": strategies.adasum(SGD, outer=optax.sgd(0.5, 0.9)),
    "nonnegative": strategies.adasum(optax.chain(SGD, optax.keep_params_nonnegative())),
    "whole leaves clipped": strategies.adasum(
        optax.partition({0: CLIPPED, 1: SGD}, {"whole": 0, "split": 1, "stack": 1})
    ),
    "dgc": strategies.dgc(0.1, 0.9, 0.75, clip_norm=1.0, min_size=0, stacked=STACKED),
    "top_k": strategies.local(
        SGD, rules.top_k(0.5, chunk=9, bits=2, combine="adasum", min_size=0, stacked=STACKED)
    ),
    "own rule": strategies.synchronous(SGD, rules.Rule(name="median", combine=median)),
    "own psum": strategies.mean(optax.GradientTransformation(lambda _: (), by_hand)),
}


@pytest.mark.parametrize(
    ("name", "checked"),
    [
        ("stacked", False),
        ("adascale", True),
        *slow(("stacked", True), ("adascale", False)),
        *slow(*((name, checked) for name in list(ALIKE)[2:] for checked in (False, True))),
    ],
)
def test_the_split_changes_neither_the_parameters_nor_the_state(name, checked):
    grads = gradients(4 if name == "synchronous" else 2)
    grads["stack"][0, 1, -1, -1] = np.inf
    assert_close(*(run(ALIKE[name], grads, ways, checked=checked) for ways in (2, 1)))


LARGER = {"whole": (20, 6), "split": (24, 14), "rows": (40, 12), "stack": (2, 16, 10)}
SMALL = {"min_size": 0, "stacked": {name: name == "stack" for name in LARGER}}
COMPRESSED = {
    "power_sgd": rules.power_sgd(2, **SMALL),
    "one_bit": rules.one_bit(combine="adasum", warmup_steps=1, **SMALL),
    "int8": rules.mean(wire="int8", **SMALL),
    "two_level": rules.two_level(rules.mean(), rules.one_bit(**SMALL), group_size=2),
}


@pytest.mark.parametrize(
    ("name", "checked"),
    [("power_sgd", True), *slow(("one_bit", True), ("int8", True), ("two_level", False))],
)
def test_the_split_changes_nothing_for_a_compressor(name, checked):
    strategy, specs = strategies.synchronous(SGD, COMPRESSED[name]), SPECS | {"rows": P("model")}
    grads = gradients(4, LARGER | {"split": (24, 12)} if name == "two_level" else LARGER)
    grads["rows"][0, 0, -1, -1] = np.inf
    runs = (run(strategy, grads, ways, checked=checked, specs=specs) for ways in (2, 1))
    assert_close(*runs, 2e-4)


@pytest.mark.parametrize(
    ("strategy", "stated", "message"),
    [
        (strategies.mean(CLIPPED), True, r"reduce_sum .* along 'model'.* axis_names=\{'data'\}"),
        (strategies.adasum(optax.lamb(0.1)), False, "reduce_sum .* param_specs="),
        (strategies.mean(optax.noisy_sgd(0.1, key=0)), True, "random_bits"),
        (strategies.power_sgd(SGD), False, "compressor .* must know more .* param_specs="),
        (ALIKE["stacked"], False, "must know more .* param_specs="),
        (ALIKE["adascale"], False, "must know more .* param_specs="),
    ],
)
def test_what_would_depend_on_the_mesh_is_refused(strategy, stated, message):
    with pytest.raises(fnpar.UsageError, match=message):
        run(strategy, gradients(2), stated=stated)


def update_of(tx, grads, **options):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    step = jax.shard_map(lambda g: tx.update(g[0], tx.init(g[0]))[0], mesh=mesh, **options)
    return jax.jit(step)(jax.device_put(grads, jax.NamedSharding(mesh, P("data", "model"))))


def test_the_remedy_gives_the_whole_norm():
    tx = fnpar.distributed_optimizer(strategies.mean(CLIPPED), "data")
    options = {"in_specs": P("data"), "out_specs": P(), "axis_names": {"data"}}
    assert_close(update_of(tx, np.float32([[3, 4], [3, 4]]), **options), np.array([-0.6, -0.8]))


def test_separate_models_are_left_apart():
    tx = fnpar.distributed_optimizer(strategies.adasum(CLIPPED), "data", param_specs=P())
    grads = np.float32([[np.nan, 1, 3, 0], [1, 1, 0, 4]])
    found = update_of(tx, grads, in_specs=P("data", "model"), out_specs=P("model"))
    assert_close(found, np.array([0, 0, -1, -1]))


@pytest.mark.parametrize(
    ("specs", "message"),
    [(P("data"), "other than the replicas'"), ({"w": P()}, "a prefix"), ("model", "not a Partit")],
)
def test_specs_that_do_not_fit_are_refused(specs, message):
    tx = fnpar.distributed_optimizer(strategies.mean(SGD), "data", param_specs=specs)
    with pytest.raises(fnpar.UsageError, match=message):
        update_of(tx, np.ones((2, 2), "f"), in_specs=P("data", "model"), out_specs=P("model"))
