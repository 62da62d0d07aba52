"""Models as `fnpar train` and `fnpar export` use them."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import fnpar
from fnpar.experiments.building import Task
from fnpar.experiments.config import parse_config
from fnpar.models._resnet import ResNet
from tests.models import gpt2_files
from tests.replicas import mesh_of

RANDOM = np.random.default_rng(0)
IMAGES = {"inputs": np.float32(RANDOM.normal(size=(8, 8, 8, 1))), "labels": np.arange(8) % 2}
ROWS = RANDOM.integers(256, size=(4, 9))
TEXT = {"inputs": ROWS[:, :-1], "labels": ROWS[:, 1:]}
ADASUM = fnpar.strategies.adasum(optax.sgd(0.1))


def task_of(name, batch, sections=None, **arguments):
    tables = {
        "data": {"name": "unused", "batch_size_per_replica": 2},
        "model": {"name": name if hasattr(fnpar.models, name) else f"{__name__}:{name}"}
        | arguments,
        "optimizer": {"name": "sgd", "learning_rate": 0.1},
        "strategy": {"name": "adasum"},
        "run": {"steps": 1},
    }
    description = {"classes": 256 if batch is TEXT else 2}
    for part in ("input", "label"):
        array = batch[f"{part}s"]
        description |= {f"{part}_shape": array.shape[1:], f"{part}_dtype": array.dtype.name}
    return Task(parse_config(tables | (sections or {})), description)


def start(task, mesh):
    return task.initial_state(task.abstract_state(ADASUM, mesh, 2), seed=0)


def short_resnet(input_shape, classes, rngs):
    """The stem, one block and the head, with less to compile."""
    options = {"depths": (1,), "bottleneck": False, "stem": "imagenet", "scope": "synchronized"}
    return ResNet(input_shape, classes, width=4, rngs=rngs, **options)


class Normalized(linen.Module):
    classes: int
    deterministic: bool = True

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        x = linen.Dropout(0.5, deterministic=self.deterministic)(x.reshape(x.shape[0], -1))
        initialize = linen.with_partitioning(linen.initializers.ones, ("model", None))
        return linen.Dense(self.classes, kernel_init=initialize)(x)


class Demanding(linen.Module):
    def __call__(self, x, mode):
        return x


def fickle(classes, load_weights):
    dense = nnx.Linear(64, classes, use_bias=load_weights, rngs=nnx.Rngs(0))
    return nnx.Sequential(lambda x: x.reshape(-1, 64), dense)


@pytest.mark.parametrize(
    ("name", "batch", "arguments"),
    [
        ("mlp", IMAGES, {"batch_norm": "synchronized"}),
        ("lenet", IMAGES, {}),
        ("short_resnet", IMAGES, {}),
        ("Normalized", IMAGES, {}),
        ("transformer", TEXT, {"layers": 1, "width": 8, "heads": 2, "dropout": 0.1, "remat": True}),
        ("llama", TEXT, {"layers": 1, "width": 8, "heads": 2, "kv_heads": 1}),
    ],
)
def test_an_export_takes_any_batch_size(name, batch, arguments):
    task, inputs = task_of(name, batch, **arguments), batch["inputs"]
    values = jax.tree.map(lambda x: RANDOM.uniform(0, 0.2, x.shape).astype(x.dtype), task.shapes)
    forward = jax.jit(lambda inputs: task.forward(*values, inputs))
    shape = (*jax.export.symbolic_shape("batch"), *inputs.shape[1:])
    exported = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))(
        jax.ShapeDtypeStruct(shape, jax.typeof(inputs).dtype)
    )
    np.testing.assert_allclose(exported.call(inputs[:3]), forward(inputs)[:3], 1e-5, 1e-6)


@pytest.mark.slow
def test_a_resnet_learns_in_bfloat16():
    task = task_of("short_resnet", IMAGES, {"precision": {"compute": "bfloat16"}})
    state, step, losses = start(task, mesh_of(1)), fnpar.parallelize(task.train_step), []
    for _ in range(40):
        state, metrics = step(state, IMAGES)
        losses.append(metrics["loss"])
    assert losses[-1] < losses[0] / 2
    assert all(np.any(x % 1) for x in jax.tree.leaves(jax.device_get(state.model_state)))


def test_gpt2_is_split_over_the_mesh_and_needs_no_weights_for_its_shapes(tmp_path):
    (gpt2_files.write(tmp_path) / "model.safetensors").unlink()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (1, 2, 2)), ("data", "fsdp", "model"))
    task = task_of("gpt2", TEXT, {"mesh": {"fsdp": 2, "model": 2}}, weights=str(tmp_path))
    with pytest.raises(fnpar.UsageError, match=r"has neither model\.safetensors"):
        start(task, mesh)

    gpt2_files.write(tmp_path)
    state, values = start(task, mesh), gpt2_files.tensors()
    assert state.params["tokens"].get_value().addressable_data(0).shape == (128, 8)
    logits = gpt2_files.logits(values, TEXT["inputs"])
    chosen = np.take_along_axis(logits, TEXT["labels"][..., None], -1)[..., 0]
    loss = np.mean(np.log(np.exp(logits).sum(-1)) - chosen)
    scores = fnpar.evaluate(task.measure, state, TEXT, batch_size_per_replica=2)
    assert scores["loss"] == pytest.approx(loss, rel=1e-5)


def test_loading_must_give_the_shapes_that_were_promised():
    with pytest.raises(fnpar.UsageError, match="other variables with load_weights=True"):
        task_of("fickle", IMAGES).initialize(jax.random.key(0))


def test_a_linen_module_trains_and_evaluates_in_the_right_modes():
    task = task_of("Normalized", IMAGES, {"mesh": {"model": 2}})
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("data", "model"))
    twice = jax.tree.map(lambda x: np.concatenate([x[:1], x[:1]]), IMAGES)

    @fnpar.parallelize
    def step(state, batch):
        model = task._assemble(state.params, state.model_state, state.key)
        model.train()
        return task.train_step(state, batch)[0], fnpar.PerReplica(model(batch["inputs"]))

    state, outputs = step(start(task, mesh), twice)
    first, second = getattr(outputs, "value", outputs)
    assert np.abs(first - second).min() > 0.01  # The same example, but each has its own dropout.
    kernel = state.params["params"]["Dense_0"]["kernel"].get_value()
    assert kernel.addressable_data(0).shape == (32, 2)
    params, model_state = jax.device_get((state.params, state.model_state))
    variables = nnx.to_pure_dict(params) | nnx.to_pure_dict(model_state)["collections"]
    mean = variables["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, twice["inputs"].mean() / 2, rtol=1e-4)
    expected = jax.jit(lambda x: Normalized(2).apply(variables, x, train=False))(IMAGES["inputs"])
    ours = jax.jit(task.forward)(params, model_state, IMAGES["inputs"])
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_linen_argument_that_we_cannot_give():
    with pytest.raises(fnpar.UsageError, match="Demanding needs the argument mode"):
        task_of("Demanding", IMAGES)
