import os
import signal

import jax
import numpy as np
import pytest

import fnpar
from fnpar import UsageError
from fnpar.checkpoints import FolderLock
from tests.loop import toy
from tests.loop.toy import at_step
from tests.replicas import assert_same_bits


def test_fit_is_momentum_sgd_over_whole_epochs(tmp_path):
    state = toy.fit(epochs=2.1, directory=tmp_path)
    records, seen = toy.records(tmp_path), toy.ids_seen(tmp_path)
    assert [(r["step"], r["examples"]) for r in records] == [(n, 8 * n) for n in range(1, 14)]
    assert sorted(seen[:50]) == sorted(seen[50:100]) == list(range(50))
    assert list(seen[:50]) not in (list(seen[50:100]), list(range(50)))

    weights, velocity = np.ones(3), np.zeros(3)
    for record, rows in zip(records, seen.reshape(-1, 8), strict=True):
        x = toy.DATA["x"][rows].astype(np.float64)
        errors = x @ weights - toy.DATA["y"][rows]
        assert record["loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)
        velocity = toy.MOMENTUM * velocity + 2 * errors @ x / 8
        weights -= toy.RATE * velocity
    np.testing.assert_allclose(state.params["w"], weights, atol=1e-5)


def test_only_a_run_with_a_checkpoint_is_said_to_resume(tmp_path, capsys):
    toy.fit(toy.fit(steps=1), steps=2, directory=tmp_path, progress=True)
    assert "Going on from step 1 of 2." in "".join(capsys.readouterr())
    toy.fit(steps=3, directory=tmp_path, progress=True)
    assert "Resuming at step 2 of 3." in "".join(capsys.readouterr())


def test_the_seed_decides_the_order(tmp_path):
    for seed in (0, 1):
        toy.fit(toy.new_state(seed=seed), steps=2, directory=tmp_path / str(seed))
    assert list(toy.ids_seen(tmp_path / "0")) != list(toy.ids_seen(tmp_path / "1"))


def test_callbacks_and_evaluations_come_when_due(tmp_path):
    seen = []

    def callback(report):
        assert (int(report.state.step), report.steps) == (report.step, 7)
        seen.append((float(report.metrics["loss"]), report.evaluation))

    toy.fit(
        steps=7,
        evaluation=lambda state: {"at": int(state.step)},
        eval_every=3,
        callbacks=[callback],
        directory=tmp_path,
    )
    assert [e for _, e in seen] == [None, None, {"at": 3}, None, None, {"at": 6}, {"at": 7}]
    assert [(r["loss"], r.get("eval")) for r in toy.records(tmp_path)] == seen


def test_a_crashed_run_resumes_to_the_same_bits_and_log_without_compiling(tmp_path):
    traces = []

    @fnpar.parallelize
    def step(state, batch):
        traces.append(None)
        return toy.replica_step(state, batch)

    def run(name, **options):
        options |= {"steps": 11, "checkpoint_every": 4, "directory": tmp_path / name}
        return toy.fit(toy.new_state(toy.ADASUM), step=step, **options)

    whole = run("whole")
    traced = len(traces)
    with pytest.raises(ZeroDivisionError):
        run("broken", callbacks=[at_step(7, lambda: 1 / 0)])
    with open(tmp_path / "broken/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    steps = []
    resumed = run("broken", callbacks=[lambda report: steps.append(report.step)])

    assert steps == list(range(5, 12))
    assert_same_bits(resumed, whole)
    logs = [toy.records(tmp_path / name) for name in ("whole", "broken")]
    seconds = [[record.pop("seconds") for record in log] for log in logs]
    assert logs[0] == logs[1]
    assert seconds[1] == sorted(seconds[1])
    assert toy.saved_steps(tmp_path / "broken") == [4, 8, 11]
    assert len(traces) == traced
    assert_same_bits(run("broken", callbacks=[lambda report: 1 / 0]), whole)


def test_the_log_reaches_a_step_before_its_checkpoint_begins(tmp_path):
    logged = []

    class Watching(fnpar.Checkpointer):
        def save(self, state, **options):
            logged.append((int(state.step), toy.records(tmp_path)[-1]["step"]))

    with Watching(tmp_path / "elsewhere") as checkpointer:
        toy.fit(steps=9, checkpoint_every=4, directory=tmp_path, checkpointer=checkpointer)
    assert logged == [(4, 4), (8, 8), (9, 9)]


def test_other_devices_and_other_replicas_go_on_with_the_same_examples(tmp_path):
    expected = toy.fit(steps=6, directory=tmp_path / "whole")
    toy.fit(steps=3, directory=tmp_path / "moved")
    moved = toy.fit(toy.new_state(devices=1), steps=6, directory=tmp_path / "moved")
    np.testing.assert_array_equal(*(toy.ids_seen(tmp_path / name) for name in ("moved", "whole")))
    np.testing.assert_allclose(moved.params["w"], expected.params["w"], atol=1e-6)

    with pytest.raises(UsageError, match="resize"):
        toy.fit(toy.new_state(replicas=2), epochs=2, directory=tmp_path / "moved")
    toy.fit(toy.new_state(replicas=2), epochs=2, directory=tmp_path / "moved", resize=True)
    toy.fit(steps=13, directory=tmp_path / "whole")
    assert toy.records(tmp_path / "moved")[-1]["step"] == 6 + (100 - 48) // 4
    np.testing.assert_array_equal(
        toy.ids_seen(tmp_path / "moved"), toy.ids_seen(tmp_path / "whole")[:100]
    )


def test_a_resume_that_cannot_be_the_same_run_changes_nothing(tmp_path):
    toy.fit(steps=5, directory=tmp_path)
    log = toy.records(tmp_path)
    with pytest.raises(UsageError, match=r"already at step 5 .*beyond steps=4"):
        toy.fit(steps=4, directory=tmp_path)
    with pytest.raises(UsageError, match="on 50 examples, but the data now has 40"):
        toy.fit(steps=6, directory=tmp_path, data={k: x[:40] for k, x in toy.DATA.items()})
    with FolderLock(tmp_path), pytest.raises(UsageError, match="Another run"):
        toy.fit(steps=6, directory=tmp_path)
    assert toy.records(tmp_path) == log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(tmp_path, number):
    handler = signal.getsignal(number)
    send = at_step(3, lambda: os.kill(os.getpid(), number))
    with pytest.raises(fnpar.Stopped) as stop:
        toy.fit(steps=9, directory=tmp_path, callbacks=[send])
    assert stop.value.code == 128 + number
    assert toy.saved_steps(tmp_path) == [int(stop.value.state.step)] == [4]
    assert len(toy.records(tmp_path)) == 4
    assert signal.getsignal(number) == handler
    assert_same_bits(toy.fit(stop.value.state, steps=9), toy.fit(steps=9))


def test_saving_by_the_clock(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("fnpar.loop.timer.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def two_seconds_pass(report):
        now[0] += 2

    toy.fit(steps=8, checkpoint_seconds=5, directory=tmp_path, callbacks=[two_seconds_pass])
    assert toy.saved_steps(tmp_path) == [3, 6, 8]


def test_a_streak_of_skipped_updates_names_the_step_and_the_replica(tmp_path):
    @fnpar.parallelize
    def step(state, batch):
        bad = (jax.lax.axis_index(fnpar.REPLICA_AXES) == 2) & (state.step >= 3)
        return toy.replica_step(state, batch | {"y": jax.numpy.where(bad, np.nan, batch["y"])})

    with pytest.raises(UsageError, match=r"step 10, the last 7 updates .* replica 2\."):
        toy.fit(step=step, steps=100, max_skipped=5, directory=tmp_path)
    assert [r["loss"] is None for r in toy.records(tmp_path)] == [False] * 3 + [True] * 7
    assert int(toy.fit(step=step, steps=30, max_skipped=None).health.skipped) == 27


def test_drift_is_found_before_it_is_saved(tmp_path):
    def flip_a_bit_on_device_1(state, batch):
        state, metrics = toy.step(state, batch)
        if int(state.step) == 3:
            w = state.params["w"]
            copies = [np.array(shard.data) for shard in w.addressable_shards]
            copies[1].view(np.uint32)[0] ^= 1
            arrays = jax.device_put(copies, [shard.device for shard in w.addressable_shards])
            w = jax.make_array_from_single_device_arrays(w.shape, w.sharding, arrays)
            state = state.replace(params={"w": w})
        return state, metrics

    with pytest.raises(RuntimeError, match=r"step 3: \['params'\]\['w'\] on device 1 .*rank 0"):
        toy.fit(
            toy.new_state(devices=4),
            step=flip_a_bit_on_device_1,
            steps=9,
            check_drift_every=2,
            checkpoint_every=3,
            directory=tmp_path,
        )
    assert toy.saved_steps(tmp_path) == []


def test_evaluation_and_the_result_are_synchronized_without_changing_the_run():
    strategy, reports = toy.LOCAL, []

    def note(report):
        reports.append((np.array(report.state.params["w"]), report.evaluation))

    def evaluation(state):
        return {"w0": float(state.params["w"][0])}

    options = {"evaluation": evaluation, "eval_every": 2, "callbacks": [note]}
    watched = toy.fit(toy.new_state(strategy), steps=6, **options)
    assert reports[1][0][0] == 1 != reports[1][1]["w0"]
    assert reports[5][0][0] != reports[5][1]["w0"] == watched.params["w"][0]
    assert_same_bits(watched, toy.fit(toy.new_state(strategy), steps=6))


def test_a_tree_of_states(tmp_path):
    @fnpar.parallelize
    def step(states, batch):
        return {name: toy.replica_step(one, batch)[0] for name, one in states.items()}, {}

    for steps in (2, 5):
        states = {"a": toy.new_state(), "b": toy.new_state()}
        states = toy.fit(states, step=step, steps=steps, directory=tmp_path)
    np.testing.assert_allclose(states["b"].params["w"], toy.fit(steps=5).params["w"], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either steps or epochs"),
        ({"steps": 1, "epochs": 1}, "either steps or epochs"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"epochs": float("nan")}, "epochs is nan"),
        ({"epochs": 0.1}, "do not fill one batch of 8"),
        ({"steps": 1, "batch_size_per_replica": 0}, "batch_size_per_replica is 0"),
        ({"steps": 1, "eval_every": 1}, "pass evaluation="),
        ({"steps": 1, "checkpoint_seconds": 1}, "pass directory="),
        ({"steps": 1, "profile": (1, 2)}, "and a directory"),
        ({"steps": 1, "state": {"w": 1}}, "needs a TrainState"),
        ({"steps": 1, "data": toy.DATA | {"y": np.zeros(3)}}, r"\['y'\] has 3 rows"),
        ({"steps": 1, "data": (1, 2)}, "pytree of arrays"),
        ({"steps": 1, "step": lambda s, b: (s, 1.0)}, "return a dict"),
        ({"steps": 1, "step": lambda s, b: (s, {"step": 1})}, "another name"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        toy.fit(**options)
