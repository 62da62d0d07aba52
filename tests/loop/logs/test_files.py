import json
import os

import pytest
from etils import epath

from fnpar.loop.logs import files


def record(step):
    return {"step": step, "examples": 8 * step, "seconds": 1e-05, "skipped": 0, "loss": 1}


def event(step):
    return json.dumps({"event": "early_stop", "step": step, "time": 1.5, "replicas": 1}).encode()


@pytest.mark.parametrize("local", [True, False], ids=["file", "object"])
def test_a_log_cut_at_any_byte_is_continued_without_repeats(tmp_path, monkeypatch, local):
    monkeypatch.setattr(files, "is_local", lambda path: local)
    lines = [json.dumps(record(step)).encode() + b"\n" for step in range(1, 6)]
    whole, path = b"".join(lines), tmp_path / "metrics.jsonl"
    for cut in range(len(lines[0] + lines[1]), len(whole) + 1):
        path.write_bytes(whole[:cut])
        log = files.LogFile(epath.Path(path), resume_at=2)
        for step in (3, 4, 5):
            log.write(record(step))
        log.close()
        assert path.read_bytes() == whole


@pytest.mark.parametrize("local", [True, False], ids=["file", "object"])
def test_a_torn_line_does_not_spoil_the_next(tmp_path, monkeypatch, local):
    monkeypatch.setattr(files, "is_local", lambda path: local)
    (path := epath.Path(tmp_path / "events.jsonl")).write_bytes(event(3) + b'\n{"event": "st')
    log = files.LogFile(path)
    log.write(json.loads(event(2)))
    log.close()
    assert path.read_bytes() == event(3) + b"\n" + event(2) + b"\n"


def test_lines_of_someone_elses_outlast_the_cut(tmp_path):
    first, second = (json.dumps(record(step)).encode() + b"\n" for step in (1, 2))
    path, added = epath.Path(tmp_path / "metrics.jsonl"), b'{"step": 1, "bleu": 30}\nmy note'
    path.write_bytes(first + second + b"\0\0\n" + added)
    files.LogFile(path, resume_at=1).close()
    assert path.read_bytes() == first + added + b"\n"


def test_a_full_disk_names_the_log(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    log = files.LogFile(epath.Path(tmp_path / "metrics.jsonl"), resume_at=0)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*make room.*metrics\.jsonl"):
        log.sync()
    with pytest.raises(OSError, match="make room"):
        log.close()


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path = epath.Path(tmp_path / "summary.json")
    files.write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
