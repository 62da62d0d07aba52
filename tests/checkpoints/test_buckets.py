"""Runs in an object store. What happens after the kill is in `in_bucket.py`."""

import signal
import urllib.parse

import pytest

import fnpar
from tests.checkpoints import emulator

RUN = "gs://pods/run"
SETTINGS = ["model.hidden=[]", "run.steps=8", "run.checkpoint_every=2", "run.keep_last=2"]
SETTINGS += ["run.replicas=2", "run.cpu_devices=2", "run.insight=false", "strategy.name=mean"]
TRAIN = ["train", "digits", *(f"--set={setting}" for setting in SETTINGS)]


def finished(process):
    try:
        return process.communicate(timeout=400)[0], process.returncode
    finally:
        process.kill()


def test_train_kill_resume_and_export(tmp_path):
    with emulator.running() as bucket:

        def kill_while_saving(method, path):
            if method == "POST" and "checkpoints/4/state/" in urllib.parse.unquote(path):
                first.kill()

        bucket.before_request = kill_while_saving
        first = bucket.python("-m", "fnpar", *TRAIN, "--out", RUN, home=tmp_path)
        output, code = finished(first)
        assert code == -signal.SIGKILL, output
        assert "run/checkpoints/.unfinished-4" in bucket.names()

        bucket.before_request = lambda method, path: None
        output, code = finished(
            bucket.python("-m", "tests.checkpoints.in_bucket", tmp_path, home=tmp_path)
        )
        assert code == 0, output
    assert "Resuming at step 2 of 8" in output
    assert {name.split("/")[2] for name in bucket.names("run/checkpoints/")} == {"6", "8"}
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
