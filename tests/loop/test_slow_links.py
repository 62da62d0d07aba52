"""A compressed strategy and one with local steps give on two processes what they give on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.loop import toy
from tests.loop.shipped_ranks import NAMES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow_links")
    env = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    launcher = [sys.executable, "-m", "fnpar", "launch", "-n", "2", "--max-restarts", "0", "--"]
    jobs = [
        subprocess.Popen(
            [*prefix, sys.executable, "-m", "tests.loop.shipped_ranks", str(folder / name)],
            cwd=Path(__file__).parents[2],
            env=env,
        )
        for name, prefix in {"one": [], "two": launcher}.items()
    ]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
            job.wait()
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_two_processes_match_one(runs, name):
    folders = [runs / count / name for count in ("one", "two")]
    one, two = (json.loads((folder / "summary.json").read_text()) for folder in folders)
    assert (one["processes"], two["processes"]) == (1, 2)
    assert one["bytes_per_step"] == 0
    assert 0 < two["bytes_per_step"] < 4 * (64 * 32 + 32 + 32 * 10 + 10) / 4
    assert two["eval"]["loss"] == pytest.approx(one["eval"]["loss"], rel=1e-3)

    alone, together = ([record["loss"] for record in toy.records(x)] for x in folders)
    assert len(alone) == 36
    assert alone[-1] < 0.9 * alone[0]
    assert together == pytest.approx(alone, rel=1e-3)
