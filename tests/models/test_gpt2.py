import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from fnpar import UsageError, models
from tests.models.gpt2_files import CONFIG, logits, tensors, write
from tests.models.llama_files import apply

TOKENS = np.random.default_rng(0).integers(256, size=(2, 9))


@pytest.mark.slow
def test_distilgpt2_gives_the_logits_of_transformers():
    recorded = np.load(Path(__file__).parents[1] / "recordings" / "gpt2" / "distilgpt2.npz")

    def sampled(model, tokens):
        logits = model(tokens[None])[0]
        return logits[recorded["positions"]][:, recorded["entries"]], jax.nn.logsumexp(logits, 1)

    with recorded:
        model = models.gpt2(weights="distilbert/distilgpt2")
        compiled = jax.jit(sampled).lower(model, recorded["tokens"])
        fast = compiled.compile({"xla_backend_optimization_level": 2})
        sample, totals = fast(model, recorded["tokens"])
        np.testing.assert_allclose(sample, recorded["logits"], rtol=0, atol=1e-3)
        np.testing.assert_allclose(totals, recorded["log_sum_exp"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "prefix", "shards", "tied"),
    [
        ("float32", "", 1, ["wte.weight"]),
        ("float16", "transformer.", 3, ["transformer.wte.weight", "lm_head.weight"]),
        ("bfloat16", "transformer.", 1, ["lm_head.weight"]),
    ],
)
def test_every_way_of_saving_gives_the_same_function(tmp_path, dtype, prefix, shards, tied):
    values = tensors(dtype)
    saved = {prefix + name: x for name, x in values.items() if name != "wte.weight"}
    saved |= dict.fromkeys(tied, values["wte.weight"])
    saved[f"{prefix}h.0.attn.bias"] = np.tri(64, dtype=bool)
    model = models.gpt2(weights=write(tmp_path, saved, shards=shards))
    params = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert {(type(x), x.dtype.name) for x in params} == {(np.ndarray, "float32")}
    np.testing.assert_allclose(apply(model, TOKENS), logits(values, TOKENS), atol=2e-5)


def test_dropout_is_that_of_the_config_unless_given(tmp_path):
    model = models.gpt2(weights=write(tmp_path, embd_pdrop=0.3, attn_pdrop=0.3, resid_pdrop=0.3))
    assert model.dropout == model.blocks[0].dropout == 0.3
    model.train()
    assert np.abs(apply(model, TOKENS) - logits(tensors(), TOKENS)).max() > 0.1
    assert models.gpt2(weights=write(tmp_path, attn_pdrop=0), dropout=0.2).dropout == 0.2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "n_embd": None}, 'model_type = "llama"'),
        ({"activation_function": "gelu"}, 'activation_function = "gelu", but .* "gelu_new"'),
        ({"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon = 1e-06"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = true"),
        ({"scale_attn_weights": False}, "scale_attn_weights = false"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings = false"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"n_inner": 32}, "only null or 64"),
        ({"Scale_Attn_Weights": False}, "spell it scale_attn_weights"),
        ({"num_attention_heads": 4}, "n_head = 2 and num_attention_heads = 4"),
        ({"n_head": 3}, "does not split over n_head = 3"),
        ({"n_head": "2"}, 'n_head = "2", but needs an integer'),
        ({"n_layer": 10**9}, "from 1 to 1,024"),
        ({"attn_pdrop": 0}, r"\[0.1, 0, 0.1\], but .* single rate"),
        ({"n_layer": 2}, "lack h.1.attn.c_attn.bias and 11 more"),
        ({"n_positions": 32}, r"wpe.weight .* shape \(64, 16\), but config.json calls for \(32,"),
    ],
)
def test_a_config_that_we_would_not_follow_is_refused(tmp_path, config, message):
    with pytest.raises(UsageError, match=message):
        models.gpt2(weights=write(tmp_path, **config))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("score.weight", np.ones((2, 16), "f4"), "have score.weight, for which"),
        ("lm_head.weight", np.ones((256, 16), "f4"), "differs from the token embedding"),
        ("transformer.ln_f.bias", np.ones(16, "f4"), "ln_f.bias is there twice"),
        ("h.0.attn.c_attn.weight", np.ones((48, 16), "f4"), r"calls for \(16, 48\)"),
        ("ln_f.bias", np.ones(16, "i1"), "has the type I8"),
        ("ln_f.bias", np.full(16, 1e300), "not finite"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, name, value, message):
    with pytest.raises(UsageError, match=message):
        models.gpt2(weights=write(tmp_path, tensors() | {name: value}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"[1]", "as a JSON object"),
        ("config.json", b"[" * 10**5, "as a JSON object"),
        ("config.json", b"{}" + b" " * 2**20, "limit of 1 MiB"),
        ("config.json", b'{"n_head": 2, "n_head": 4}', "n_head is given twice"),
        ("model-1.safetensors", None, "lists model-1.safetensors, which is missing"),
        ("model-1.safetensors", b"version https://git-lfs", "Cannot read .*model-1.safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../a.safetensors"}}', "beside it"),
        ("model.safetensors.index.json", None, "never opens pickles such as pytorch_model.bin"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_missing_and_damaged_files(tmp_path, name, content, message):
    (write(tmp_path, shards=2) / name).unlink()
    (tmp_path / "pytorch_model.bin").touch()
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        models.gpt2(weights=tmp_path)


@settings(max_examples=6)
@given(share=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, share):
    path = write(tmp_path_factory.mktemp("cut")) / "model.safetensors"
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UsageError, match="cut short"):
        models.gpt2(weights=path.parent)


def test_wrong_arguments(tmp_path):
    (write(tmp_path) / "config.json").write_text(json.dumps(CONFIG), "utf-16")
    for arguments, message in [
        ({"weights": tmp_path / "model.safetensors"}, "give the folder"),
        ({"weights": str(tmp_path / "absent")}, "neither a folder nor a Hugging Face name"),
        ({"input_shape": (65,)}, "rows of up to 64 tokens"),
        ({"classes": 100}, "data has 100 classes; .* own tokenizer"),
    ]:
        with pytest.raises(UsageError, match=message):
            models.gpt2(**{"weights": tmp_path} | arguments)


def test_by_name_only_json_and_safetensors_are_fetched(tmp_path, monkeypatch):
    write(tmp_path, shards=2)
    fetched = []

    def download(repository, name):
        if repository != "some/gpt2":
            raise huggingface_hub.errors.LocalEntryNotFoundError("No connection.")
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        fetched.append(name)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    jax.eval_shape(lambda: models.gpt2(weights="some/gpt2", load_weights=False))
    assert fetched == ["config.json"]
    model = models.gpt2(weights="some/gpt2")
    np.testing.assert_array_equal(model.tokens[...], tensors()["wte.weight"])
    assert set(fetched) == {path.name for path in tmp_path.iterdir()}
    with pytest.raises(UsageError, match=r"no folder other/gpt2, .* says: No connection"):
        models.gpt2(weights="other/gpt2")
