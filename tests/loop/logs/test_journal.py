"""What a run logs and shows: its events, its records, and its progress."""

import collections
import json
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath

import fnpar
from fnpar.loop.logs import Journal, events, jsonable
from fnpar.step.cost import exchange_cost
from tests.loop import toy
from tests.loop.toy import at_step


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


def test_any_metric_becomes_strict_json():
    pair = collections.namedtuple("Pair", "low high")(np.float32(-np.inf), np.int8(3))
    record = {"a": np.array([1.5, np.nan], jnp.bfloat16), "b": pair, 3: [np.True_, 1j]}
    assert json.dumps(jsonable(record), allow_nan=False) == (
        '{"a": [1.5, null], "b": {"low": null, "high": 3}, "3": [true, "1j"]}'
    )


def test_starting_over_is_announced(tmp_path, capsys):
    lines = [json.dumps({"step": n, "examples": n, "seconds": 0.0, "skipped": 0}) for n in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    Journal(epath.Path(tmp_path), step=0, steps=5, show=True).close()
    assert "attempt's 2 steps; starting from step 0" in capsys.readouterr().err


def test_the_loop_runs_ahead_of_metrics_that_are_not_ready(tmp_path, monkeypatch):
    monkeypatch.setattr(type(jax.numpy.zeros(())), "is_ready", lambda self: False)
    sizes = []
    note = [lambda report: sizes.append((tmp_path / "metrics.jsonl").stat().st_size)]
    toy.fit(steps=6, directory=tmp_path, callbacks=note)
    assert sizes == [0] * 6
    assert len(toy.records(tmp_path)) == 6


def test_plain_lines_without_a_terminal(capsys):
    toy.fit(steps=40, evaluation=lambda state: {"score": 0.5}, progress=True)
    output = capsys.readouterr()
    lines = output.err.splitlines()
    assert output.out == ""
    assert lines[0].startswith("step 1/40  loss ")
    assert lines[-2].startswith("step 40/40  loss ")
    assert lines[-1] == "step 40/40  eval  score 0.5"
    assert len(lines) < 10


def test_a_bar_on_a_terminal_shows_names_as_text(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    toy.fit(steps=3, evaluation=lambda state: {"[/bold]:smile:\x1b[2J": 1.0}, progress=True)
    shown = capsys.readouterr().err
    assert "━" in shown
    assert r"'[/bold]:smile:\x1b[2J' 1" in shown
