"""A run deletes only what it wrote, and nothing that it has marked to keep."""

import numpy as np
import orbax.checkpoint as ocp
import pytest

import fnpar
from fnpar.checkpoints import FolderLock, retention, store
from tests.checkpoints.support import (
    PARAMS,
    filled,
    names,
    restore,
    save_steps,
    snapshot,
    state_at,
    template,
    usual,
)
from tests.replicas import assert_same_bits


def resume(folder, losses, **options):
    with fnpar.Checkpointer(folder, **options) as checkpoints:
        checkpoints.restore(usual())
        for step, loss in losses.items():
            checkpoints.save(state_at(step), metrics={"loss": loss})
        return checkpoints.steps()


def test_what_was_kept_stays_when_a_resume_does_not_ask_again(tmp_path, monkeypatch):
    assert resume(tmp_path, {1: 5, 2: 1}, keep_last=None) == [1, 2]
    monkeypatch.setattr(retention, "_LAUNCH", "another process")
    assert resume(tmp_path, {3: 4, 4: 4}) == [1, 2, 3, 4]
    assert resume(tmp_path, {5: 3}, keep_last=1, keep_every=3, keep_best="loss") == [2, 3, 5]
    assert resume(tmp_path, {6: 2, 7: 2}) == [2, 3, 7]
    assert fnpar.Checkpointer(tmp_path).best_step() == 2
    assert resume(tmp_path, {8: 0, 9: 9}, keep_every=100, keep_best="loss") == [3, 8, 9]


@pytest.mark.parametrize("other", ["process", "model"])
def test_a_run_that_did_not_restore_leaves_the_steps_of_another(folder, monkeypatch, other):
    shapes = template(params=np.ones(2, np.float32)) if other == "model" else usual()
    if other == "process":
        monkeypatch.setattr(retention, "_LAUNCH", "another process")
    with fnpar.Checkpointer(folder, keep_last=1) as checkpoints:
        for step in (4, 5):
            checkpoints.save(filled(shapes, step))
    assert names(folder) == ["1", "2", "3", "5"]


def test_the_users_files_among_the_steps_stay(folder):
    (folder / "0").mkdir()
    for name in ("0/manifest.json", "0/photo.jpg", "1/params/notes.txt", ".unfinished-0"):
        (folder / name).write_text("mine")
    assert resume(folder, {4: 0}, keep_last=1) == [0, 1, 4]
    assert names(folder / "0") == ["manifest.json", "photo.jpg"]


def test_a_link_to_another_runs_step_stays_and_a_broken_link_stops_no_deletion(folder, tmp_path):
    (fork := tmp_path / "fork").mkdir()
    (fork / "3").symlink_to(folder / "3")
    assert resume(fork, {4: 0, 5: 0}) == [3, 4, 5]
    (fork / "4" / "data").symlink_to("nowhere")
    resume(fork, {6: 0}, keep_last=1)
    assert names(fork) == ["3", "4", "6"]


@pytest.mark.parametrize("item", [None, "params"], ids=["by a manager", "named like ours"])
def test_a_folder_of_plain_orbax_is_named_and_left_alone(tmp_path, item):
    if item:
        with ocp.StandardCheckpointer() as orbax:
            orbax.save(tmp_path / "100" / item, PARAMS)
    else:
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(100, args=ocp.args.StandardSave(PARAMS))
    before = snapshot(tmp_path)
    assert_same_bits(fnpar.Checkpointer(tmp_path).restore_params(PARAMS), PARAMS)
    for call in (restore, lambda x: save_steps(x, 100), lambda x: save_steps(x, 7)):
        with pytest.raises(fnpar.UsageError, match=r"100 was not written by fnpar.*warm_start"):
            call(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_lock_file_of_the_users_own_stays(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(fnpar.UsageError, match=r"\.lock is not fnpar's"), FolderLock(tmp_path):
        pass
    assert (tmp_path / ".lock").read_text() == "mine"


def test_without_locks_a_second_run_does_not_clear_away_a_save_in_progress(folder, monkeypatch):
    monkeypatch.setattr(store.Store, "renames", False)
    live = store.Store(folder)
    draft = live.begin(4)
    (draft / "manifest.json").touch()
    assert int(restore(folder).step) == 3
    assert names(draft) == ["manifest.json"]

    other = store.Store(folder).begin(4)  # If it saves as well, only one of the two may commit.
    (other / "manifest.json").touch()
    with pytest.raises(OSError, match="another run is saving"):
        live.commit(draft, 4)
    live.discard(draft, 4)
    assert names(other) == ["manifest.json"]
