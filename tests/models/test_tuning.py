"""Adapters and frozen weights, in Python and from a config."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import fnpar
from fnpar import UsageError, models
from fnpar.experiments.building import build_strategy, variables
from fnpar.step import exchange_cost
from tests.models.llama_files import RECORDINGS, apply, assert_recorded_logits, recorded
from tests.models.test_from_configs import IMAGES, TEXT, start, task_of
from tests.replicas import mesh_of

QWEN2 = str(RECORDINGS / "qwen2")


def names(state):
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)}


def randomized(model):
    random = np.random.default_rng(0)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    params = jax.tree.map(lambda x: np.float32(random.normal(0, 0.3, x.shape)), params)
    return nnx.merge(graph, params, rest)


def test_adapters_start_as_no_change_and_merge_by_the_papers_formula():
    base = models.llama(weights=QWEN2)
    model = models.add_adapters(
        base, rank=2, alpha=6, targets=["query", "mlp_*"], also_train=["norm"]
    )
    trained = {f"blocks.{x}.{y}" for x in ("query", "mlp_in", "mlp_out") for y in ("down", "up")}
    assert names(nnx.state(model, nnx.Param)) == trained | {"norm.scale"}
    assert not nnx.state(base, models.Frozen)
    assert_recorded_logits(model, "qwen2")

    model, tokens = randomized(model), recorded("qwen2")["tokens"]
    merged, query = models.merge_adapters(model), model.blocks.query
    wanted = base.blocks.query.kernel[...] + 3 * np.float64(query.down[...]) @ query.up[...]
    np.testing.assert_allclose(merged.blocks.query.kernel[...], wanted, atol=1e-6)
    np.testing.assert_array_equal(query.base.kernel[...], base.blocks.query.kernel[...])
    assert names(nnx.state(merged)) == names(nnx.state(base))
    np.testing.assert_allclose(apply(merged, tokens), apply(model, tokens), atol=1e-4)


class Attentive(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.dense = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.dense(self.attention(x))


def test_the_dense_layers_of_flax_take_adapters():
    shapes = jax.eval_shape(lambda: Attentive(nnx.Rngs(0)))
    model = randomized(jax.jit(lambda x: models.add_adapters(x, rank=2))(randomized(shapes)))
    assert len(names(nnx.state(model, nnx.Param))) == 2 * 5
    x = np.float32(np.random.default_rng(0).normal(size=(2, 5, 4)))
    ours, merged = jax.jit(lambda model: (model(x), models.merge_adapters(model)(x)))(model)
    np.testing.assert_allclose(merged, ours, atol=1e-5)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lora": {"targets": ["q_proj"]}}, r"\[lora\] .* no dense layer. .* blocks.query"),
        ({"lora": {"targets": []}}, "Nothing can be adapted"),
        ({"lora": {"also_train": ["head"]}}, "'head' matches no parameter"),
        ({"lora": {"rank": 0}}, "lora.rank is 0"),
        ({"freeze": {"parameters": ["token"]}}, r"\[freeze\] .* 'token' matches no parameter"),
        ({"freeze": {"parameters": ["*"]}}, "Every parameter is frozen"),
        ({"freeze": {"parameters": "tokens"}}, "freeze.parameters .* list"),
    ],
)
def test_mistakes(sections, message):
    with pytest.raises(UsageError, match=message):
        task_of("llama", TEXT, sections, weights=QWEN2)


def test_frozen_weights_get_no_gradient_optimizer_state_or_exchange():
    sections = {"lora": {"rank": 1}, "precision": {"compute": "bfloat16"}, "mesh": {"model": 2}}
    task = task_of("llama", TEXT, sections, layers=3, width=256, heads=2, mlp_width=384)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    state = task.abstract_state(fnpar.strategies.adasum(optax.adam(1)), mesh, 2)
    kernel = state.extras["blocks"]["gate"]["base"]["kernel"].get_value()
    assert (kernel.dtype, kernel.sharding.shard_shape(kernel.shape)) == ("bfloat16", (3, 256, 192))
    adapters = sum(x.size for x in jax.tree.leaves(state.params))
    assert adapters == 3 * (4 * 512 + 3 * 640)
    assert (
        sum(x.size for x in jax.tree.leaves(state.strategy_state)) < (2 * 2 + 1) * adapters + 1000
    )
    assert exchange_cost(state).bytes < 1.1 * 4 * adapters
    text = fnpar.parallelize(task.train_step).lower(state, TEXT).as_text()
    products = [x.rpartition("->")[2] for x in text.splitlines() if "dot_general" in x]
    assert len(products) > 20
    assert not [x for x in products if any(y in x for y in ("256x384x", "384x256x", "256x256x"))]


def test_a_config_freezes_by_pattern_and_the_rest_learns_as_by_hand():
    task = task_of("mlp", IMAGES, {"freeze": {"parameters": ["layers.0", "1.bias"]}}, hidden=[4])
    state = start(task, mesh_of(1))
    assert names(state.params) == {"layers.1.kernel"}
    before = jax.device_get(variables(state))
    batch = jax.tree.map(lambda x: np.concatenate([x[:4], x[:4]]), IMAGES)
    state, _ = fnpar.parallelize(task.train_step)(state, batch)
    jax.tree.map(np.testing.assert_array_equal, state.extras, before[1])

    first, second = nnx.to_pure_dict(nnx.merge_state(*before))["layers"].values()
    hidden = np.maximum(IMAGES["inputs"][:4].reshape(4, -1) @ first["kernel"] + first["bias"], 0)
    chances = np.exp(hidden @ second["kernel"] + second["bias"])
    errors = chances / chances.sum(1, keepdims=True) - np.eye(2)[IMAGES["labels"][:4]]
    wanted = second["kernel"] - 0.1 * hidden.T @ errors / 4
    np.testing.assert_allclose(state.params["layers"][1]["kernel"][...], wanted, atol=1e-6)


def test_a_config_gives_muon_each_layers_matrices():
    optimizer = {"optimizer": {"name": "muon", "learning_rate": 0.1}, "schedule": {"steps": 1}}
    task = task_of("llama", TEXT, optimizer, weights=QWEN2)
    state = task.abstract_state(build_strategy(task._config), mesh_of(1), 1)
    moments = state.strategy_state.optimizer
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(moments)]
    assert {"'muon'" in x for x in paths if "kernel" in x} == {True}
    assert {"'muon'" in x for x in paths if "bias" in x or ("scale" in x and "blocks" in x)} == {
        False
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sections", "axes", "remat"),
    [
        ({}, {"fsdp": 2, "model": 2}, True),
        ({}, {"model": 2}, False),
        ({"lora": {"also_train": ["*norm"]}}, {"fsdp": 2, "model": 2}, False),
    ],
)
def test_a_split_llama_learns_what_a_whole_one_does(sections, axes, remat, monkeypatch):
    """With `remat`, attention is also split by hand as it is for cuDNN, with XLA's in its place."""
    attention = jax.nn.dot_product_attention
    monkeypatch.setattr("fnpar.models._attention._is_for_cuda", lambda _: True)
    monkeypatch.setattr("fnpar.models._attention._obstacle", lambda *_: None)
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *x, **y: attention(*x, **y | {"implementation": "xla"}),
    )

    def trained(mesh, sections, remat):
        task = task_of(
            "llama",
            TEXT,
            sections,
            weights=QWEN2,
            remat=remat,
            attention="cudnn" if remat else "xla",
        )
        state, step = start(task, mesh), fnpar.parallelize(task.train_step)
        for _ in range(3):
            state, _ = step(state, TEXT)
        return jax.device_get(state.params)

    sizes = {"data": 2, "fsdp": 1, "model": 1} | axes
    devices = np.reshape(jax.devices()[: 2 ** (1 + len(axes))], list(sizes.values()))
    mesh = jax.sharding.Mesh(devices, tuple(sizes))
    split, whole = (
        trained(mesh, sections | {"mesh": axes}, remat),
        trained(mesh_of(1), sections, False),
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), split, whole)
