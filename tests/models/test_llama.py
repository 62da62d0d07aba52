import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import fnpar
from fnpar import UsageError, models
from fnpar.models._pretrained import source
from tests.models.llama_files import (
    KINDS,
    RECORDINGS,
    SMOLLM2,
    apply,
    assert_recorded_logits,
    edited,
    recorded,
)
from tests.replicas import mesh_of

TOKENS = recorded("llama")["tokens"]
SIZES = {"classes": 256, "layers": 3, "width": 16, "heads": 4, "kv_heads": 2}


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_those_of_transformers(kind):
    assert_recorded_logits(models.llama(weights=RECORDINGS / kind), kind)


@pytest.mark.slow
def test_smollm2_gives_the_logits_of_transformers():
    wanted, model = recorded("smollm2"), models.llama(weights=SMOLLM2)
    compiled = apply.lower(model, wanted["tokens"][None]).compile(
        {"xla_backend_optimization_level": 2}
    )
    logits = np.asarray(compiled(model, wanted["tokens"][None]))[0]
    sample = logits[np.ix_(wanted["positions"], wanted["entries"])]
    np.testing.assert_allclose(sample, wanted["logits"], rtol=0, atol=1e-3)
    totals = np.log(np.exp(np.float64(logits)).sum(1))
    np.testing.assert_allclose(totals, wanted["log_sum_exp"], rtol=0, atol=1e-3)


def test_files_of_earlier_versions_of_transformers(tmp_path):
    """They have other keys for the rotations, and store their frequencies."""
    rope = json.loads((RECORDINGS / "llama" / "config.json").read_text())["rope_parameters"]
    theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    edited("llama", tmp_path, without=["rope_parameters"], rope_scaling=rope, rope_theta=theta)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(6, "f4")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_recorded_logits(models.llama(weights=tmp_path), "llama")


@pytest.mark.parametrize(
    ("kind", "without", "changes", "window"),
    [
        ("mistral", ["sliding_window"], {}, 4096),
        ("mistral", [], {"sliding_window": None}, None),
        ("qwen2", [], {"sliding_window": 5}, None),
        ("qwen2", ["layer_types"], {"use_sliding_window": True, "sliding_window": 5}, None),
        (
            "qwen2",
            ["layer_types", "sliding_window"],
            {"use_sliding_window": True, "max_window_layers": 0},
            4096,
        ),
    ],
)
def test_the_window_follows_each_types_defaults(tmp_path, kind, without, changes, window):
    model = models.llama(weights=edited(kind, tmp_path, without=without, **changes))
    assert model.architecture.window == window


SOME_LAYERS = {"use_sliding_window": True, "sliding_window": 5, "layer_types": None}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, 'model_type = "gemma", but .* "llama" or "mistral"'),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout = 0.1"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, 'rope_scaling.type = "yarn"'),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, 'rope_type = "dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "no rope_parameters.low_freq"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ("llama", {"rope_scaling": "llama3"}, "needs an object"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"Rope_Theta": 5}, "spell it rope_theta"),
        ("llama", {"rms_norm_eps": "1e-5"}, "needs a number"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ("llama", {"num_key_value_heads": 3}, "must divide"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.bias .* \(24,\), but config.json .* \(48,"),
        ("llama", {"mlp_bias": False}, "have layers.0.mlp.down_proj.bias and 5 more"),
        ("llama", {"tie_word_embeddings": True}, "differs from the token embedding"),
        ("qwen2", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        (
            "qwen2",
            SOME_LAYERS | {"max_window_layers": 1},
            "max_window_layers = 1, which gives only",
        ),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = "),
    ],
)
def test_what_we_would_not_reproduce_is_refused_by_name(tmp_path, kind, changes, message):
    with pytest.raises(UsageError, match=message):
        models.llama(weights=edited(kind, tmp_path, **changes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either weights, or classes"),
        (SIZES | {"width": 20}, "use a width of 24"),
        (SIZES | {"kv_heads": 3}, r"use \[1, 2, 4\]"),
        (SIZES | {"layers": 10**9}, "from 1 to 1,024"),
        (SIZES | {"rope_theta": 0}, "above 1"),
        (SIZES | {"attention": "flash"}, "cudnn"),
        (SIZES | {"input_shape": (8, 8)}, "rows of tokens"),
        ({"weights": RECORDINGS / "qwen2", "layers": 1}, "remove layers"),
        ({"weights": RECORDINGS / "qwen2", "input_shape": (65,)}, "up to 64 tokens"),
        ({"weights": RECORDINGS / "qwen2", "classes": 257}, "own tokenizer"),
        ({"weights": RECORDINGS / "qwen2", "classes": 100}, "own tokenizer"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        models.llama(**arguments)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_is_near_float32(dtype):
    model = models.llama(weights=RECORDINGS / "qwen2", classes=250)
    logits = apply(jax.tree.map(lambda x: x.astype(dtype), model), TOKENS)
    assert logits.dtype == np.float32
    error = np.abs(logits[..., ::8] - recorded("qwen2")["logits"]).mean()
    assert 0 < error < 8 * float(jax.numpy.finfo(dtype).eps)


def test_adasum_takes_the_layers_one_by_one_unasked():
    params = nnx.state(models.llama(weights=RECORDINGS / "qwen2"))
    # Two replicas agree on the first layer, and are opposed on the second.
    signs = np.float32([[1, 1], [1, -1]])

    def of_replicas(path, x):
        return (
            signs.reshape(2, 2, *[1] * (x.ndim - 1)) * x
            if "blocks" in str(path)
            else np.stack([x, x])
        )

    result = jax.jit(fnpar.collectives.adasum_stacked)(jax.tree.map_with_path(of_replicas, params))
    got, kernel = (x["blocks"]["gate"]["kernel"].get_value() for x in (result, params))
    np.testing.assert_allclose(got, kernel * np.float32([1, 0])[:, None, None], atol=1e-6)
    state = fnpar.TrainState.abstract(
        params, fnpar.strategies.adasum(optax.sgd(1)), mesh=mesh_of(1), replicas=2, insight=True
    )
    layers = sum(
        len(x) if "blocks" in str(path) else 1 for path, x in jax.tree.leaves_with_path(params)
    )
    assert (layers,) in {x.shape for x in jax.tree.leaves(state.insight)}


def test_deferred_weights_are_read_once_and_by_shard(monkeypatch):
    reads, read = [], source.Stored.read
    monkeypatch.setattr(source.Stored, "read", lambda *x: reads.append(read(*x)) or reads[-1])
    params = nnx.state(models.llama(weights=RECORDINGS / "mistral", defer_weights=True))
    assert not reads
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "model"))
    specs = fnpar.fully_sharded("fsdp", nnx.get_partition_spec(params), min_size=1)
    strategy = fnpar.strategies.mean(optax.sgd(1))
    state = fnpar.TrainState.create(params, strategy, mesh=mesh, param_specs=specs)
    assert max(x.size for x in reads) == 256 * 16 // 4
    assert sum(x.size for x in reads) == sum(x.size for x in jax.tree.leaves(params))
    whole = nnx.state(models.llama(weights=RECORDINGS / "mistral"))
    jax.tree.map(np.testing.assert_array_equal, state.params, whole)


@pytest.fixture(scope="module")
def deferred():
    return jax.tree.leaves(models.llama(weights=RECORDINGS / "qwen2", defer_weights=True))


@given(data=st.data())
def test_any_part_of_a_deferred_weight_is_that_of_the_whole(deferred, data):
    leaf = data.draw(st.sampled_from(deferred))
    starts = [data.draw(st.integers(0, n - 1)) for n in leaf.shape]
    index = tuple(
        slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, leaf.shape, strict=True)
    )
    np.testing.assert_array_equal(leaf._read(index, np.float32), leaf.whole()[index])
