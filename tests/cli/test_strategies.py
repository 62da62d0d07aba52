"""Every command with every strategy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from fnpar import strategies
from tests.sweeps import slow

STRATEGIES = {
    "adaptive": '{ name = "local_sgd", period = 2, adaptive = true }',
    "adascale": '{ name = "adascale" }',
    "adasum": '{ name = "adasum" }',
    "adasum-period": '{ name = "adasum", period = 3 }',
    "adasum-groups": '{ name = "adasum", group_size = 2 }',
    "bmuf": '{ name = "bmuf", period = 3 }',
    "dgc": '{ name = "dgc", min_size = 8, sparsity = 0.5 }',
    "diloco": '{ name = "diloco", period = 3 }',
    "local": '{ name = "local", period = 3, rule = { name = "top_k", sparsity = 0.5 } }',
    "local_sgd": '{ name = "local_sgd", period = 3, warmup_steps = 1 }',
    "mean": '{ name = "mean" }',
    "one_bit_sgd": '{ name = "one_bit_sgd", min_size = 8 }',
    "power_sgd": '{ name = "power_sgd", rank = 1, min_size = 8 }',
    "sparse_loco": '{ name = "sparse_loco", period = 3, sparsity = 0.5, min_size = 8 }',
    "synchronous": '{ name = "synchronous", rule = { name = "mean", wire = "int8" } }',
}
CONFIG = """
data = { name = "arrays", path = "sides.npz", batch_size_per_replica = 4 }
model = { name = "mlp", hidden = [] }
optimizer = { name = "sgd", learning_rate = 0.3 }
schedule = { steps = 20 }
run = { replicas = 4, cpu_devices = 2, steps = 20, insight = INSIGHT }
compare = { replicas = [4] }
strategy = """


def test_the_sweep_has_every_strategy():
    names = {re.search(r'"(\w+)"', table)[1] for table in STRATEGIES.values()}
    assert names == set(strategies.__all__) - {"Strategy"}


def prepare(name, *, insight):
    x = np.random.default_rng(0).normal(size=(200, 6))
    np.savez("sides.npz", x=x, y=(x[:, 0] > 0).astype(int))
    np.save("new.npy", 3.0 * np.eye(6)[:1] * [[-1], [1]])
    Path("c.toml").write_text(CONFIG.replace("INSIGHT", insight) + STRATEGIES[name])


def succeed(cli, command):
    code, output, errors = cli(*command.split())
    assert code == 0, errors
    return output


def train_as_planned(cli, steps):
    plan = succeed(cli, "plan c.toml --devices 2")
    assert f"Finished {steps} steps" in succeed(cli, f"train c.toml --set run.steps={steps}")
    summary = json.loads(Path("runs/c/summary.json").read_text())
    assert summary["strategy"] in plan
    assert summary["bytes_per_step"] > 0
    assert "bytes_per_step" in Path("runs/c/events.jsonl").read_text()


def test_an_adaptive_period_is_planned_and_summarized(cli):
    prepare("adaptive", insight="false")
    train_as_planned(cli, 4)


@pytest.mark.parametrize("name", slow(*STRATEGIES))
def test_every_command(cli, name):
    prepare(name, insight="true")
    train_as_planned(cli, 4)  # The run then resumes in the middle of a period.
    succeed(cli, "train c.toml")
    resumed = json.loads(Path("runs/c/summary.json").read_text())
    table = succeed(cli, f"compare c.toml --strategies {STRATEGIES[name].split(chr(34))[1]}")
    (whole,) = Path("runs/c-compare").glob("*/*/summary.json")
    assert json.loads(whole.read_text()) == resumed
    assert f"{100 * resumed['eval']['accuracy']:.2f}" in table
    succeed(cli, "report runs/c runs/c-compare")
    assert "2 finished" in re.sub(r"\s+", " ", Path("report.html").read_text(encoding="utf-8"))
    succeed(cli, "export runs/c")
    lines = succeed(cli, "predict runs/c/export new.npy").splitlines()
    assert [line.split(",")[0] for line in lines] == ["prediction", "0", "1"]
