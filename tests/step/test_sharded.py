"""Replicas that span several devices."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import strategies
from fnpar.step.cost import exchange_cost
from tests import hlo
from tests.replicas import assert_close, assert_copies_agree, assert_same_bits
from tests.sweeps import slow

SHAPES = {"up": (48, 160), "bias": (160,), "down": (160, 48), "gain": (48,)}
TENSOR = {"up": P(None, "model"), "bias": P("model"), "down": P("model", None), "gain": None}
FULLY = fnpar.fully_sharded("model")
OPTIMIZERS = {
    "sgd": optax.sgd(0.1, 0.9),
    "lamb": optax.chain(optax.clip_by_global_norm(0.3), optax.lamb(0.02, eps=1e-4)),
}


def grid(*shape, names=("data", "model"), kind=AxisType.Auto):
    return jax.make_mesh(
        shape, names, (kind,) * len(shape), devices=jax.devices()[: math.prod(shape)]
    )


def init(key):
    keys = jax.random.split(key, len(SHAPES))
    return {
        n: 0.1 * jax.random.normal(k, s) for k, (n, s) in zip(keys, SHAPES.items(), strict=True)
    }


def loss_fn(params, x, key):
    hidden = jnp.tanh(x @ params["up"] + params["bias"]) * jax.random.bernoulli(key, 0.9, (160,))
    return jnp.mean((hidden @ params["down"] * (1 + params["gain"]) - x[:, ::-1]) ** 2)


@fnpar.parallelize
def train_step(state, x):
    loss, grads = jax.value_and_grad(loss_fn)(state.params, x, state.key)
    return state.apply_gradients(grads, weight=1 + jnp.sum(x[:, 0] > 0)), {"loss": loss}


def batch_at(step):
    return np.random.default_rng(step).normal(size=(32, 48)).astype(np.float32)


def create(strategy, mesh, specs=None, replicas=8, **options):
    options |= {"mesh": mesh, "replicas": replicas, "param_specs": specs}
    return fnpar.TrainState.create(init, strategy, **options)


def train(state, stop):
    for step in range(int(state.step), stop):
        state, _ = train_step(state, batch_at(step))
    return state


@functools.cache
def strategy_of(name, optimizer):
    return getattr(strategies, name)(OPTIMIZERS[optimizer])


@functools.cache
def unsharded(name, optimizer):
    return jax.device_get(train(create(strategy_of(name, optimizer), grid(1, 1)), 20).params)


LAYOUTS = {"8x1": ((8, 1), TENSOR), "4x2": ((4, 2), TENSOR), "2x4": ((2, 4), FULLY)}
EVERY = itertools.product(LAYOUTS, ["mean", "adasum"], OPTIMIZERS)
QUICK = [("4x2", "adasum", "lamb"), ("2x4", "mean", "lamb")]


@pytest.mark.parametrize(
    ("layout", "name", "optimizer"), [*QUICK, *slow(*(x for x in EVERY if x not in QUICK))]
)
def test_twenty_steps_match_the_unsharded_run(layout, name, optimizer):
    shape, specs = LAYOUTS[layout]
    state = train(create(strategy_of(name, optimizer), grid(*shape), specs), 20)
    assert_close(state.params, unsharded(name, optimizer), 1e-4)
    assert_copies_agree(state)
    assert state.params["up"].sharding.spec == P(None, "model")


def test_three_axes_explicit_types_and_a_mesh_in_context():
    mesh = grid(2, 2, 2, names=("fsdp", "data", "model"), kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        state = create(strategy_of("adasum", "sgd"), mesh, fnpar.fully_sharded("fsdp", TENSOR))
        state = train(state, 20)
    assert state.params["up"].addressable_shards[0].data.size == 48 * 160 // 4
    assert_close(state.params, unsharded("adasum", "sgd"), 1e-4)


@pytest.mark.parametrize(
    "strategy",
    [
        *slow((strategies.diloco(optax.adam(0.01, eps=1e-4), 3, rule=fnpar.rules.adasum()),)),
        strategies.adasum(optax.lars(0.5), group_size=2, kernel="xla"),
    ],
    ids=["diloco", "grouped"],
)
def test_other_strategies(strategy):
    layouts = [(grid(1, 1), None), (grid(2, 2), TENSOR)]
    plain, split = (train(create(strategy, *x, replicas=4), 7).synchronized() for x in layouts)
    assert_close(split.params, plain.params, 1e-4)
    assert split.params["down"].addressable_shards[0].data.shape == (80, 48)


@pytest.mark.parametrize(
    "strategy", [strategies.mean(optax.adam(1)), strategies.diloco(optax.adam(1), 2)]
)
@pytest.mark.parametrize("specs", [*slow(TENSOR), FULLY], ids=["tensor", "fully"])
def test_each_device_holds_its_share(strategy, specs):
    state = train(create(strategy, grid(2, 4), specs, replicas=2), 1)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    copies = 3 if strategy.period == 1 else 5
    assert held <= 1.15 * copies * 4 * sum(map(math.prod, SHAPES.values())) / 4


@pytest.mark.parametrize("name", ["mean", "adasum"])
@pytest.mark.parametrize("shape", [(2, 4), (4, 2)])
def test_the_exchange_gathers_no_leaf(name, shape):
    params = {
        "a": jax.ShapeDtypeStruct((512, 512), "f4"),
        "b": jax.ShapeDtypeStruct((256, 1024), "bfloat16"),
    }
    specs = {"a": P("model"), "b": P(None, "model")}
    strategy = strategy_of(name, "lamb")
    state = fnpar.TrainState.abstract(params, strategy, mesh=grid(*shape), param_specs=specs)

    @fnpar.parallelize
    def exchange(state, x):
        return state.apply_gradients(
            jax.tree.map(lambda p: p * x[0].astype(p.dtype), state.params)
        ), {}

    text = exchange.lower(state, np.ones(shape[0], np.float32)).compile().as_text()
    shard_bytes = (512 * 512 * 4 + 256 * 1024 * 2) / shape[1]
    assert max(size for _, size, _ in hlo.collectives(text)) <= shard_bytes
    all_reduce = 2 * (shape[0] - 1) / shape[0] * shard_bytes
    assert hlo.bytes_sent(text) <= 1.02 * all_reduce
    assert exchange_cost(state).bytes == pytest.approx(all_reduce, rel=0.02)
    assert ("fnpar_gram" in text) == (name == "adasum")


def test_initialization_never_builds_a_whole_leaf(caplog):
    def large(key):
        return jax.random.normal(key, (1024, 1024))

    made = []

    def record(params):
        jax.debug.inspect_array_sharding(params, callback=made.append)
        return ()

    strategy = strategies.mean(optax.GradientTransformation(record, None))
    state = fnpar.TrainState.create(large, strategy, mesh=grid(2, 4), param_specs=FULLY)
    assert state.params.addressable_shards[0].data.size == 1024 * 1024 // 4
    assert made
    assert all(math.prod(s.shard_shape((1024, 1024))) == 1024 * 1024 // 4 for s in made)


def test_a_checkpoint_moves_between_all_layouts(tmp_path):
    strategy = strategy_of("adasum", "lamb")
    layouts = [(grid(4, 2), TENSOR), (grid(2, 4), FULLY), (grid(8, 1), TENSOR), (grid(1, 1), None)]
    state = train(create(strategy, *layouts[0]), 4)
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        for mesh, specs in [*layouts[1:], layouts[0]]:
            checkpoints.save(state)
            options = {"mesh": mesh, "replicas": 8, "param_specs": specs}
            restored = checkpoints.restore(fnpar.TrainState.abstract(init, strategy, **options))
            assert_same_bits(restored, state)
            state = train(restored, int(state.step) + 4)
    assert_close(state.params, unsharded("adasum", "lamb"), 1e-4)


def test_frozen_weights_stay_sharded_in_extras_beside_a_compressor():
    mesh, frozen = grid(2, 4), jax.device_get(init(jax.random.key(0)))

    @fnpar.parallelize
    def step(state, x):
        def loss(adapter):
            return loss_fn(state.extras | {"up": state.extras["up"] + adapter}, x, state.key)

        return state.apply_gradients(jax.grad(loss)(state.params)), {}

    def run(mesh, extras, **options):
        strategy = strategies.power_sgd(optax.sgd(0.1))
        adapter = np.zeros(SHAPES["up"], np.float32)
        options |= {"mesh": mesh, "replicas": 2, "extras": extras}
        return step(fnpar.TrainState.create(adapter, strategy, **options), batch_at(0))[0]

    placed = frozen | {"down": jax.device_put(frozen["down"], NamedSharding(mesh, P("model")))}
    expected = run(grid(1, 1), frozen).params
    for state in (run(mesh, frozen, extras_specs=FULLY), run(mesh, placed)):
        assert state.extras["down"].addressable_shards[0].data.shape == (40, 48)
        assert_close(state.params, expected, 1e-4)


def test_flax_annotations_and_an_average_that_follows_them():
    def layer(key):
        initializer = nnx.with_partitioning(
            nnx.initializers.normal(), (None, "model"), eager_sharding=False
        )
        return nnx.state(nnx.Linear(4, 8, kernel_init=initializer, rngs=nnx.Rngs(key)))

    params = layer(0)
    options = {"param_specs": nnx.get_partition_spec(params), "extras": {"ema": params}}
    state = fnpar.TrainState.create(
        layer, strategies.mean(optax.adam(1)), mesh=grid(2, 2), **options
    )
    for tree in (state.params, state.extras["ema"], state.strategy_state.optimizer[0].nu):
        assert [x.sharding.spec for x in jax.tree.leaves(tree)] == [P(), P(None, "model")]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (TENSOR | {"up": P("data")}, r"params\['up'\] names the axis 'data'"),
        (fnpar.fully_sharded("fsdp"), r"'fsdp'.*\['model'\]"),
        (TENSOR | {"gain": P(None, "model")}, "more entries"),
        (P("model"), r"\['bias'\] has shape \(160,\).*multiple of 3"),
        ({"up": None}, r"no PartitionSpec for \['bias'\]"),
        (dict.fromkeys(SHAPES) | {"upp": P("model")}, r"\['upp'\], which is not in params"),
    ],
)
def test_mistakes(specs, message):
    with pytest.raises(fnpar.UsageError, match=message):
        create(strategy_of("mean", "sgd"), grid(2, 3 if isinstance(specs, P) else 2), specs)
