"""`fnpar export --format transformers` and `fnpar generate`."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from fnpar import UsageError, data, exporting, models
from fnpar.experiments import language
from fnpar.experiments.building import Workload
from fnpar.experiments.config import load_config
from fnpar.experiments.exports import Saved
from fnpar.exporting import hugging_face
from tests.experiments.exports.test_runs import train
from tests.models import gpt2_files
from tests.models.llama_files import KINDS, RECORDINGS, SMOLLM2, apply, edited, recorded

ROOT = Path(__file__).parents[3]
TEXT = {"name": "text", "context": 32, "batch_size_per_replica": 2, "validation_fraction": 1e-4}
QUICK = {"steps": 2, "insight": False}
CHARACTERS = st.lists(st.sampled_from("a é€𝄞\n\0\xad\x7f")).map("".join)
PROMPT = "größe: 1"


def trained(folder, model, *, text=TEXT, **sections):
    train(folder, text, model, devices=1, run=QUICK, **sections)
    return folder


def logits_of_run(folder, tokens):
    """With any adapters apart, as in training."""
    saved = Saved(str(folder))
    return apply(saved.task.model(**saved.read(None)[0]), tokens)


def with_byte_tokenizer(folder, **settings):
    for name, content in exporting.byte_tokenizer().items():
        (folder / name).write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = {"name": "llama", "weights": str(RECORDINGS / "mistral")}
    return trained(
        tmp_path_factory.mktemp("lora") / "run", model, lora={"rank": 2, "targets": ["value"]}
    )


def test_an_export_has_the_adapters_merged_and_generates_what_its_run_does(cli, run, monkeypatch):
    monkeypatch.setattr(hugging_face, "_SHARD_BYTES", 30_000)
    assert cli("export", run, "--format", "transformers", "--out", "model")[0] == 0
    assert len(list(Path("model").glob("*.safetensors"))) == 3
    from_shards = models.llama(weights="model")
    monkeypatch.setattr(hugging_face, "_SHARD_BYTES", 10**6)
    assert cli("export", run, "--format", "transformers", "--out", "model")[0] == 0
    assert [x.name for x in Path("model").glob("model*")] == ["model.safetensors"]

    tensors, base = load_file("model/model.safetensors"), {}
    for path in (RECORDINGS / "mistral").glob("*.safetensors"):
        base |= load_file(path)
    assert tensors.keys() == base.keys()
    changed = {name for name in base if not np.array_equal(tensors[name], base[name])}
    assert changed == {f"model.layers.{i}.self_attn.v_proj.weight" for i in (0, 1)}
    tokens = recorded("mistral")["tokens"]
    logits = apply(from_shards, tokens)
    np.testing.assert_allclose(logits, logits_of_run(run, tokens), atol=1e-4)

    texts = [cli("generate", x, "--prompt", PROMPT, "--max-tokens", 12) for x in (run, "model")]
    assert texts[0] == texts[1]
    assert (texts[0][0], len(texts[0][1]) > 5) == (0, True)
    code, _, errors = cli("predict", "model", __file__)
    assert (code, "fnpar generate" in errors) == (2, True)
    Path("model/notes.txt").write_text("mine")
    assert (
        "would lose 'notes.txt'"
        in cli("export", run, "--format", "transformers", "--out", "model")[2]
    )


def test_damage_to_the_frozen_weights_of_all_steps_loses_no_adapter(cli, run):
    expected = Saved(str(run)).read(None)[0]
    copy = Path(shutil.copytree(run, "copy"))
    shutil.rmtree(min(copy.glob("checkpoints/2/state/*part*")))
    jax.tree.map(np.testing.assert_array_equal, Saved("copy").read(None)[0], expected)
    with pytest.warns(RuntimeWarning, match="taken from the given state"):
        assert cli("train", copy / "config.toml", "--out", copy)[0] == 0
    before, after = (json.loads((x / "summary.json").read_text()) for x in (run, copy))
    assert (after["params_sha256"], after["eval"]) == (before["params_sha256"], before["eval"])


def test_a_run_logs_its_rate_and_speed(run):
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["learning_rate"], last["tokens_per_second"] > 0) == (0.1, True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_config_that_is_written_is_read_as_the_same_model(tmp_path, kind):
    model = models.llama(weights=RECORDINGS / kind)
    config, tensors = models.for_transformers(model)
    files = {"config.json": exporting.as_json(config)}
    exporting.write_for_transformers(tensors, tmp_path, files=files, source={})
    again = models.llama(weights=tmp_path)
    assert again.architecture == model.architecture
    jax.tree.map(np.testing.assert_array_equal, again, model)


def test_gpt2_is_written_as_it_was_read(tmp_path):
    config, tensors = models.for_transformers(models.gpt2(weights=gpt2_files.write(tmp_path)))
    wanted = {f"transformer.{name}": x for name, x in gpt2_files.tensors().items()}
    jax.tree.map(np.testing.assert_array_equal, tensors, wanted)
    assert all(config[key] == gpt2_files.CONFIG[key] for key in config.keys() & gpt2_files.CONFIG)


def test_generate_goes_through_the_template_and_stops_at_the_end_token(cli, tmp_path):
    wanted = recorded("mistral")
    prompt, greedy = wanted["tokens"][0, :7].tolist(), wanted["greedy"].tolist()
    folder = edited("mistral", tmp_path / "model")
    with_byte_tokenizer(
        folder, chat_template="<{{ messages[0].content }}{{ '>' if add_generation_prompt }}"
    )
    # The recorded prompt becomes the text "<abcde>".
    definition = json.loads((folder / "tokenizer.json").read_text())
    names = {number: name for name, number in definition["model"]["vocab"].items()}
    for token, letter in zip(prompt, "<abcde>", strict=True):
        other = next(number for number, name in names.items() if name == letter)
        names[token], names[other] = letter, names[token]
    definition["model"]["vocab"] = {name: number for number, name in names.items()}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    decode = data.load_tokenizer(folder).decode

    assert (
        cli("generate", folder, "--prompt", "<abcde>", "--max-tokens", 20)[1]
        == decode(greedy) + "\n"
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": greedy[9]}))
    answer = cli("generate", folder, "--prompt", "abcde", "--max-tokens", 20, "--chat")[1]
    assert answer == decode(greedy[: greedy.index(greedy[9])]) + "\n"


@given(prompt=CHARACTERS.filter(len), text=CHARACTERS)
def test_text_comes_whole_however_its_characters_are_cut(tmp_path_factory, prompt, text):
    tokenizer = data.load_tokenizer(with_byte_tokenizer(tmp_path_factory.mktemp("bytes")))
    assert tokenizer.encode(text, "").tolist() == list(text.encode())
    assert "".join(language._pieces(tokenizer, list(prompt.encode()), text.encode())) == text


def test_bytes_that_follow_bytes_are_decoded_as_llama_2_spells_them(tmp_path):
    vocabulary = {f"<0x{x:02X}>": x for x in range(256)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    pieces = language._pieces(data.load_tokenizer(tmp_path), list("€€€".encode()), "₹₩".encode())
    assert "".join(pieces) == "₹₩"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "has no tokens"),
        (["--prompt", "x" * 65], "65 tokens, but the model's context is 64"),
        (["--prompt", "x", "--chat"], "no chat template"),
        (["--prompt", "x", "--step", 1], "leave --step out"),
        (["--prompt", "x", "--temperature", -1], "from 0 up"),
    ],
)
def test_mistakes_in_generating(cli, tmp_path, arguments, message):
    code, output, errors = cli(
        "generate", with_byte_tokenizer(edited("qwen2", tmp_path)), *arguments
    )
    assert (code, output, message in errors) == (2, "", True)


def test_another_models_tokenizer_of_the_same_size_is_refused(tmp_path):
    folder = with_byte_tokenizer(edited("mistral", tmp_path / "model"))
    definition = json.loads((folder / "tokenizer.json").read_text())
    Path(tmp_path, "copy.json").write_text(json.dumps(definition))
    vocabulary = definition["model"]["vocab"]
    definition["model"]["vocab"] = {name: 255 - number for name, number in vocabulary.items()}
    Path(tmp_path, "other.json").write_text(json.dumps(definition))

    def load(tokenizer):
        config = load_config("llama_finetune", [f"model.weights={json.dumps(str(folder))}"])
        config.data = type(config.data)(**TEXT, path=__file__, tokenizer=str(tmp_path / tokenizer))
        return Workload(config)

    assert load("copy.json").dataset.classes == 256
    with pytest.raises(UsageError, match="numbers most tokens otherwise"):
        load("other.json")


def test_other_data_and_models_are_refused(cli, run):
    shutil.copytree(run, "run")
    description = json.loads((run / "data.json").read_text())
    for kind, command, message in [
        ("tokens", ["generate", "--prompt", "x"], "give --tokenizer"),
        ("array", ["generate", "--prompt", "x"], "not a language model"),
        ("array", ["export", "--format", "transformers"], "not a language model"),
        ("text", ["export", "--format", "transformers", "--tokenizer", "x"], "knows its own"),
        ("text", ["export", "--tokenizer", "x"], "--format transformers"),
    ]:
        description["preprocessing"]["kind"] = kind
        Path("run/data.json").write_text(json.dumps(description))
        code, _, errors = cli(*command, "run")
        assert (code, message in errors) == (2, True), errors
    with pytest.raises(UsageError, match="no counterpart"):
        models.require_savable(models.Uncached(None, 1))


@pytest.fixture
def transformers(tmp_path):
    """Runs `with_transformers.py`, in the Python that TRANSFORMERS_PYTHON names or in this one."""
    python = os.getenv("TRANSFORMERS_PYTHON")
    if not python and not importlib.util.find_spec("transformers"):
        pytest.skip("needs torch and transformers, here or in TRANSFORMERS_PYTHON")

    def results(*jobs):
        script = Path(__file__).with_name("with_transformers.py")
        done = subprocess.run(
            [python or sys.executable, script],
            input=json.dumps(jobs),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        for folder, *_ in jobs:
            with np.load(f"{folder}.npz") as arrays:
                yield dict(arrays) | {"text": json.loads(arrays["text"].item())}

    return results


@pytest.mark.slow
def test_transformers_computes_what_each_kind_of_run_does(cli, run, transformers):
    sizes = {"layers": 2, "width": 16, "heads": 4}
    pretrained = {kind: {"name": "llama", "weights": str(RECORDINGS / kind)} for kind in KINDS}
    runs = [
        run,
        trained(Path("llama"), pretrained["llama"], freeze={"parameters": ["tokens"]}),
        trained(Path("qwen2"), pretrained["qwen2"], lora={}),
        trained(Path("sizes"), {"name": "llama", "kv_heads": 1, **sizes}),
        trained(Path("gpt2"), {"name": "transformer", **sizes}, lora={"also_train": ["*norm"]}),
    ]
    jobs = [(f"out{i}", PROMPT, False, 16) for i in range(len(runs))]
    for folder, job in zip(runs, jobs, strict=True):
        assert cli("export", folder, "--format", "transformers", "--out", job[0])[0] == 0
    for folder, theirs in zip(runs, transformers(*jobs), strict=True):
        assert theirs["tokens"].tolist() == [list(PROMPT.encode())]
        np.testing.assert_allclose(
            logits_of_run(folder, theirs["tokens"]), theirs["logits"], 0, 1e-4
        )
        assert (
            cli("generate", folder, "--prompt", PROMPT, "--max-tokens", 16)[1]
            == theirs["text"] + "\n"
        )


@pytest.mark.slow
def test_smollm2_is_fine_tuned_on_the_native_kernel_and_transformers_answers_alike(
    cli, transformers
):
    jax.config.update("jax_disable_most_optimizations", False)  # Until the next module.
    question = "What is the capital of France?"
    answer = cli("generate", SMOLLM2, "--chat", "--prompt", question, "--max-tokens", 24)[1]
    assert answer == recorded("smollm2")["answer"].item() + "\n"

    settings = {"data__path": ROOT / "examples/orders.jsonl", "strategy__kernel": "native"}
    assert cli("train", "llama_finetune", "--out", "run", run__steps=3, **settings)[0] == 0
    losses = [json.loads(x)["loss"] for x in Path("run/metrics.jsonl").read_text().splitlines()]
    assert json.loads(Path("run/summary.json").read_text())["eval"]["loss"] < 0.9 * losses[0]
    assert cli("export", "run", "--format", "transformers")[0] == 0
    prompt = "Please send three blue lamps."
    (theirs,) = transformers(("run/transformers", prompt, True, 16))
    np.testing.assert_allclose(logits_of_run("run", theirs["tokens"]), theirs["logits"], 0, 1e-3)
    for folder in ("run", "run/transformers"):
        ours = cli("generate", folder, "--chat", "--prompt", prompt, "--max-tokens", 16)[1]
        assert ours == theirs["text"] + "\n"
