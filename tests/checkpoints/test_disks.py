"""A failing disk costs at most the step that is being saved."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnpar
from fnpar.checkpoints import arrays, store
from tests.checkpoints.support import (
    files_limited_to,
    filled,
    names,
    output_of,
    python,
    restore,
    save_steps,
    state_at,
    template,
    usual,
)
from tests.replicas import assert_same_bits


def test_a_failed_write_is_raised_by_the_next_call_and_can_be_repeated(tmp_path, capfd, caplog):
    """Nothing else is heard of it, though other arrays are still on their way."""
    shapes = template(1, 1, [np.ones(n, np.float32) for n in (3_000_000, *[20_000] * 20)])
    first, second = filled(shapes, 1), filled(shapes, 2)
    with fnpar.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        checkpoints.save(first)
        checkpoints.wait()
        with files_limited_to(10_000_000):
            checkpoints.save(second)
            with pytest.raises(OSError, match=r"save step 2 .*too large.*intact") as caught:
                checkpoints.save(filled(shapes, 3))
        assert caught.value.errno == errno.EFBIG
        assert checkpoints.steps() == [1]
        checkpoints.save(second)
    assert names(tmp_path) == ["2"]
    assert_same_bits(restore(tmp_path, shapes), second)
    assert (capfd.readouterr().err, caplog.records) == ("", [])


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_failed_save_does_not_hide_the_error_that_ends_the_run(folder, monkeypatch):
    def run():
        with fnpar.Checkpointer(folder) as checkpoints:
            checkpoints.save(state_at(4))
            raise KeyError("first")

    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(KeyError, match=r"Step 4 was not saved.*Input/output"):
        run()
    assert names(folder) == ["1", "2", "3"]


def test_a_folder_that_cannot_be_written_is_restored_and_refuses_a_save(folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    monkeypatch.setattr(store.Store, "begin", failing(errno.EROFS))
    with fnpar.Checkpointer(folder) as checkpoints:
        assert_same_bits(checkpoints.restore(usual()), state_at(3))
        assert names(folder) == ["1", "2", "3"]
        with pytest.raises(OSError, match=r"save step 4 .*Read-only file system.*can write to"):
            checkpoints.save(state_at(4))


def test_a_failed_deletion_does_not_fail_the_save(folder, monkeypatch):
    monkeypatch.setattr(store.Store, "delete", failing(errno.EPERM))
    with pytest.warns(RuntimeWarning, match="older ones were not deleted"):
        save_steps(folder, 4)
    assert names(folder) == ["1", "2", "3", "4"]


@pytest.mark.slow
def test_a_real_full_disk_and_a_real_read_only_one(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"']
    mounted.append(str(tmp_path))
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("This user may not make a mount namespace.")
    output_of(python("-m", "tests.checkpoints.small_disk", tmp_path, prefix=mounted))


@pytest.mark.skipif(sys.platform != "linux", reason="It needs LD_PRELOAD.")
def test_a_file_system_without_locks_links_or_renames_of_folders(tmp_path):
    """The same process shows that Orbax is not heard, and that a forgotten close loses nothing."""
    source, library = Path(__file__).with_name("poor_disk.c"), tmp_path / "poor_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    output_of(python("-m", "tests.checkpoints.poor_disk", tmp_path, LD_PRELOAD=str(library)))
    assert_same_bits(restore(tmp_path / "unclosed"), state_at(4))


@pytest.mark.parametrize(
    ("module", "name", "code"),
    [
        (os, "mkdir", errno.EROFS),
        (os, "fsync", errno.EIO),
        (arrays.Writer, "finalize", errno.ENOLCK),
        (os, "rmdir", errno.EPERM),
    ],
)
def test_a_check_meets_what_a_save_would(folder, monkeypatch, module, name, code):
    with fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.check(usual())
        assert names(folder) == [".lock", "1", "2", "3"]
        monkeypatch.setattr(module, name, failing(code))
        with pytest.raises(OSError, match=f"Cannot save checkpoints in.*{os.strerror(code)}"):
            checkpoints.check()
        monkeypatch.undo()
    assert names(folder) == ["1", "2", "3"]


def test_a_check_refuses_a_state_that_is_larger_than_the_disk(tmp_path):
    huge = template(params=jax.ShapeDtypeStruct((2**25, 2**25), np.float32))
    with pytest.raises(OSError, match=r"one takes [\d,]+ bytes, and [\d,]+ are free. Free some"):
        fnpar.Checkpointer(tmp_path).check(huge)
