"""Whole runs of `fnpar train`, disturbed, against one that was not."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from fnpar.cluster.addresses import free_port
from tests.cluster.processes import FNPAR, MPIRUN, Starter, wait_until

pytestmark = pytest.mark.slow

STEPS = 300
TRAIN = [*FNPAR, "train", "digits", "--out=run", f"--set=run.steps={STEPS}"]
TRAIN += ["--set=run.checkpoint_every=20", "--set=run.eval_every=1000"]
ANNOUNCED = ["sh", "-c", 'echo ready $$; exec "$@"', "sh", *TRAIN]
TRAINING = r"step \d+/\d+ +loss"


def outcome(folder):
    """The summary and each step's loss, from a log that must have every step once."""
    records = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == list(range(1, STEPS + 1))
    return json.loads((folder / "run/summary.json").read_text()), [r["loss"] for r in records]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, bytecode):
    with contextlib.closing(Starter(tmp_path_factory.mktemp("calm"), bytecode)) as start:
        start.launch("-n 2 --max-restarts 0", *TRAIN).exits_with(0)
    summary, losses = outcome(start.folder)
    assert summary["processes"] == 2
    return summary, losses


def test_kills_and_a_stop_do_not_change_the_result(start, tmp_path, undisturbed):
    checkpoints = tmp_path / "run/checkpoints"
    job = start.launch("-n 2", *ANNOUNCED)

    def is_saving_again():
        names = os.listdir(checkpoints) if checkpoints.exists() else []
        return any(map(str.isdecimal, names)) and any("unfinished" in name for name in names)

    wait_until(is_saving_again, lambda: job.output)
    os.kill(job.pids(2)[0], signal.SIGKILL)
    job.expect(r"(?s)Restart 1.*?Resuming.*?" + TRAINING)
    os.kill(job.pids(4)[1], signal.SIGKILL)
    job.expect(r"(?s)Restart 2.*?Resuming.*?" + TRAINING)
    os.kill(job.pids(6)[1], signal.SIGTERM)
    (stopped,) = job.exits_with(143).find(r"Stopped at step (\d+)")
    assert job.find(r"Rank (\d) was killed by SIGKILL") == ["0", "1"]

    assert start.launch("-n 2", *TRAIN).exits_with(0).find(r"Resuming at step (\d+)") == [stopped]
    assert outcome(tmp_path) == undisturbed


def test_standbys_hold_no_device_and_resume_without_compiling(start, tmp_path, undisturbed):
    env = {"FNPAR_STANDBYS": 1, "FNPAR_CACHE": "cache"}
    job = start.launch("-n 2 --log-dir logs", *TRAIN, env=env)

    def ranks():
        logs = [(tmp_path / f"logs/rank-{rank}.log").read_text() for rank in range(2)]
        return [int(re.findall(r"process (\d+) ---", log)[-1]) for log in logs]

    def idle_standbys():
        children = psutil.Process(job.popen.pid).children()
        found = [child for child in children if child.pid not in first]
        with contextlib.suppress(psutil.Error):
            return len(found) == 2 and not any(x.cpu_percent(0.5) for x in found) and found

    job.expect(TRAINING)
    first = ranks()
    wait_until(lambda: (tmp_path / "run/checkpoints/20").exists())
    for pid in first:  # Or the run could end before the standbys are ready.
        os.kill(pid, signal.SIGSTOP)
    standbys = wait_until(idle_standbys)
    for standby in standbys:
        assert "jaxlib" in Path(f"/proc/{standby.pid}/maps").read_text()
        threads = Path(f"/proc/{standby.pid}/task").glob("*/comm")
        assert not any("XLA" in name.read_text() for name in threads)
    programs = set(tmp_path.glob("cache/*/*"))
    os.kill(first[1], signal.SIGKILL)
    job.expect(r"(?s)Restart 1.*?Resuming.*?" + TRAINING)
    assert set(tmp_path.glob("cache/*/*")) == programs
    assert set(ranks()) == {standby.pid for standby in standbys}
    job.exits_with(0)
    assert outcome(tmp_path) == undisturbed


def test_a_run_goes_on_at_another_size(start, tmp_path, undisturbed):
    alone = start(*TRAIN)
    alone.expect(TRAINING)
    alone.signal(signal.SIGINT)
    (stopped,) = alone.exits_with(130).find(r"Stopped at step (\d+)")

    # Of four processes the last always fails, and 8 replicas do not split over three.
    broken = ["sh", "-c", '[ "$FNPAR_LOCAL_RANK" != 3 ] && exec "$@"', "sh", *TRAIN]
    job = start.launch("-n 4 --min-processes 2", *broken).exits_with(0)
    assert job.find(r"Resuming at step (\d+)") == [stopped]
    summary, losses = outcome(tmp_path)
    assert summary["processes"] == 2
    np.testing.assert_allclose(losses, undisturbed[1], atol=2e-3)


def test_adasum_grows_from_two_processes_to_four(start, tmp_path, undisturbed):
    options = f"-n 2 --nodes 2 --coordinator 127.0.0.1:{free_port()} --min-processes 2"
    command = "env", "-u", "FNPAR_JOIN_TIMEOUT", *ANNOUNCED
    hasty = {"FNPAR_JOIN_TIMEOUT": 1}
    first = start.launch(f"{options} --node-rank 0 --max-restarts 0", *command, env=hasty)
    first.pids(2)
    second = start.launch(f"{options} --node-rank 1", *command)
    first.expect("Resuming")
    second.exits_with(0)
    (stopped,) = first.exits_with(0).find(r"Stopped at step (\d+), which is saved")
    assert first.find(r"Resuming at step (\d+)") == [stopped]
    summary, losses = outcome(tmp_path)
    assert summary["processes"] == 4
    assert losses[: int(stopped)] == undisturbed[1][: int(stopped)]
    np.testing.assert_allclose(losses, undisturbed[1], atol=2e-3)


def test_ranks_with_different_seeds_are_refused_before_anything_is_written(start, tmp_path):
    job = start.launch("-n 2", "sh", "-c", 'exec "$@" --set=run.seed=$FNPAR_RANK', "sh", *TRAIN)
    assert job.exits_with(2).find(r"fnpar: Rank .*seed is 1 on rank 1, but 0 on rank 0")
    assert "Restart" not in job.output
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_mpirun_gives_the_same_result(start, tmp_path, undisturbed):
    start(*MPIRUN.split(), *TRAIN).exits_with(0)
    assert outcome(tmp_path) == undisturbed


def test_two_hosts_survive_a_cut_link(start):
    if (
        not (shutil.which("ip") and shutil.which("unshare"))
        or start("unshare", "--net", "--mount", "true").popen.wait()
    ):
        pytest.skip("needs iproute2, and root for network namespaces")
    script = start(Path(__file__).parents[2] / "scripts/two_hosts.sh", sys.executable)
    try:
        assert "the same parameters after a cut link" in script.exits_with(0).output
    finally:
        script.signal(signal.SIGTERM)  # Unlike a kill, lets it remove its namespaces.
        script.popen.wait()


def test_slurm_stops_resumes_and_reports_exit_codes(start):
    if (
        not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip", "unshare")))
        or start("unshare", "--net", "--mount", "true").popen.wait()
    ):
        pytest.skip("needs Slurm, iproute2, and root for namespaces")
    script = start(Path(__file__).parents[2] / "scripts/one_node_slurm.sh", sys.executable)
    for stage in ("Saved after gracious preempt", "Stopped at step", "Resuming at step"):
        script.expect(stage)
    assert "the same parameters as under fnpar launch" in script.exits_with(0).output
