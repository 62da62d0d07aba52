"""A folder takes one run at a time."""

import errno
import fcntl
import os
import signal

import pytest

import fnpar
from fnpar.checkpoints import FolderLock
from tests.checkpoints.support import (
    PARAMS,
    names,
    python,
    restore,
    state_at,
    usual,
)
from tests.replicas import assert_same_bits


def test_a_second_run_is_refused_but_may_read_parameters(folder):
    with fnpar.Checkpointer(folder) as first, fnpar.Checkpointer(folder) as second:
        first.restore(usual())
        for call in (lambda: second.restore(usual()), lambda: second.save(state_at(9))):
            with pytest.raises(fnpar.UsageError, match=rf"Another run \(process {os.getpid()} on"):
                call()
        assert_same_bits(second.restore_params(PARAMS), state_at(3).params)
    assert int(restore(folder).step) == 3


def test_a_checkpointer_that_is_dropped_unlocks_the_folder(folder):
    for _ in range(2):
        assert int(fnpar.Checkpointer(folder).restore(usual()).step) == 3
    assert names(folder) == ["1", "2", "3"]


def test_the_lock_dies_with_its_process_though_a_forked_child_lives(tmp_path):
    program = """if True:
        import importlib.util, os, sys
        # The package's other modules, and asking which process is the first, would import JAX.
        package = importlib.util.find_spec("fnpar.checkpoints")
        sys.modules[package.name] = importlib.util.module_from_spec(package)
        from fnpar.checkpoints import lock
        lock.on_first_process = lambda action: action()
        with lock.FolderLock(sys.argv[1]):
            if os.fork() == 0:
                sys.exit()  # A child that leaves in order must not unlock.
            os.wait()
            if os.fork() == 0:
                print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    with python("-c", program, tmp_path) as holder:  # The child ends when its input is closed.
        assert holder.stdout.readline() == "forked\n"
        with pytest.raises(fnpar.UsageError, match=f"process {holder.pid}"), FolderLock(tmp_path):
            pass
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        with FolderLock(tmp_path):
            assert names(tmp_path) == [".lock"]
    assert names(tmp_path) == []


def test_a_lock_file_that_its_holder_has_just_removed_locks_nothing(tmp_path, monkeypatch):
    first, flock = FolderLock(tmp_path).__enter__(), fcntl.flock

    def after_release(*arguments):
        first.__exit__()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_release)
    with FolderLock(tmp_path), pytest.raises(fnpar.UsageError), FolderLock(tmp_path):
        pass


@pytest.mark.parametrize("writable", [True, False], ids=["own", "another user's"])
def test_the_lock_is_flock_on_the_file_as_in_every_release(tmp_path, monkeypatch, writable):
    file, access = tmp_path / ".lock", os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: (writable or path != file) and access(path, mode)
    )
    file.write_text("process 1 on there")
    with file.open() as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(fnpar.UsageError, match=r"\(process 1 on there\)"), FolderLock(tmp_path):
            pass
    with FolderLock(tmp_path), file.open() as theirs, pytest.raises(BlockingIOError):
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert names(tmp_path) == []


def test_an_object_store_is_not_locked(tmp_path, monkeypatch):
    monkeypatch.setattr("fnpar.checkpoints.lock.is_local", lambda path: False)
    with FolderLock(tmp_path / "bucket"), FolderLock(tmp_path / "bucket"):
        assert names(tmp_path) == []


def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.warns(RuntimeWarning, match="has no locks"), FolderLock(tmp_path):
        pass
