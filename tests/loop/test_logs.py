"""`events.jsonl`, the fields that come from the state, and TensorBoard's files."""

import math
import os
import signal
import struct
import sys
import time

import google_crc32c
import numpy as np
import optax
import pytest
from etils import epath

import fnpar
from fnpar import UsageError
from fnpar.loop.logs import events, folder
from fnpar.step.cost import exchange_cost
from tests.loop import toy
from tests.loop.test_fit import at_step


def test_events_tell_of_each_launch_that_trains(tmp_path):
    began, stop = time.time(), [at_step(1, lambda: os.kill(os.getpid(), signal.SIGTERM))]
    with pytest.raises(fnpar.Stopped):
        toy.fit(steps=4, directory=tmp_path, callbacks=stop)
    for _ in range(2):
        state = toy.fit(steps=4, directory=tmp_path)
    lines = toy.records(tmp_path, "events.jsonl")
    times = [began - 0.001, *(line.pop("time") for line in lines), time.time()]
    assert times == sorted(times)
    job, sent = {"replicas": 4, "devices": 2, "processes": 1}, exchange_cost(state).bytes
    assert sent >= 12
    assert lines == [
        {"event": "start", "step": 0, **job, "bytes_per_step": sent},
        {"event": "stop", "step": 2, **job},
        {"event": "start", "step": 2, **job, "bytes_per_step": sent},
        {"event": "finish", "step": 4, **job},
    ]


def test_an_exchange_that_only_the_step_can_trace_is_logged_without_its_bytes(tmp_path):
    needy = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda grads, state, params=None, *, value: (grads, state)
    )
    state = toy.new_state(fnpar.strategies.mean(needy))
    events.log_event(epath.Path(tmp_path), "start", 0, [state])
    assert "bytes_per_step" not in toy.records(tmp_path, "events.jsonl")[0]


@pytest.mark.parametrize("local", [True, False], ids=["file", "object"])
def test_a_torn_event_does_not_spoil_the_next(tmp_path, monkeypatch, local):
    for module in (events, folder):
        monkeypatch.setattr(module, "is_local", lambda path: local)
    (path := epath.Path(tmp_path / "events.jsonl")).write_bytes(b'{"step": 1}\n{"st')
    events.append_line(path, b'{"step": 2}\n')
    assert path.read_bytes() == b'{"step": 1}\n{"step": 2}\n'


def test_skipped_updates_are_counted_on_their_own_lines(tmp_path, capsys):
    batches = list(toy.Batches())
    for bad in (1, 4):
        batches[bad]["y"][0] = np.nan
    for steps in (3, 6):
        toy.fit(data=iter(batches), steps=steps, directory=tmp_path, progress=True)
    assert [record["skipped"] for record in toy.records(tmp_path)] == [0, 1, 1, 1, 2, 2]
    assert capsys.readouterr().err.count("Step 2: an update was skipped") == 1


def test_insight_is_logged_when_due_and_an_outlier_is_told_once(tmp_path, capsys):
    random = np.random.default_rng(0)

    def batch():
        x = random.normal(size=(64, 3)).astype(np.float32)
        y = 50 * x.sum(1) * np.repeat(np.float32([1, 1, -1, 1, 1, 1, 1, 1]), 8)
        return {"x": x, "y": y, "id": np.arange(64, dtype=np.int32)}

    strategy = fnpar.strategies.adasum(optax.sgd(1e-4))
    options = {"mesh": toy.mesh_of(2), "replicas": 8, "insight": True, "insight_every": 2}
    state = fnpar.TrainState.create({"w": np.ones(3, np.float32)}, strategy, **options)
    step = fnpar.parallelize(toy.replica_step)
    state = fnpar.fit(step, state, (batch() for _ in range(41)), directory=tmp_path)
    logged = [record for record in toy.records(tmp_path) if "orthogonality" in record]
    assert [record["step"] for record in logged] == [*range(2, 41, 2), 41]
    assert logged[-1].items() >= state.insight.record().items()
    assert logged[-1]["outliers"] == [2]
    assert capsys.readouterr().err.count("replica 2 are persistently out of line") == 1


def message(data):
    """A protocol buffer's values by field number, decoded from the wire format."""
    stream, found = iter(data), {}

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(stream)) << 7)

    for byte in stream:
        number, kind = divmod(varint(byte), 8)
        value = {1: 8, 5: 4}.get(kind) or varint(next(stream))
        value = bytes(next(stream) for _ in range(value)) if kind else value
        found.setdefault(number, []).append(value)
    return found


def tensorboard_events(path):
    def checked(content, stored):
        crc = google_crc32c.value(content)
        assert ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 == int.from_bytes(stored, "little")
        return content

    with open(path, "rb") as file:
        while header := file.read(8):
            length = int.from_bytes(checked(header, file.read(4)), "little")
            yield message(checked(file.read(length), file.read(4)))


def shown_by_tensorboard(directory):
    """Each tag's points. As in TensorBoard, every start but the first drops the later steps."""
    points, starts = [], 0
    for path in sorted((directory / "tensorboard").iterdir()):
        version, *others = tensorboard_events(path)
        assert version[3] == [b"brain.Event:2"]
        for event in others:
            (step,) = event[2]
            if 7 in event and message(event[7][0]) == {1: [1]}:
                points = [point for point in points if not starts or point[1] < step]
                starts += 1
            for value in map(message, message(event[5][0])[1] if 5 in event else ()):
                points.append((value[1][0].decode(), step, *struct.unpack("<f", value[2][0])))
    return {tag: [point[1:] for point in points if point[0] == tag] for tag, _, _ in points}


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path):
    def step(state, batch):
        state, metrics = toy.step(state, batch)
        return state, metrics | {"by layer": {"größe": metrics["loss"], "none": math.nan}}

    options = {"steps": 7, "checkpoint_every": 3, "directory": tmp_path, "tensorboard": True}
    options |= {"step": step, "evaluation": lambda state: {"x": 0.25}, "eval_every": 4}
    with pytest.raises(ZeroDivisionError):
        toy.fit(callbacks=[at_step(6, lambda: 1 / 0)], **options)
    assert len(shown_by_tensorboard(tmp_path)["loss"]) == 5
    toy.fit(**options)
    shown = shown_by_tensorboard(tmp_path)
    losses = [(record["step"], record["loss"]) for record in toy.records(tmp_path)]
    assert shown.pop("loss") == shown.pop("by layer/größe") == losses
    assert shown.pop("eval/x") == [(4, 0.25), (7, 0.25)]
    assert all(math.isnan(value) for _, value in shown.pop("by layer/none"))
    assert set(shown) == {"examples", "seconds", "skipped"}


def test_tensorboard_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="pass directory="):
        toy.fit(steps=1, tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(UsageError, match=r"extra \[tensorboard\]"):
        toy.fit(steps=1, tensorboard=True, directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()
