"""Damage is always found, and nothing else is taken for damage."""

import errno
import hashlib
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fnpar
from fnpar.checkpoints import arrays, checksums
from tests.checkpoints.support import (
    PARAMS,
    files,
    filled,
    flip,
    largest,
    names,
    restore,
    save_steps,
    snapshot,
    state_at,
    template,
    usual,
)
from tests.replicas import assert_same_bits


def truncate(path, length):
    path.write_bytes(path.read_bytes()[:length])


def assert_falls_back(folder, message):
    damaged = [path.read_bytes() for path in files(folder / "3")]
    with fnpar.Checkpointer(folder) as checkpoints:
        with pytest.warns(RuntimeWarning, match=f"3 is damaged: .*{message}.*step 2 instead"):
            assert_same_bits(checkpoints.restore(usual()), state_at(2))
        assert checkpoints.extra == {"at": 2}
    assert names(folder) == ["1", "2", "damaged-3"]
    assert [path.read_bytes() for path in files(folder / "damaged-3")] == damaged


def test_a_flipped_bit_in_each_file(folder):
    for path in files(folder / "3"):
        flip(path)
        assert_falls_back(folder, f"{path.name} does not match its checksum")
        (folder / "damaged-3").rename(folder / "3")
        flip(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: truncate(path, 9), "has 9 bytes"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "bytes instead of"),
        (lambda path: path.unlink(), "is missing"),
    ],
    ids=["truncated", "longer", "missing"],
)
def test_a_file_of_another_length(folder, spoil, message):
    spoil(largest(folder / "3"))
    assert_falls_back(folder, message)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_random_damage(saved_once, tmp_path_factory, data):
    folder = shutil.copytree(saved_once, tmp_path_factory.mktemp("random") / "checkpoints")
    paths = files(folder / "3")  # Their names and sizes differ from run to run.
    path = paths[data.draw(st.integers(0, 999)) % len(paths)]
    position = data.draw(st.integers(0, 99_999)) % path.stat().st_size
    kind = data.draw(st.sampled_from(["flip", "truncate", "delete", "append"]))
    if kind == "flip":
        flip(path, position, data.draw(st.integers(0, 7)))
    elif kind == "truncate":
        truncate(path, position)
    elif kind == "append":
        path.write_bytes(path.read_bytes() + b"\n")
    else:
        path.unlink()
    assert_falls_back(folder, path.name)


def test_every_block_of_a_long_file_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK", 100)
    monkeypatch.setattr(checksums, "_PIECE", 64)
    save_steps(tmp_path, 1)
    path = largest(tmp_path)
    for position in (0, 63, 64, 99, 100, 299, -1):
        flip(path, position)
        with pytest.raises(fnpar.UsageError, match="checksum"):
            restore(tmp_path)
        flip(path, position)
    assert_same_bits(restore(tmp_path), state_at(1))


@pytest.mark.parametrize(
    ("old", "new"), [(b'"at": 3', b'"at": 2'), (b'"format": 2', b'"format": 3')]
)
def test_a_changed_extra_or_version_is_damage(folder, old, new):
    path = folder / "3" / "manifest.json"
    path.write_bytes(path.read_bytes().replace(old, new))
    assert_falls_back(folder, "manifest.json")


def test_a_newer_format_is_refused_and_left_alone(folder):
    body = b'", "format": 3, "anything": "else"}\n'
    digest = hashlib.sha256(body).hexdigest().encode()
    (folder / "3" / "manifest.json").write_bytes(b'{"sha256": "' + digest + body)
    with pytest.raises(fnpar.UsageError, match=r"format 3.*upgrade fnpar"):
        restore(folder)
    assert names(folder) == ["1", "2", "3"]


def test_a_stray_within_an_item_is_damage_and_the_users_files_beside_the_items_are_not(folder):
    (folder / "2" / "params" / ".DS_Store").touch()
    (folder / "2" / "scores.json").touch()
    (folder / "2" / "samples").mkdir()
    (folder / "2" / "samples" / "data").symlink_to("nowhere")
    (folder / "3" / "params" / "stray").mkdir()
    assert_falls_back(folder, "'params/stray' does not belong")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.mkdir(),
        lambda path: path.touch(),
        lambda path: shutil.copytree(path.with_name("1"), path),
    ],
    ids=["empty", "file", "copy"],
)
def test_a_stray_that_is_named_like_a_newer_step(folder, make):
    (folder / "notes").mkdir()
    for aside in ("damaged-7", "damaged-7-2"):
        make(folder / "7")
        with pytest.warns(RuntimeWarning, match=f"7 is damaged.*kept as {aside}\\."):
            assert_same_bits(restore(folder), state_at(3))
    save_steps(folder, 7)
    assert names(folder) == ["2", "3", "7", "damaged-7", "damaged-7-2", "notes"]


def test_no_sound_step_is_an_error_every_time(folder):
    for step in "123":
        flip(largest(folder / step))
    before = snapshot(folder)
    for _ in range(2):
        with pytest.raises(fnpar.UsageError, match=r"(?s)is sound.*step 3: .*step 2: .*step 1: "):
            restore(folder)
    assert snapshot(folder) == before


def test_steps_that_were_set_aside_forbid_a_fresh_start(tmp_path):
    (tmp_path / "damaged-5").mkdir()
    with pytest.raises(fnpar.UsageError, match="damaged-5"):
        restore(tmp_path)


def test_a_step_that_was_asked_for_has_no_substitute(folder):
    flip(largest(folder / "3"))
    with pytest.raises(fnpar.UsageError, match=r"3 is damaged.*steps 1, 2\."):
        restore(folder, step=3)


def test_a_reader_of_parameters_checks_only_them_and_moves_nothing(folder):
    flip(largest(folder / "3" / "params"))
    shutil.rmtree(folder / "2" / "state")
    with pytest.warns(RuntimeWarning, match="3 is damaged"):
        assert_same_bits(fnpar.Checkpointer(folder).restore_params(PARAMS), state_at(2).params)
    assert names(folder) == ["1", "2", "3"]


@pytest.mark.parametrize(("module", "name"), [(checksums, "check_listing"), (arrays, "read")])
def test_a_reader_follows_a_live_run_that_deletes_its_step(folder, monkeypatch, module, name):
    def overtaken(*arguments):
        monkeypatch.undo()
        save_steps(folder, 4, keep_last=1)
        return getattr(module, name)(*arguments)

    monkeypatch.setattr(module, name, overtaken)
    assert_same_bits(fnpar.Checkpointer(folder).restore_params(PARAMS), state_at(4).params)


def test_an_error_while_verifying_is_not_damage(folder, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(checksums, "_checksum", fail)
    with pytest.raises(OSError, match=r"Could not read .*3: Stale file handle.*try again"):
        restore(folder)
    monkeypatch.undo()
    assert_same_bits(restore(folder), state_at(3))


def test_an_error_while_orbax_reads_is_not_damage(monkeypatch, tmp_path, capfd):
    """Each file in turn fails to open once it has been verified."""
    state = filled(template(params=[np.ones(5000, np.float32)] * 8), 1)
    folder, read, failures = tmp_path / "run", arrays.read, []
    with fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.save(state)

    def failing(*arguments):
        path.rename(tmp_path / "kept")
        path.symlink_to(path)
        try:
            return read(*arguments)
        finally:
            (tmp_path / "kept").replace(path)

    monkeypatch.setattr(arrays, "read", failing)
    for path in files(folder / "1" / "state"):  # noqa: B007
        try:
            assert_same_bits(restore(folder, state), state)
        except OSError as error:
            failures.append((error.errno, "no sign of damage" in str(error)))
    assert len(failures) >= 3  # The index, its root and the arrays.
    assert failures.count((errno.EIO, True)) == 1  # Orbax takes its _METADATA for missing.
    assert set(failures) == {(errno.ELOOP, True), (errno.EIO, True)}
    assert names(folder) == ["1"]
    assert capfd.readouterr().err == ""
