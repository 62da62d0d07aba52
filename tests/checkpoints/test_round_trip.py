"""What is saved comes back, bit for bit, in the template's form."""

import asyncio
import collections
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.core import freeze
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.checkpoints import arrays
from tests.checkpoints.support import (
    PARAMS,
    SGD,
    STRATEGY,
    assert_same_form,
    filled,
    names,
    python,
    restore,
    save,
    state_at,
    template,
    usual,
)
from tests.replicas import assert_same_bits, mesh_of


def test_a_resumed_run_has_the_same_bits_and_compiles_once(tmp_path):
    traces = []

    @fnpar.parallelize
    def step(state, batch):
        traces.append(None)
        noisy = batch + jax.random.normal(state.key, batch.shape)
        grads = jax.grad(lambda p: jnp.mean((noisy @ p["dense"]["kernel"]) ** 2))(state.params)
        return state.apply_gradients(grads), {}

    strategy = fnpar.strategies.adasum(optax.adam(0.1), period=3, kernel="xla")
    batches = np.random.default_rng(0).normal(size=(7, 8, 3)).astype(np.float32)
    first = state = fnpar.TrainState.create(PARAMS, strategy, mesh=mesh_of(2), replicas=4)
    with fnpar.Checkpointer(tmp_path, keep_last=None) as checkpoints:
        assert checkpoints.restore(state) is state
        assert checkpoints.extra is None
        for batch in batches:
            state, _ = step(state, batch)
            checkpoints.save(state)
    assert first.step.is_deleted()

    compilations = []

    def count(event, _, **kwargs):
        compilations.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        resumed = restore(tmp_path, first, step=4)  # In the middle of a period.
        for batch in batches[4:]:
            resumed, _ = step(resumed, batch)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert_same_bits(resumed, state)
    assert (len(traces), compilations) == (1, [])


def test_save_returns_before_writing_and_the_state_may_be_donated(tmp_path, monkeypatch):
    """Orbax is held back until the buffers have been overwritten."""
    donated = threading.Event()
    wait = ocp.type_handlers.ParamInfo.await_path_creation

    async def held(info):
        assert await asyncio.to_thread(donated.wait, 60)
        await wait(info)

    monkeypatch.setattr(ocp.type_handlers.ParamInfo, "await_path_creation", held)
    state = jax.tree.map(jnp.copy, state_at(5))
    extra = {"position": [1]}
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state, extra=extra)
        assert "5" not in names(tmp_path)
        extra["position"].append(2)
        overwrite = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
        jax.block_until_ready(overwrite(overwrite(state)))
        donated.set()
        assert_same_bits(checkpoints.restore(usual()), state_at(5))
        assert checkpoints.extra == {"position": [1]}


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_any_device_count_that_divides_the_replicas(folder, devices):
    restored = restore(folder, template(devices))
    assert_same_bits(restored, state_at(3))
    assert_same_form(restored, template(devices))


def test_only_distinct_shards_are_read_and_a_few_at_a_time(folder, monkeypatch):
    shapes, put = [], jax.device_put
    monkeypatch.setattr(arrays.reading, "_ELEMENTS_AT_ONCE", 200)
    expected, like = state_at(3), template(4)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", lambda x, *to: shapes.append((x.shape, x)) or put(x, *to))
        restored = restore(folder, like)
    assert_same_bits(restored, expected)
    read = collections.Counter(shape for shape, _ in {(s, id(x)) for s, x in shapes})
    assert read[3, 40] == 2  # The kernel and its average step, which four devices hold.
    assert read[1, 3, 40] == 8  # Each replica's two moments.
    assert (4, 3, 40) not in read


@pytest.mark.usefixtures("either_device")
def test_devices_that_got_one_shard_do_not_share_its_memory(tmp_path):
    """The CPU back end borrows host memory that happens to be aligned, as some of these are."""
    state = filled(template(4, 4, [np.ones(64 + i, np.float32) for i in range(24)], SGD), 1)
    save(tmp_path, state)
    grown = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)(
        restore(tmp_path, jax.tree.map(jnp.copy, state), donate=True).params
    )
    for after, before in zip(grown, state.params, strict=True):
        for shard in after.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(before) + 1)


def test_another_layout_of_a_sharded_leaf(tmp_path):
    def sharded(shape, spec):
        mesh = Mesh(np.array(jax.devices()[:4]).reshape(shape), ("data", "model"))
        state = fnpar.TrainState.abstract({"w": np.ones((8, 6), "f")}, SGD, mesh=mesh, replicas=2)
        leaf = state.params["w"].update(sharding=NamedSharding(mesh, spec))
        return dataclasses.replace(state, params={"w": leaf})

    state, other = filled(sharded((2, 2), P(None, "model")), 1), sharded((1, 4), P("model"))
    save(tmp_path, state)
    assert_same_bits(restored := restore(tmp_path, other), state)
    assert_same_form(restored, other)


@pytest.mark.parametrize(
    "mesh",
    [pytest.param(mesh_of(2), marks=pytest.mark.slow), jax.make_mesh((2,), ("data",))],
    ids=["auto", "explicit"],
)
def test_unusual_leaves(tmp_path, monkeypatch, mesh):
    monkeypatch.setattr(arrays.reading, "_has_own_memory", lambda _: True)
    monkeypatch.setattr(arrays.reading, "_LEAST_TO_PARK", 1)
    params = {"half": jnp.ones(5, jnp.bfloat16), "none": jnp.ones((0, 3)), "scalar": jnp.ones(())}
    extras = {
        "key": jax.random.key(0),
        "own keys": fnpar.PerReplica(jax.random.split(jax.random.key(0, impl="rbg"), 3)),
        "others": [np.ones(3, kind) for kind in (bool, np.int8, jnp.float8_e4m3fn, np.complex64)],
    }
    shapes = fnpar.TrainState.abstract(params, STRATEGY, mesh=mesh, replicas=4, extras=extras)
    state = filled(shapes, 1)
    weak = jax.device_put(jnp.full((2,), 1.5), state.step.sharding)
    state = dataclasses.replace(state, model_state={"weak": weak})
    assert weak.weak_type
    save(tmp_path, state)
    first = restore(tmp_path, state)
    for restored in (first, restore(tmp_path, restore(tmp_path, state), donate=True)):
        assert_same_bits(restored, state)
        assert_same_form(restored, state)


def test_host_values_that_replace_has_put_in(tmp_path):
    state = state_at(1).replace(extras={"count": 3, "mean": np.arange(3.0), "own": jnp.ones(2)})
    fnpar.Checkpointer(tmp_path).check(state)
    save(tmp_path, state)
    restored = restore(tmp_path, state.replace(extras=jax.tree.map(lambda x: x * 0, state.extras)))
    assert jax.tree.map(lambda x: x.tolist(), restored.extras) == {
        "count": 3,
        "mean": [0, 1, 2],
        "own": [1, 1],
    }
    assert restored.extras["mean"].sharding == state.step.sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    weight: object
    bias: object = None
    activation: object = dataclasses.field(default=jnp.tanh, metadata={"static": True})


W = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("params", "plain"),
    [
        (lambda: freeze({"params": {"Dense_0": {"w": W}}}), {"params": {"Dense_0": {"w": 0}}}),
        (
            lambda: nnx.state(nnx.Sequential(nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))),
            {"layers": {"0": {"kernel": {"value": 0}}}},
        ),
        (
            lambda: Module([Module(W), Module(W, W)]),
            {"weight": [{"weight": 0, "bias": None}, {"weight": 1, "bias": 2}], "bias": None},
        ),
        (lambda: {"mlp/~/linear": {"w.0": W}}, {"mlp/~/linear": {"w.0": 0}}),
        (lambda: {"a": {"b": W}, "a.b": W}, {"a": {"b": 0}, "a%2Eb": 1}),
        (lambda: W, {"value": 0}),
    ],
    ids=["linen", "nnx", "equinox", "haiku", "clashing", "bare"],
)
def test_kinds_of_params_and_what_plain_orbax_reads(tmp_path, params, plain):
    state = filled(template(params=params(), strategy=SGD), 1)
    save(tmp_path, state)
    assert_same_bits(restored := restore(tmp_path, state), state)
    assert_same_form(restored, state)
    with ocp.StandardCheckpointer() as orbax:
        read = orbax.restore(tmp_path / "1" / "params")
    assert jax.tree.structure(read) == jax.tree.structure(plain)
    leaves = jax.tree.leaves(state.params)
    assert_same_bits(read, [leaves[i] for i in jax.tree.leaves(plain)])


KEYS = st.sampled_from(["a", "b", "0", "a.b", "a/b", ".", "..", "", " ", "%2E", "é", "c/0", "'"])
SHAPES = st.sampled_from([(), (0,), (3,), (2, 3)]).map(lambda shape: np.ones(shape, np.float32))
TREES = st.recursive(
    SHAPES,
    lambda trees: st.lists(trees, max_size=2) | st.dictionaries(KEYS, trees, max_size=3),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(tree=TREES)
def test_any_tree_of_params(tmp_path_factory, tree):
    folder, bare = tmp_path_factory.mktemp("tree"), template(strategy=SGD)
    shapes = jax.tree.map(lambda x: bare.step.update(shape=x.shape, dtype=x.dtype), tree)
    state = filled(dataclasses.replace(bare, params=shapes), 1)
    save(folder, state)
    assert_same_bits(restore(folder, state), state)


def test_parameters_with_awkward_keys(tmp_path):
    leaf = np.ones(3, np.float32)
    tree = {"": leaf, ".": {"..": leaf, " ": [leaf, {}]}, "a/b": leaf, "%2E": leaf, "é'": leaf}
    state = filled(template(params=tree, strategy=SGD), 1)
    save(tmp_path, state)
    assert_same_bits(restore(tmp_path, state), state)


@pytest.mark.slow
def test_the_example_restores_with_orbax_alone_on_other_devices(folder):
    example = python(
        "-X", "importtime", "examples/restore_with_orbax.py", folder / "3", "--devices", 5
    )
    output, imports = example.communicate(timeout=240)
    assert example.returncode == 0, imports
    assert " fnpar" not in imports
    total = np.asarray(state_at(3).params["dense"]["kernel"]).sum()
    assert f"['dense']['kernel']: float32[3, 40] on 5 devices, sum {total:.4g}" in output


@pytest.mark.parametrize(
    "rule",
    [
        fnpar.rules.top_k(0.9, min_size=8),
        pytest.param(fnpar.rules.one_bit(min_size=8), marks=pytest.mark.slow),
    ],
)
def test_residuals_follow_their_parameters_when_fields_are_reordered(tmp_path, rule):
    strategy = fnpar.strategies.synchronous(optax.sgd(0.1), rule)
    zeros, x = np.zeros((8, 8), np.float32), np.random.default_rng(0).normal(size=(2, 8, 8))

    def create(fields):
        params = collections.namedtuple("Params", fields)(a=zeros, b=zeros)
        return fnpar.TrainState.create(
            params, strategy, mesh=Mesh(jax.devices()[:1], "data"), replicas=2
        )

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients(state.params._replace(a=x[0], b=-100 * x[0])), {}

    state, _ = step(create("a b"), x)
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
    reordered = restore(tmp_path, create("b a"))
    got, expected = step(reordered, x)[0].params, step(state, x)[0].params
    np.testing.assert_allclose([got.a, got.b], [expected.a, expected.b], rtol=1e-6)


def test_a_tree_of_states(tmp_path):
    gan = {"generator": state_at(2), "critics": [filled(template(2, 2, W, SGD), 6)]}
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(gan)
        assert checkpoints.steps() == [6]
        with pytest.raises(fnpar.UsageError, match="highest of their steps"):
            checkpoints.save({**gan, "generator": state_at(3)})
        assert_same_bits(checkpoints.restore(gan), gan)
        params = checkpoints.restore_params({"generator": PARAMS, "critics": [W]})
        assert_same_bits(params, [gan["critics"][0].params, gan["generator"].params])
        with pytest.raises(fnpar.UsageError, match=r"at \['critics'\]\[0\].* is one TrainState"):
            checkpoints.restore(usual())


def test_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        save(tmp_path, state_at(1))
        return restore(tmp_path)

    assert_same_bits(asyncio.run(cell()), state_at(1))
