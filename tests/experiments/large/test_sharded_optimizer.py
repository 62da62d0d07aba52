"""A sharded optimizer, from a config."""

import json
import sys

import pytest

from fnpar.experiments.config import load_config
from fnpar.experiments.planning import plan
from tests.experiments.large.runs import command

SETTINGS = ["strategy.name=mean", "model.hidden=[9]", "run.replicas=2", "run.microbatches=2"]
SHARDED = ["strategy.shard_optimizer=true", "run.shard_gradients=true"]


def test_a_plan_counts_the_slices_and_a_scatter_for_each_microbatch():
    def figures(*settings):
        rows, _ = plan(load_config("digits", [*SETTINGS, "model.hidden=[512]", *settings]), 2)
        labels = "  parameters", "State per device", "Sent per step and device"
        return [int(rows[x].partition("(")[2].split()[0].replace(",", "")) for x in labels]

    parameters, whole, sent = figures()
    _, state, more = figures(*SHARDED)
    assert state - parameters == pytest.approx((whole - parameters) / 2, rel=0.01)
    assert more == pytest.approx(1.5 * sent, rel=0.01)


@pytest.mark.slow
def test_two_processes_train_it_and_one_resumes_and_exports_it_whole(tmp_path):
    def train(out, steps, *settings):
        given = *SETTINGS, "schedule.steps=6", f"run.steps={steps}", *settings
        return ["train", "digits", "--out", str(tmp_path / out), *(f"--set={x}" for x in given)]

    launch = ["launch", "-n", "2", "--max-restarts", "0", "--", sys.executable, "-m", "fnpar"]
    command(*launch, *train("sharded", 3, *SHARDED, "run.cpu_devices=1"))
    planned = plan(load_config("digits", [*SETTINGS, *SHARDED]), 2)[0]["Sent per step and device"]
    start = (tmp_path / "sharded/events.jsonl").read_text().partition("\n")[0]
    for record in start, (tmp_path / "sharded/summary.json").read_text():
        assert f"({json.loads(record)['bytes_per_step']:,} bytes)" in planned
    command("export", str(tmp_path / "sharded"))
    assert "Resuming at step 3" in command(*train("sharded", 6, "run.cpu_devices=1"))
    command(*train("whole", 6, "run.cpu_devices=1"))
    ours, whole = (
        json.loads((tmp_path / x / "summary.json").read_text()) for x in ("sharded", "whole")
    )
    assert ours["eval"] == pytest.approx(whole["eval"], rel=1e-4)
