"""Two real processes on loopback. What they do is in `ranks.py`."""

import json
import shutil
import signal
import socket

from fnpar.checkpoints.lock import FolderLock
from tests.checkpoints.support import flip, names, output_of, python, restore, state_at
from tests.replicas import assert_same_bits


def start(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    job = {"FNPAR_PROCESSES": "2", "FNPAR_COORDINATOR": address}
    return [python("-m", "tests.checkpoints.ranks", *arguments, FNPAR_RANK=r, **job) for r in "01"]


def listed(step):
    return list(json.loads((step / "manifest.json").read_text())["files"])


def test_all_ranks_have_the_same_outcome(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "other")
    flip(folder / "3" / listed(folder / "3")[1])  # In the share that rank 1 checks.
    with FolderLock(tmp_path / "locked"):
        output_of(*start("agree", folder, tmp_path / "locked"))
    assert names(folder) == ["3", "4", "damaged-3"]
    assert any("process_1" in name for name in listed(folder / "4"))
    assert_same_bits(restore(folder), state_at(4))


def test_a_rank_killed_while_saving(folder):
    survivor, victim = start("lose", folder)
    try:
        _, errors = survivor.communicate(timeout=240)
        victim.communicate(timeout=60)
    finally:
        survivor.kill()
        victim.kill()
    assert (survivor.returncode, victim.returncode) == (0, -signal.SIGKILL), errors
    assert_same_bits(restore(folder), state_at(4))
    assert names(folder) == ["2", "3", "4"]
