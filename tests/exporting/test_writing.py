"""The function that writes an export."""

import json
import os
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar import UsageError
from fnpar.exporting import manifest
from fnpar.exporting.writing import export

load = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve_export.py"))["load"]

KERNEL = np.arange(6, dtype=np.float32).reshape(2, 3).T  # Not contiguous.
BATCH = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def linear(folder, kernel=KERNEL):
    export(lambda weights, x: x @ weights["kernel"], {"kernel": kernel}, BATCH, folder)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_any_tree_of_weights_comes_back_as_it_was(tmp_path):
    weights = {
        "a": {"b": KERNEL},
        "a.b": jnp.array([0.5, -2], jnp.bfloat16),
        "__metadata__": 3.0,
        "größe": [np.float64(0.25), np.zeros((0, 2)), jax.random.key(7)],
    }

    def forward(w, inputs):
        y = inputs["x"] @ w["a"]["b"] * w["a.b"] + w["__metadata__"] * w["größe"][0]
        return y + inputs["ids"][:, None], jax.random.key_data(w["größe"][2])

    export(forward, weights, {"x": BATCH, "ids": np.arange(5)}, tmp_path / "model")
    y, key = load(tmp_path / "model")({"x": BATCH[:3], "ids": np.arange(3)})
    expected = BATCH[:3] @ KERNEL.astype(float) * [0.5, -2] + 0.75 + np.arange(3)[:, None]
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert key.tolist() == [0, 7]


def test_the_manifest_gives_the_arguments_and_the_weights_are_not_in_the_program(tmp_path):
    weights = {"z": np.random.default_rng(0).normal(size=(3, 20_000)), "a": np.ones(1)}
    export(lambda w, x: x @ w["z"] + w["a"], weights, BATCH, tmp_path / "model")
    fields = json.loads((tmp_path / "model/manifest.json").read_text())
    program = jax.export.deserialize(bytearray((tmp_path / "model/forward.jax").read_bytes()))
    assert fields["format"] == 1
    assert list(program.platforms) == fields["platforms"] == ["cpu", "cuda", "tpu"]
    assert [(x["name"], x["shape"]) for x in fields["weights"]] == [
        ("a", [1]),
        ("z", [3, 20_000]),
    ]
    assert [x.shape for x in program.in_avals[:2]] == [(1,), (3, 20_000)]
    assert fields["inputs"] == [{"name": "", "shape": [None, 3], "dtype": "float32"}]
    assert fields["files"]["forward.jax"]["bytes"] < 10_000
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1


@pytest.mark.parametrize("length", [len, lambda x: int(x.shape[0])])
def test_a_model_that_takes_the_length_of_its_batch_still_takes_any(tmp_path, length):
    export(lambda w, x: x.reshape(length(x), -1) @ w, KERNEL, BATCH[..., None], tmp_path / "model")
    np.testing.assert_allclose(
        load(tmp_path / "model")(BATCH[:4, :, None]), BATCH[:4] @ KERNEL, 1e-5
    )


@pytest.mark.parametrize(
    ("forward", "weights", "example", "message"),
    [
        (lambda w, x: x - x.sum(0) / len(x), {}, BATCH, "depend on the rest of the batch"),
        (lambda w, x: jax.pure_callback(abs, x, x), {}, BATCH, "no callback or custom call"),
        (lambda w, x: jax.debug.print("{}", x) or x, {}, BATCH, "no callback or custom call"),
        (lambda w, x: x, {"f": np.tanh}, BATCH, "weight f is a ufunc"),
        (lambda w, x: x, {}, 1.0, "example must be a batch"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, forward, weights, example, message):
    with pytest.raises(UsageError, match=message):
        export(forward, weights, example, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_only_an_export_is_replaced(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    linear(linear(folder), 2 * KERNEL)
    np.testing.assert_allclose(load(folder)(BATCH), 2 * BATCH @ KERNEL, 1e-5)
    assert os.listdir(tmp_path) == ["model"]

    (folder / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"format": 1}')
    before = contents(tmp_path)
    for target, message in [
        (folder, "would lose 'notes.txt'"),
        (folder / "notes.txt", "is a file"),
        (folder / "notes.txt/below", "Cannot write"),
        (tmp_path / "site", "neither empty nor an export"),
        ("", "give a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            linear(target)
    assert contents(tmp_path) == before


def test_weights_that_cannot_be_stored_leave_nothing(tmp_path):
    with pytest.raises(OSError, match=r"Could not write the weights .*int4"):
        export(lambda w, x: x, np.ones(2, jnp.int4), BATCH, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", ["fsync", "rename"])
def test_a_failure_leaves_the_earlier_export(tmp_path, monkeypatch, failing):
    before, rename = contents(linear(tmp_path / "model")), os.rename

    def fail(source, *others):
        if failing == "rename" and "draft" not in Path(source).name:
            return rename(source, *others)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(OSError, match="No space"):
        linear(tmp_path / "model", 2 * KERNEL)
    assert contents(tmp_path) == before


def test_a_file_that_the_export_does_not_list_is_the_users(tmp_path):
    (linear(tmp_path / "model") / "config.toml").write_text("mine")
    with pytest.raises(UsageError, match=r"would lose 'config\.toml'"):
        linear(tmp_path / "model")


def test_without_renames_an_export_that_was_cut_short_is_no_export_yet(tmp_path, monkeypatch):
    def all_but_the_manifest(source, target, replace=os.replace):
        if Path(target).name == manifest.FILE:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr("fnpar.exporting.folder.renames_folders", lambda _: False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", all_but_the_manifest)
        with pytest.raises(OSError, match="No space"):
            linear(tmp_path / "model")
    with pytest.raises(UsageError, match="has no manifest"):
        manifest.read(tmp_path / "model")
    np.testing.assert_allclose(load(linear(tmp_path / "model"))(BATCH), BATCH @ KERNEL, 1e-5)
    assert len(os.listdir(tmp_path / "model")) == 3
