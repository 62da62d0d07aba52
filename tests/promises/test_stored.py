"""What a release stored opens whole in every later one. `record.py` wrote the archives."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fnpar
from tests.promises import layouts, runs
from tests.promises.record import CHECKED_AT, SAVED_AT, STORED, batches

ARCHIVES = [
    pytest.param(path, id=path.name, marks=[] if "0a6ce15" in path.name else [pytest.mark.slow])
    for path in sorted(STORED.glob("*.tar.xz"))
]


@pytest.fixture(scope="module", params=ARCHIVES)
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def command(unpacked, cli):
    shutil.copytree(unpacked, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("iterator"))
    return cli


def read(path):
    return json.loads(Path(path).read_text())


def test_the_first_release_is_there():
    """The one named for a commit is from the release itself, the other from shortly before it."""
    assert (STORED / "0.1.tar.xz").is_file()
    assert (STORED / "0.1-0a6ce15.tar.xz").is_file()


@pytest.mark.parametrize("name", layouts.layouts())
def test_a_checkpoint_goes_on_as_it_did(unpacked, name):
    """Optimizers, residuals and half-done periods show in where the next steps lead."""
    with fnpar.Checkpointer(unpacked / "checkpoints" / name) as checkpoints:
        state = checkpoints.restore(layouts.layouts()[name](fnpar.TrainState.abstract))
        assert checkpoints.extra == {"layout": name}
    with np.load(unpacked / "expected.npz") as expected:
        np.testing.assert_allclose(layouts.visible(state), expected[f"{name} saved"], rtol=1e-6)
        later = layouts.visible(layouts.trained(state, SAVED_AT, CHECKED_AT))
        np.testing.assert_allclose(later, expected[f"{name} later"], rtol=1e-3, atol=1e-4)


def test_fit_resumes_in_an_iterator(unpacked, tmp_path):
    folder = shutil.copytree(unpacked / "iterator", tmp_path / "run")
    state = layouts.layouts()["mean"](fnpar.TrainState.abstract)
    state = fnpar.fit(layouts.step, state, batches(), steps=CHECKED_AT, directory=folder)
    with np.load(unpacked / "expected.npz") as expected:
        np.testing.assert_allclose(layouts.visible(state), expected["mean later"], atol=1e-4)


def test_the_steps_of_format_1_are_never_deleted(unpacked, tmp_path):
    """It does not say which of them were kept on purpose."""
    folder = shutil.copytree(unpacked / "checkpoints" / "mean", tmp_path / "run")
    is_first = read(folder / f"{SAVED_AT}/manifest.json")["format"] == 1
    with fnpar.Checkpointer(folder, keep_last=1) as checkpoints:
        state = checkpoints.restore(layouts.layouts()["mean"](fnpar.TrainState.abstract))
        for step in (8, 9):
            checkpoints.save(state.replace(step=step))
        assert checkpoints.steps() == [SAVED_AT] * is_first + [9]


def fields(path):
    """The keys in a JSON or JSON Lines file, at any depth."""

    def keys(value, prefix):
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield from (f"{prefix}{key}", *keys(inner, f"{prefix}{key}/"))
        for inner in value if isinstance(value, list) else ():
            yield from keys(inner, prefix)

    lines = Path(path).read_text().splitlines()
    return set(keys(list(map(json.loads, lines)) if path.endswith("l") else read(path), ""))


def test_every_field_that_was_written_still_is(command):
    assert command("train", "pets.toml", "--out", "new/run")[0] == 0
    assert command("export", "new/run", "--out", "new/export")[0] == 0
    assert command("compare", "pets.toml", "--out", "new/comparison")[0] == 0
    logs = ("summary.json", "data.json", "metrics.jsonl", "events.jsonl")
    for path in (*(f"run/{x}" for x in logs), "export/manifest.json", "comparison/compare.json"):
        assert fields(path) - fields(f"new/{path}") == set(), path


def test_a_run_resumes_and_a_comparison_is_found_finished(command):
    assert (
        command("train", "pets.toml", "--out", "run", run__steps=12, run__insight="false")[0] == 0
    )
    scores, expected = (read(f"{name}/summary.json")["eval"] for name in ("run", "longer"))
    if "auc" not in expected:  # Which 0.1 did not give.
        del scores["auc"]
    assert scores == pytest.approx(expected, rel=1e-3)
    (stored,) = read("comparison/compare.json")["runs"]
    code, table, errors = command("compare", "pets.toml", "--out", "comparison")
    assert (code, errors, f"{100 * stored['eval']['accuracy']:.2f}" in table) == (0, "", True)
    assert "such as comparison/mean/" in command("export", "comparison")[2]
    assert command("export", "run", "--step", "5")[0] == 0
    assert command("report", "longer", "comparison")[::2] == (0, "")
    assert "layers/0/kernel" in Path("report.html").read_text(encoding="utf-8")


def test_a_run_knows_its_file_by_its_fingerprint_or_else_by_name(command):
    expected = (0, False) if "fingerprint" in read("run/data.json") else (2, True)
    shutil.copy("pets.csv", "other.csv")
    code, _, errors = command("train", "pets.toml", "--out", "run", data__path="other.csv")
    assert (code, "other data: data.path" in errors) == expected, errors
    assert command("train", "pets.toml", "--out", "run", data__path="./pets.csv")[0] == 0


def test_an_export_predicts_as_it_did_and_can_be_renewed(command):
    def check(export):
        code, _, errors = command("predict", export, "pets.csv", "--out", "now.npy")
        if code and "renew it" in errors:  # JAX has dropped the stored program's version.
            return False
        np.testing.assert_allclose(np.load("now.npy"), np.load("predictions.npy"), atol=1e-5)
        Path("now.npy").unlink()
        return True

    check("export")
    assert command("export", "export")[0] == command("export", "run")[0] == 0
    assert check("export")
    assert check("run/export")
    assert b".py" not in Path("export/forward.jax").read_bytes()


@pytest.mark.parametrize("name", runs.RUNS)
@pytest.mark.parametrize("release", ["0.2"])
def test_a_run_with_tables_adapters_or_residuals_goes_on_as_it_did(cli, release, name):
    with tarfile.open(STORED / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")

    def check(expected):
        assert cli("predict", f"{name}/export", runs.RUNS[name][1], "--out", "now.npy")[0] == 0
        np.testing.assert_allclose(np.load("now.npy"), np.load(expected), rtol=1e-4, atol=1e-6)

    assert cli("export", f"{name}/export")[0] == 0  # JAX drops a stored program's version.
    check(f"{name}.npy")
    settings = {"run__steps": runs.ENDS_AT, "run__cpu_devices": 2}
    assert cli("train", f"{name}.toml", "--out", name, **settings)[0] == 0
    events = Path(name, "events.jsonl").read_text().splitlines()
    assert json.loads(events[-2])["step"] >= runs.STOPPED_AT
    assert cli("export", name)[0] == 0
    check(f"{name}-later.npy")


@pytest.mark.parametrize("name", ["acprop", pytest.param("prodigy", marks=pytest.mark.slow)])
def test_a_run_that_may_no_longer_train_still_exports(cli, name):
    """The release trained these under bmuf and Adasum, and stopped in the middle of a period."""
    with tarfile.open(STORED / "refused" / "0.1-0a6ce15.tar.xz") as archive:
        archive.extractall(filter="data")
    assert cli("export", name)[0] == 0
    assert cli("predict", f"{name}/export", "pets.csv", "--out", "now.npy")[0] == 0
    np.testing.assert_allclose(np.load("now.npy"), np.load(f"{name}.npy"), rtol=1e-4, atol=1e-5)
    code, _, errors = cli("train", f"{name}.toml", "--out", "again")
    assert (code, f"optax.contrib.{name}" in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("run/config.toml", ["train", "pets.toml", "--out", "run"]),
        ("run/data.json", ["train", "pets.toml", "--out", "run"]),
        ("run/data.json", ["export", "run"]),
        ("run/summary.json", ["report", "run"]),
        ("comparison/compare.json", ["compare", "pets.toml", "--out", "comparison"]),
        ("comparison/compare.json", ["report", "comparison"]),
        ("export/manifest.json", ["predict", "export", "pets.csv"]),
    ],
)
def test_a_newer_format_is_refused(command, file, arguments):
    """That of a checkpoint is tested in tests/checkpoints."""
    Path(file).write_text(re.sub(r'("format": |format = )\d+', r"\g<1>99", Path(file).read_text()))
    code, _, errors = command(*arguments)
    assert (code, "format 99" in errors, "upgrade fnpar" in errors) == (2, True, True), errors
