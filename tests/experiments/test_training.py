import gzip
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fnpar import kernels
from fnpar.checkpoints.lock import FolderLock
from fnpar.experiments.config import find_config
from tests.loop import toy

SMALL = {"model__hidden": "[]", "run__replicas": 4, "run__steps": 6}
OWN = {
    "data__name": "tests.experiments.own:line",
    "data__slope": 3,
    "model__name": "tests.experiments.own:Normalized",
}


def summary(folder="runs/digits"):
    return json.loads(Path(folder, "summary.json").read_text())


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def without_hidden():
    text = find_config("digits").read_text().replace("hidden = [128, 64]", "")
    Path("own.toml").write_text(text)
    return "own.toml"


@pytest.mark.slow
def test_the_demo_in_a_real_process(tmp_path):
    command = [sys.executable, "-m", "fnpar", "train", "digits", "--set", "run.cpu_devices=2"]
    env = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}  # As a user has it.
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "runs/digits"
    result = summary(folder)
    assert result["eval"]["accuracy"] > 0.95
    assert f"accuracy {result['eval']['accuracy']:.4g}" in done.stdout
    assert (result["steps"], result["eval"]["examples"]) == (30 * 1437 // 128, 360)
    assert (result["replicas"], result["devices"], result["processes"]) == (8, 2, 1)
    assert result["kernel"] == kernels.resolve("auto")
    assert re.fullmatch("[0-9a-f]{64}", result["params_sha256"])
    assert 1 <= result["bytes_per_step"] / (4 * 17_226) < 1.1
    records = toy.records(folder)
    assert [record["step"] for record in records] == list(range(1, 337))
    assert records[-1]["eval"] == result["eval"]
    assert toy.saved_steps(folder) == [200, 300, 336]
    assert tomllib.loads((folder / "config.toml").read_text())["schedule"]["steps"] == 336
    names = {path.name for path in folder.iterdir()}
    files = {"config.toml", "data.json", "events.jsonl", "metrics.jsonl", "summary.json"}
    assert names == {"checkpoints", *files}
    assert result["stopped_early"] is False


def test_the_life_of_a_run(cli):
    """One test, because each stage needs the one before and a compilation."""
    folder = Path("runs/digits")
    assert cli("train", "digits", "--out", "whole", **SMALL)[0] == 0
    assert cli("train", "digits", **SMALL | {"run__steps": 3, "schedule__steps": 6})[0] == 0

    before = snapshot(folder)
    for change, message in [
        ({"optimizer__learning_rate": 0.5}, "optimizer.learning_rate was 0.02, now 0.5"),
        ({"optimizer__nesterov": "true"}, "optimizer.nesterov was unset, now true"),
        ({"run__seed": 1}, "run.seed was 0, now 1"),
        ({"run__replicas": 2}, "Pass --resize"),
        ({"run__steps": 2}, "already at step 3"),
    ]:
        code, _, errors = cli("train", "digits", **SMALL | change)
        assert (code, message in errors) == (2, True), errors
    with FolderLock(folder):
        code, _, errors = cli("train", "digits", **SMALL)
    assert (code, "Another run" in errors) == (2, True)
    assert snapshot(folder) == before

    code, _, errors = cli("train", "digits", **SMALL)
    assert (code, "Resuming at step 3" in errors, "Warning" in errors) == (0, True, False)
    assert summary() == summary("whole")

    (folder / "summary.json").unlink()
    assert cli("train", folder / "config.toml", "--out", folder)[0] == 0
    assert summary() == summary("whole")

    longer = {"run__steps": 8, "run__replicas": 2, "run__cpu_devices": 2, "strategy__kernel": "xla"}
    code, _, errors = cli("train", "digits", "--resize", **SMALL | longer)
    assert (code, "the schedule ends at step 6 and the run at step 8" in errors) == (0, True)
    assert (summary()["replicas"], summary()["devices"]) == (2, 2)
    assert [record["examples"] for record in toy.records(folder)[-3:]] == [384, 416, 448]


@pytest.mark.slow
def test_a_run_in_float16_changes_its_mesh_and_microbatches_as_it_resumes(cli):
    settings = {
        "model__hidden": "[32]",
        "model__batch_norm": "synchronized",
        "strategy__name": "mean",
        "precision__compute": "float16",
        "precision__initial_scale": 2**20,
        "precision__shrink": 0.125,
        "schedule__steps": 30,
        "run__replicas": 2,
        "run__check_drift_every": 10,
    }
    split = {"run__cpu_devices": 4, "mesh__fsdp": 2, "run__microbatches": 2, "run__steps": 20}
    code, _, errors = cli("train", "digits", **settings | split)
    assert code == 0, errors
    assert summary()["mesh"] == {"data": 2, "fsdp": 2, "model": 1}
    code, _, errors = cli("train", "digits", **settings, run__steps=30)
    assert (code, "Resuming at step 20" in errors) == (0, True), errors
    result, records = summary(), toy.records(Path("runs/digits"))
    assert result["skipped"] > 0
    assert records[-1]["loss_scale"] == 2**20 / 8 ** result["skipped"]
    assert result["eval"]["accuracy"] > 0.6
    code, _, errors = cli("train", "digits", **settings | {"precision__compute": "bfloat16"})
    assert (code, 'precision.compute was "float16"' in errors) == (2, True)


def test_a_users_own_model_and_data_with_retention(cli):
    settings = {"strategy__name": "mean", "run__steps": 60, "run__checkpoint_every": 10}
    settings |= {"run__eval_every": 10, "run__keep_last": 1, "run__keep_every": 40}
    assert cli("train", without_hidden(), **OWN, **settings, run__keep_best="loss")[0] == 0
    result, records = summary("runs/own"), toy.records(Path("runs/own"))
    assert result["eval"].keys() == {"loss", "examples"}
    assert result["eval"]["loss"] < 0.02 * records[0]["loss"]  # Needs BatchNorm's statistics.
    best = min(records[9::10], key=lambda record: record["eval"]["loss"])["step"]
    assert toy.saved_steps(Path("runs/own")) == sorted({best, 40, 60})


def test_early_stopping_keeps_the_best_and_other_data_is_refused(cli):
    x = np.random.default_rng(0).normal(size=(40, 30))  # Only noise, so it soon overfits.
    np.savez("noise.npz", x=x, y=np.arange(40) % 2)
    settings = SMALL | {"data__name": "arrays", "data__path": "noise.npz", "run__steps": 500}
    settings |= {"run__eval_every": 5, "early_stopping__patience": 2, "run__tensorboard": "true"}
    code, output, _ = cli("train", "digits", **settings)
    result, records = summary(), toy.records(Path("runs/digits"))
    best = min(records[4::5], key=lambda record: record["eval"]["loss"])["step"]
    assert (code, f"Step {best} was the best" in output) == (0, True)
    assert (result["stopped_early"], result["best_step"]) == (True, best)
    assert result["steps"] == best + 10
    assert list(Path("runs/digits/tensorboard").iterdir())
    assert cli("train", "digits", **settings)[0] == 0
    assert summary() == result

    np.savez("noise.npz", x=2 * x, y=np.arange(40) % 2)
    code, _, errors = cli("train", "digits", **settings)
    assert (code, "other data: preprocessing" in errors) == (2, True)


def test_a_profile_names_the_phases_of_the_chosen_steps(cli):
    settings = SMALL | {"run__cpu_devices": 2, "run__eval_every": 3, "run__checkpoint_every": 3}
    assert cli("train", "digits", "--profile", "3:5", **settings)[0] == 0
    trace = Path("runs/digits/profile/rank0.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {event.get("name", "").partition(":")[0] for event in events}
    on_host = ("data", "step", "evaluation", "checkpoint")
    assert {f"fnpar/{name}" for name in (*on_host, "optimizer", "adasum")} <= names
    assert names & {"fnpar/all_gather", "fnpar/swap"}  # The exchange picks one by size.
    steps = [event["args"]["step_num"] for event in events if "step_num" in event.get("args", {})]
    assert sorted(map(int, steps)) == [3, 4, 5]


def test_the_portable_path_is_announced_and_divergence_ends_the_run(cli, monkeypatch):
    monkeypatch.setattr(kernels, "resolve", lambda choice: "xla")
    monkeypatch.setattr(kernels, "unavailable_reason", lambda: "no compiler was found")
    settings = {"optimizer__learning_rate": 1e30, "run__steps": 500, "model__hidden": "[4]"}
    code, _, errors = cli("train", "digits", **SMALL | settings)
    assert "portable path: no compiler was found" in errors
    assert (code, "Lower the learning rate" in errors) == (2, True)
    assert not Path("runs/digits/summary.json").exists()


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("out", "", "Cannot use"),
        ("out/config.toml", "[mine]", "not written by fnpar"),
        ("out/config.toml", "format = 2", "upgrade fnpar"),
        ("out/checkpoints/5/file", "", "no config.toml"),
    ],
)
def test_a_folder_with_something_else_is_left_alone(cli, path, content, message):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)
    before = snapshot(".")
    code, _, errors = cli("train", "digits", "--out", "out")
    assert (code, message in errors) == (2, True), errors
    assert snapshot(".") == before


def test_a_configs_batch_grows_and_its_run_is_exported(cli):
    code, _, errors = cli("train", "digits", **SMALL, batch_growth__tolerance=0.1)
    assert code != 0
    assert "[batch_growth] Say how the batch grows" in errors
    errors = cli("plan", "digits", "--devices", 2, batch_growth__schedule="[[128, 191]]")[2]
    assert "[batch_growth] The schedule has a batch of 191" in errors
    settings = SMALL | {"batch_growth__schedule": "[[128, 192]]"}
    assert cli("train", "digits", **settings)[0] == 0
    sizes = [record["batch_size"] for record in toy.records(Path("runs/digits"))]
    assert (sizes, summary()["batch_size"]) == ([64] * 2 + [192] * 4, 192)
    assert "batch_growth.schedule was" in cli("train", "digits", **SMALL)[2]
    assert cli("export", "runs/digits")[0] == 0
