"""`fit` with a period above 1, under which metrics wait on their replicas for a sync."""

import os
import signal

import numpy as np
import optax
import pytest

import fnpar
from fnpar.loop.logs import deferral
from fnpar.step.parallel import ParallelStep
from tests import hlo
from tests.loop import toy
from tests.loop.toy import logged
from tests.replicas import assert_same_bits
from tests.sweeps import slow

SGD = optax.sgd(toy.RATE, momentum=toy.MOMENTUM)
DILOCO = fnpar.strategies.diloco(SGD, 4, rule=fnpar.rules.top_k(0.5, min_size=0))


@pytest.fixture
def reductions(monkeypatch):
    """For each reduction, the steps taken before it and the number that it is compiled for."""
    seen, taken = [], []
    run, reduce = ParallelStep._run, deferral.reduce_steps
    monkeypatch.setattr(ParallelStep, "_run", lambda *args: taken.append(1) or run(*args))
    monkeypatch.setattr(
        deferral,
        "reduce_steps",
        lambda steps, layout: seen.append((len(taken), len(steps))) or reduce(steps, layout),
    )
    return seen


def test_the_program_that_fit_runs_has_no_collective_between_syncs(monkeypatch):
    calls, traces, texts, run = [], [], [], ParallelStep._run

    @fnpar.parallelize
    def step(state, batch):
        traces.append(1)
        return toy.replica_step(state, batch)

    def spy(self, program, arguments):
        if not calls:
            texts.append(program.jitted.lower(*arguments).compile().as_text())
        calls.append(program)
        return run(self, program, arguments)

    monkeypatch.setattr(ParallelStep, "_run", spy)
    toy.fit(toy.new_state(DILOCO), step=step, steps=6)
    assert len(traces) == len(set(map(id, calls))) == len(calls[0].compiled_for) == 1
    (text,) = texts
    assert hlo.collectives(text)
    for between in (hlo.outside_conditionals(text), *hlo.first_branches(text)):
        assert not hlo.collectives(between)


def test_the_log_is_that_of_a_run_that_reduces_at_every_step(tmp_path, reductions):
    toy.fit(toy.new_state(DILOCO), steps=10, directory=tmp_path / "held")
    assert reductions == [(4, 4), (8, 4), (10, 4)]
    losses = []
    callbacks = [lambda report: losses.append(float(report.metrics["loss"]))]
    toy.fit(toy.new_state(DILOCO), steps=10, directory=tmp_path / "each", callbacks=callbacks)
    assert len(reductions) == 3
    assert logged(tmp_path / "held") == logged(tmp_path / "each")
    assert [record["loss"] for record in logged(tmp_path / "held")] == losses


@pytest.mark.parametrize(
    ("strategy", "steps"), [(toy.MEAN, [18, 36, 37]), *slow((toy.LOCAL, [12, 24, 36, 37]))]
)
def test_the_log_of_a_batch_that_grows_lags_little_and_is_sent_at_syncs(
    reductions, strategy, steps
):
    growth = fnpar.BatchGrowth(schedule=[(0, 24)])
    toy.fit(toy.new_state(strategy), steps=37, batch_growth=growth)
    assert sorted(set(reductions)) == [(step, 16) for step in steps]


@pytest.mark.slow
def test_reductions_follow_syncs_that_a_warm_up_has_moved(reductions):
    """The syncs are at steps 1, 2, 132 and 262, and a period takes two chunks."""
    toy.fit(toy.new_state(fnpar.strategies.local_sgd(SGD, 130, warmup_steps=2)), steps=262)
    assert reductions == [(1, 128), (132, 128), (132, 128), (262, 128), (262, 128)]


def test_saving_evaluating_and_stopping_within_a_period_never_change_the_run(tmp_path):
    calm = toy.fit(toy.new_state(DILOCO), steps=11, directory=tmp_path / "calm")

    def evaluation(state):
        if int(state.step) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return fnpar.evaluate(toy.measure, state, toy.DATA)

    options = {"evaluation": evaluation, "eval_every": 3, "checkpoint_every": 5}
    options |= {"steps": 11, "directory": tmp_path / "busy", "check_drift_every": 2}
    with pytest.raises(fnpar.Stopped):
        toy.fit(toy.new_state(DILOCO), **options)
    assert len(toy.records(tmp_path / "busy")) == max(toy.saved_steps(tmp_path / "busy")) == 7
    assert_same_bits(toy.fit(toy.new_state(DILOCO), **options), calm)
    records = logged(tmp_path / "busy")
    assert [r["step"] for r in records if r.pop("eval", None)] == [3, 6, 9, 11]
    assert records == logged(tmp_path / "calm")


def test_the_steps_before_an_error_are_logged(tmp_path):
    def evaluation(state):
        raise OSError("no test set")

    with pytest.raises(OSError, match="no test set"):
        toy.fit(
            toy.new_state(DILOCO), steps=9, evaluation=evaluation, eval_every=7, directory=tmp_path
        )
    assert [record["step"] for record in toy.records(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_sync_that_keeps_being_skipped_does_not_hold_up_the_log(tmp_path, reductions):
    data = toy.DATA | {"y": np.full_like(toy.DATA["y"], np.nan)}
    with pytest.raises(fnpar.UsageError, match="At step 10"):
        toy.fit(toy.new_state(DILOCO), data=data, steps=99, max_skipped=10, directory=tmp_path)
    assert [step for step, _ in reductions] == [8, 8, 10]
    assert [record["loss"] for record in toy.records(tmp_path)] == [None] * 10
