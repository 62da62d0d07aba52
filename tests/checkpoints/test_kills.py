"""A kill costs at most the step that is being saved."""

import builtins
import contextlib
import functools
import os
import shutil
import threading

import pytest

from fnpar.checkpoints import store
from tests.checkpoints.support import (
    flip,
    largest,
    names,
    restore,
    save_steps,
    state_at,
    usual,
)
from tests.replicas import assert_same_bits


@contextlib.contextmanager
def as_if_killed(folder, into):
    """Copies `folder` before each change that Python makes to it: all that a kill could leave."""
    copies, busy = [], threading.RLock()
    seen, copying = set(), []

    def copy_first(change, *arguments, **options):
        with busy:
            if not copying:
                copying.append(None)
                with contextlib.suppress(OSError):  # TensorStore may be renaming a file.
                    if (listing := frozenset(folder.rglob("*"))) not in seen:
                        seen.add(listing)
                        copies.append(shutil.copytree(folder, into / str(len(seen))))
                copying.clear()
        return change(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "open", functools.partial(copy_first, open))
        for name in ("open", "rename", "replace", "remove", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, functools.partial(copy_first, getattr(os, name)))
        yield copies


@pytest.fixture(params=["file system", "object store"])
def either_protocol(request, monkeypatch):
    """The second has a local folder treated as one that cannot be renamed."""
    monkeypatch.setattr(store.Store, "renames", request.param == "file system")


@pytest.mark.parametrize(
    "either_protocol",
    ["file system", pytest.param("object store", marks=pytest.mark.slow)],
    indirect=True,
)
def test_a_kill_at_any_point_of_a_save_or_a_deletion(tmp_path, either_protocol):
    folder = tmp_path / "run"
    save_steps(folder, 1)
    with as_if_killed(folder, tmp_path / "copies") as copies:
        save_steps(folder, 2, keep_last=1)
    outcomes = set()
    expected = {step: state_at(step) for step in (1, 2)}
    for copy in copies:
        restored = restore(copy)  # A warning of damage would fail the test.
        assert_same_bits(restored, expected[int(restored.step)])
        if not store.Store.renames:  # A marker may be a live run's, and waits for the next save.
            store.Store(copy).sweep()
        outcomes.add(tuple(names(copy)))
    assert len(copies) > 20
    assert outcomes == {("1",), ("1", "2"), ("2",)}


@pytest.mark.usefixtures("either_protocol")
def test_a_damaged_step_is_set_aside_and_written_anew(folder):
    flip(largest(folder / "3"))
    with pytest.warns(RuntimeWarning, match="kept as damaged-3"):
        restore(folder)
    save_steps(folder, 3)
    assert names(folder) == ["1", "2", "3", "damaged-3"]
    assert (folder / "damaged-3" / "manifest.json").exists()
    assert_same_bits(restore(folder), state_at(3))


def test_a_kill_during_the_first_save_leaves_a_new_folder(tmp_path):
    (tmp_path / ".unfinished-5-0123abcd" / "params").mkdir(parents=True)
    assert restore(tmp_path) is usual()
    assert names(tmp_path) == []
