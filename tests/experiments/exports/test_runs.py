"""From a user's file through training to predictions, against the run's own evaluation."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from fnpar import export, models
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.manifest import Manifest
from fnpar.data import Dataset, describe
from fnpar.experiments import training
from fnpar.experiments.building import Task
from fnpar.experiments.config import find_config, parse_config, read_tables
from fnpar.exporting import lowering
from tests.reporting.support import parse, rows, section, text

EXAMPLES = Path(__file__).parents[3] / "examples"
KINDS = ["plain", 'with, "quotes"', "größe"]

WITHOUT_FNPAR = """
import runpy, sys
barred = ["fnpar", "flax", "optax", "orbax"]
assert not set(barred) & set(sys.modules)
sys.modules.update(dict.fromkeys(barred))
for name in barred:
    try:
        __import__(name)
    except ImportError:
        continue
    sys.exit(f"{name} can be imported")
import numpy as np
script, folder = sys.argv[1:]
sys.argv[1:] = folder, "inputs.npy", "all.npy"
model = runpy.run_path(script, run_name="__main__")["load"](folder)
np.savez("some.npz", *(model(np.load("inputs.npy")[:size]) for size in (1, 7)))
"""


def write_table(path, count, seed):
    random = np.random.default_rng(seed)
    sizes, colours = random.normal(50, 10, count).round(2), random.integers(3, size=count)
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = [
            [size, ["red", "green", "blue"][c], KINDS[(c + (size > 55)) % 3], 900 * size + 5000 * c]
            for size, c in zip(sizes, colours, strict=True)
        ]
        csv.writer(file).writerows([["size", "colour", "kind", "price"], *table])
    return table


def train(folder, data, model, *, devices=2, strategy=None, run=(), **sections):
    config = {
        "data": {"batch_size_per_replica": 6, **data},
        "model": model,
        "optimizer": {"name": "sgd", "learning_rate": 0.1},
        "strategy": strategy or {"name": "mean"},
        "run": {"steps": 11, **dict(run)},
        **sections,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda found=jax.devices(): found[:devices])  # noqa: B008
        patch.setattr(jax, "device_count", lambda: devices)
        training.train(parse_config(config), str(folder))
    return json.loads((folder / "summary.json").read_text())["eval"]


def tables(folder, label, ignore):
    write_table(folder / "train.csv", 200, seed=0)
    paths = {"path": str(folder / "train.csv"), "validation_path": str(folder / "held.csv")}
    data = {"name": "table", **paths, "label": label, "ignore": [ignore]}
    return data, write_table(folder / "held.csv", 40, seed=1)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in sorted(folder.rglob("*"))}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On two devices, with BatchNorm, and ending in the middle of a period."""
    folder = tmp_path_factory.mktemp("table")
    data, held = tables(folder, "kind", "price")
    evaluation = train(
        folder / "run",
        data,
        {"name": "mlp", "hidden": [8], "batch_norm": "per_replica"},
        strategy={"name": "local_sgd", "period": 4},
        run={"checkpoint_every": 4, "keep_best": "loss"},
    )
    (folder / "train.csv").unlink()
    return folder, held, evaluation


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0] / "run", tmp_path / "run")


def set_key(run, old, new):
    (run / "config.toml").write_text((run / "config.toml").read_text().replace(old, new))


def test_predictions_score_as_the_runs_evaluation_did(cli, run, trained):
    folder, held, evaluation = trained
    before = snapshot(run)
    with FolderLock(run), FolderLock(run / "checkpoints"):  # As a live run holds them.
        code, out, _ = cli("export", "run", "--step", 11, "--out", "model")
    assert (code, out) == (0, "Exported step 11, as asked, to model\n")
    assert snapshot(run) == before
    assert Path("model/data.json").read_bytes() == (run / "data.json").read_bytes()
    assert "model_state.norms.0.mean" in load_file("model/weights.safetensors")

    assert cli("predict", "model", folder / "held.csv", "--out", "p.csv")[0] == 0
    with open("p.csv", newline="", encoding="utf-8") as file:
        pairs = list(zip(csv.DictReader(file), (row[2] for row in held), strict=True))
    assert np.mean([row["prediction"] == kind for row, kind in pairs]) == evaluation["accuracy"]
    loss = -np.mean([np.log(float(row[f"p({kind})"])) for row, kind in pairs])
    assert loss == pytest.approx(evaluation["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_schedule_free_run_exports_the_average_that_it_evaluated(cli, tmp_path):
    data, held = tables(tmp_path, "kind", "price")
    optimizer = {"name": "schedule_free_sgd", "learning_rate": 0.5}
    model = {"name": "mlp", "hidden": []}
    evaluation = train(
        tmp_path / "run", data, model, strategy={"name": "adasum"}, optimizer=optimizer
    )
    assert cli("export", tmp_path / "run", "--out", "model")[0] == 0
    assert cli("predict", "model", tmp_path / "held.csv", "--out", "p.csv")[0] == 0
    with open("p.csv", newline="", encoding="utf-8") as file:
        pairs = zip(csv.DictReader(file), held, strict=True)
        loss = -np.mean([np.log(float(row[f"p({true[2]})"])) for row, true in pairs])
    assert loss == pytest.approx(evaluation["loss"], rel=1e-5)


def test_the_report_reads_what_training_wrote(cli, run, trained):
    assert cli("report", "run")[::2] == (0, "")
    body = parse(Path("report.html").read_text(encoding="utf-8"))
    (row,) = rows(section(body, "summary"))
    assert (row["Status"], row["Steps"], row["Examples"]) == ("finished", "11", "132")
    assert row["Validation accuracy"] == f"{trained[2]['accuracy']:.2%}"
    assert "Bytes sent by each device" in text(body)


def test_an_export_runs_without_fnpar(cli, run):
    assert cli("export", "run")[0] == 0
    width = json.loads((run / "data.json").read_text())["input_shape"][0]
    inputs = np.random.default_rng(0).normal(size=(33, width)).astype(np.float32)
    np.save("inputs.npy", inputs)
    command = [sys.executable, "-c", WITHOUT_FNPAR, EXAMPLES / "serve_export.py", "run/export"]
    subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}, timeout=300)

    w = {k: x.astype(float) for k, x in load_file("run/export/weights.safetensors").items()}
    x = inputs @ w["params.layers.0.kernel"] + w["params.layers.0.bias"]
    x = (x - w["model_state.norms.0.mean"]) / np.sqrt(w["model_state.norms.0.var"] + 1e-5)
    x = np.maximum(x * w["params.norms.0.scale"] + w["params.norms.0.bias"], 0)
    expected = x @ w["params.layers.1.kernel"] + w["params.layers.1.bias"]
    with np.load("some.npz") as some:
        for size, outputs in zip((1, 7, 33), [*some.values(), np.load("all.npy")], strict=True):
            np.testing.assert_allclose(outputs, expected[:size], atol=1e-5)


def test_the_best_step_is_taken_or_else_the_newest_sound_one(cli, run):
    saved = Manifest.read(run / "checkpoints/4")
    saved.metrics["loss"] = 0.0
    (run / "checkpoints/4/manifest.json").write_bytes(saved.encode())
    assert "step 4, the best by validation loss" in cli("export", "run")[1]

    set_key(run, 'keep_best = "loss"', "")
    (run / "checkpoints/11/params/manifest.ocdbt").write_bytes(b"torn")
    before = snapshot(run / "checkpoints")
    code, out, error = cli("export", "run")
    assert code == 0
    assert "step 8, the newest sound checkpoint" in out
    assert "step 11 is damaged" in error
    assert json.loads((run / "export/manifest.json").read_text())["source"]["step"] == 8
    assert snapshot(run / "checkpoints") == before


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (None, ["--step", 5], "Choose one of the steps 4, 8, 11"),
        (None, ["--out", "run"], "neither empty nor an export"),
        (None, ["--out", "run/checkpoints/12"], "among the run's checkpoints"),
        (lambda run: shutil.rmtree(run / "checkpoints"), [], "no checkpoint yet"),
        (lambda run: (run / "config.toml").unlink(), [], "call fnpar.export"),
        (lambda run: (run / "data.json").write_text('{"format": 1}'), [], "data.json is damaged"),
        (lambda run: (run / "data.json").write_text('{"format": 9}'), [], "upgrade fnpar"),
        (lambda run: set_key(run, "    8,", "    9,"), [], "does not fit"),
    ],
)
def test_a_mistake_changes_nothing(cli, run, change, arguments, message):
    if change:
        change(run)
    before = snapshot(run)
    code, _, error = cli("export", "run", *arguments)
    assert code == 2
    assert message in error
    assert snapshot(run) == before


def test_an_export_is_renewed_only_with_its_own_step_and_model(cli, run, monkeypatch):
    assert cli("export", "run", "--step", 8, "--out", "model")[0] == 0
    weights = Path("model/weights.safetensors").read_bytes()
    assert (
        cli("export", "model")[1] == f"Exported step 8, anew for JAX {jax.__version__}, to model\n"
    )
    assert Path("model/weights.safetensors").read_bytes() == weights
    assert "holds step 8 alone" in cli("export", "model", "--step", 4)[2]

    def wider(input_shape, classes, rngs, hidden, batch_norm, mlp=models.mlp):
        return mlp(
            input_shape=input_shape, classes=classes, rngs=rngs, hidden=[9], batch_norm=batch_norm
        )

    monkeypatch.setattr(models, "mlp", wider)
    assert "is (8,) in the export, but (9,) in the model mlp" in cli("export", "model")[2]
    export(lambda _, x: x, {}, np.zeros(1), "own")
    assert "only your code has its model" in cli("export", "own")[2]


def test_a_sharded_half_precision_regression_predicts_in_the_labels_units(cli, tmp_path):
    data, held = tables(tmp_path, "price", "kind")
    evaluation = train(
        tmp_path / "run",
        data | {"task": "regression"},
        {"name": "tests.experiments.own:Normalized", "rate": 0.1},
        mesh={"fsdp": 2},
        precision={"compute": "bfloat16"},
    )
    assert cli("export", "run")[0] == 0
    assert cli("predict", "run/export", "held.csv", "--out", "p.npy")[0] == 0
    prices = [row[3] for row in write_table(os.devnull, 200, seed=0)]
    errors = (np.load("p.npy").ravel() - [row[3] for row in held]) / np.std(prices)
    assert np.mean(errors**2) == pytest.approx(evaluation["loss"], rel=0.02)


@pytest.mark.parametrize(
    ("model", "inputs", "labels"),
    [
        ({"name": "lenet"}, np.zeros((1, 4, 4, 1), np.float32), ()),
        ({"name": "transformer", "layers": 1, "width": 4, "heads": 2}, np.zeros((1, 3), int), (3,)),
    ],
)
def test_the_other_models_lower_for_every_platform_and_batch_size(model, inputs, labels):
    split = {"inputs": inputs, "labels": np.zeros((1, *labels), int)}
    config = parse_config(read_tables(find_config("digits")) | {"model": model})
    task = Task(config, describe(Dataset(train=split, validation=split, classes=5)))
    weights = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), task.shapes)
    program = lowering.lower(
        lambda w, x: task.forward(*w, x), weights, lowering.arrays_of(weights), inputs
    )
    assert list(map(str, program.out_avals[0].shape)) == ["batch", *map(str, labels), "5"]
