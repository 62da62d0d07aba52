"""Run on a small file system of its own, which it fills and then makes read-only."""

import contextlib
import ctypes
import errno
import os
import sys
from pathlib import Path

import jax
import pytest

import fnpar
from tests.checkpoints.support import flip, largest, names, restore, save_steps, state_at
from tests.replicas import assert_same_bits

MS_RDONLY, MS_REMOUNT = 1, 32


def main(disk):
    jax.config.update("jax_num_cpu_devices", 2)
    folder, ballast = disk / "checkpoints", disk / "ballast"
    save_steps(folder, 1, 2)
    with contextlib.suppress(OSError):
        ballast.write_bytes(bytes(2 << 20))
    assert_same_bits(restore(folder), state_at(2))

    # A page more each time, so that the disk runs out at every write of a save in turn.
    failures = []
    while "3" not in names(folder):
        try:
            save_steps(folder, 3)
        except OSError as error:
            steps = fnpar.Checkpointer(folder).steps()
            failures.append((error.errno, "Free some space" in str(error), *steps))
            os.truncate(ballast, ballast.stat().st_size - 4096)
    assert len(failures) > 5
    assert set(failures) == {(errno.ENOSPC, True, 1, 2)}, failures
    assert names(folder) == ["1", "2", "3"]
    assert_same_bits(restore(folder), state_at(3))

    flip(largest(folder / "3"))
    assert ctypes.CDLL(None).mount(None, bytes(disk), None, MS_REMOUNT | MS_RDONLY, None) == 0
    with pytest.warns(RuntimeWarning, match="3 is damaged"):
        assert_same_bits(restore(folder), state_at(2))
    for place in (folder, disk / "new"):
        with pytest.raises(OSError, match=r"Could not save step 4 .*Read-only file system"):
            save_steps(place, 4)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
