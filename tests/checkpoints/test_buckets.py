"""Runs in an object store. What the client does is in `in_bucket.py`."""

import urllib.parse
from pathlib import Path

import pytest

import fnpar
from tests.checkpoints import emulator


def finished(process):
    try:
        return process.communicate(timeout=400)[0], process.returncode
    finally:
        process.kill()


def test_train_resume_and_export(tmp_path):
    with emulator.running() as bucket:

        def copy_as_if_killed(method, path):
            saving = method == "POST" and "run/checkpoints/4/state/" in urllib.parse.unquote(path)
            if saving and not left:
                bucket.copy("run/", "killed/")
                left.extend(bucket.names("killed/"))

        left, bucket.before_request = [], copy_as_if_killed
        client = bucket.python("-m", "tests.checkpoints.in_bucket", tmp_path, home=tmp_path)
        output, code = finished(client)
    assert code == 0, output
    assert "killed/checkpoints/.unfinished-4" in left
    assert "Resuming at step 2 of 4" in output
    assert {name.split("/")[2] for name in bucket.names("killed/checkpoints/")} == {"4"}
    assert not [name for name in bucket.names() if "/." in name]

    uploads = [urllib.parse.unquote(path) for _, path, _ in bucket.requests if "/upload/" in path]
    assert {
        x.partition("frozen/")[2][0] for x in uploads if "process_part" in x and "frozen/" in x
    } == {"1"}
    assert {token for _, _, token in bucket.requests} == {None, f"Bearer {emulator.PLACEHOLDER}"}
    assert all("/storage/v1" in path for _, path, _ in bucket.requests)


@pytest.mark.parametrize("name", ["s3://bucket/run", "az://bucket/run", "gs://", "gs://b/lr[1]"])
def test_what_orbax_cannot_write_to_is_refused_at_once(name):
    with pytest.raises(fnpar.UsageError, match="Cannot use"):
        fnpar.Checkpointer(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (Path("gs://bucket/run"), "lost a slash"),
        ("/gs/scratch/run", "would take it for gs://scratch/run"),
        ("/s3/mounted/run", "Give a symbolic link"),
    ],
)
def test_a_bucket_is_never_taken_for_a_folder_nor_a_folder_for_a_bucket(name, message):
    with pytest.raises(fnpar.UsageError, match=message):
        fnpar.Checkpointer(name)
