"""A client of the emulator: what test_resuming.py asks of a folder, in a bucket."""

import contextlib
import json
import sys
from pathlib import Path

from fnpar.checkpoints import absolute
from fnpar.cli.main import main
from tests.experiments.test_resuming import CONFIG, write_pets


def train(name, *arguments):
    return main(["train", "pets.toml", "--out", f"gs://pods/{name}", *arguments])


with contextlib.chdir(sys.argv[1]):
    write_pets()
    Path("pets.toml").write_text(CONFIG)
    (mine := absolute("gs://pods/mine/metrics.jsonl")).write_text("mine")
    assert (train("mine"), mine.read_text()) == (2, "mine")

    run, longer = absolute("gs://pods/run"), ("--set", "run.steps=4")
    assert train("run") == 0
    write_pets(rows=80)
    assert (train("run", *longer), train("run", *longer, "--new-data")) == (2, 0)
    assert main(["export", str(run), "--step", "2", "--out", "model"]) == 0
    assert json.loads(Path("model/data.json").read_text())["train_examples"] < 40

    log = (run / "metrics.jsonl").read_text()
    (run / "checkpoints").rmtree()
    assert train("run") == 0
    assert (run / "metrics-superseded-1.jsonl").read_text() == log
    assert main(["export", str(run), "--out", "model"]) == 0
    assert json.loads(Path("model/data.json").read_text())["train_examples"] > 40
    assert main(["compare", "pets.toml", "--out", "gs://pods/sweep"]) == 0
    assert main(["compare", "pets.toml", "--out", "gs://pods/sweep"]) == 0
