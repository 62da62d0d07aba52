"""Two real processes on loopback. What they do is in `ranks.py`."""

import json
import shutil
import signal
import socket

import pytest

from fnpar.checkpoints import FolderLock
from tests.checkpoints.support import flip, names, output_of, python, restore, state_at
from tests.replicas import assert_same_bits


def start(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    job = {"FNPAR_PROCESSES": "2", "FNPAR_COORDINATOR": address}
    return [python("-m", "tests.checkpoints.ranks", *arguments, FNPAR_RANK=r, **job) for r in "01"]


def listed(step):
    return list(json.loads((step / "manifest.json").read_text())["files"])


def run(started_by, folder, wait):
    """Starts the ranks, has `wait` see them end, and checks what `agree` has left."""
    for name in ("other", "second"):
        shutil.copytree(folder, folder.with_name(name))
    flip(folder / "3" / listed(folder / "3")[1])  # In the share that rank 1 checks.
    with FolderLock(locked := folder.with_name("locked")):
        wait(*start(started_by, folder, locked, folder.with_name("second")))
    assert names(folder) == ["3", "4", "damaged-3"]
    assert any("process_1" in name for name in listed(folder / "4"))
    assert_same_bits(restore(folder), state_at(4))


@pytest.mark.slow
def test_all_ranks_have_the_same_outcome_after_fnpars_init(folder):
    run("fnpar", folder, output_of)


def test_all_ranks_have_the_same_outcome_and_then_one_is_killed_while_saving(folder):
    def wait(survivor, victim):
        try:
            errors = survivor.communicate(timeout=240)[1] + victim.communicate(timeout=60)[1]
        finally:
            survivor.kill()
            victim.kill()
        assert (survivor.returncode, victim.returncode) == (0, -signal.SIGKILL), errors
        assert "Traceback" not in errors

    run("jax", folder, wait)
    assert_same_bits(restore(second := folder.with_name("second")), state_at(4))
    assert names(second) == ["2", "3", "4"]
