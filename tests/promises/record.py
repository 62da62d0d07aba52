"""Stores what this version writes, for every later one to open.

    python -m tests.promises.record 0.2

Run it on the oldest supported JAX when a format gets a new version. An archive of a release is
never changed or removed.
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import fnpar
from fnpar.cli.main import main
from tests.promises import layouts, runs

STORED = Path(__file__).with_name("stored").resolve()
SAVED_AT, CHECKED_AT = 3, 7

CONFIG = """
data = { name = "table", path = "pets.csv", label = "kind", batch_size_per_replica = 2 }
model = { name = "mlp", hidden = [4], batch_norm = "synchronized" }
optimizer = { name = "sgd", learning_rate = 0.1, momentum = 0.9 }
schedule = { decay = "linear", steps = 12 }
strategy = { name = "adasum", period = 2 }
run = { replicas = 4, steps = 5, eval_every = 5, insight_every = 1 }
early_stopping = { patience = 9 }
compare = { strategies = ["mean"], replicas = [2] }
"""


def command(*arguments):
    assert main(list(arguments)) == 0


def batches():
    return (layouts.values(1 + number, 4) for number in range(CHECKED_AT))


def record_checkpoints():
    expected = {}
    for name, build in layouts.layouts().items():
        state = layouts.trained(build(fnpar.TrainState.create), 0, SAVED_AT)
        with fnpar.Checkpointer(Path("checkpoints", name)) as checkpoints:
            checkpoints.save(state, extra={"layout": name})
        expected[f"{name} saved"] = layouts.visible(state)
        expected[f"{name} later"] = layouts.visible(layouts.trained(state, SAVED_AT, CHECKED_AT))
    np.savez("expected.npz", **expected)
    state = layouts.layouts()["mean"](fnpar.TrainState.create)
    fnpar.fit(layouts.step, state, batches(), steps=SAVED_AT, directory="iterator")


def record_runs():
    rows = [f"{i % 13},{['red', 'tan'][i % 2]},{['cat', 'dog'][i % 13 > 6]}" for i in range(60)]
    Path("pets.csv").write_text("\n".join(["weight,coat,kind", *rows]))
    Path("pets.toml").write_text(CONFIG)
    command("train", "pets.toml", "--out", "run")
    command("train", "pets.toml", "--out", "longer", "--set", "run.steps=12")
    command("compare", "pets.toml", "--out", "comparison")
    command("export", "run", "--out", "export")
    command("predict", "export", "pets.csv", "--out", "predictions.npy")


def record_further_runs():
    runs.write_files()
    for name, (_, examples) in runs.RUNS.items():
        train = "train", f"{name}.toml", "--out"
        command(*train, name)
        command("export", name)
        command("predict", f"{name}/export", examples, "--out", f"{name}.npy")
        with tempfile.TemporaryDirectory() as longer:
            command(*train, longer, "--set", f"run.steps={runs.ENDS_AT}")
            command("export", longer)
            command("predict", f"{longer}/export", examples, "--out", f"{name}-later.npy")


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.startswith("./longer/checkpoints") else member


if __name__ == "__main__":
    fnpar.init(cpu_devices=4)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_checkpoints()
        record_runs()
        record_further_runs()
        with tarfile.open(STORED / f"{sys.argv[1]}.tar.xz", "x:xz") as archive:
            archive.add(".", filter=anonymous)
