"""The learning rate and the tokens a second."""

import types

import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar.loop.logs import gauges
from tests.loop import toy

SCHEDULE = optax.linear_schedule(0.1, 0.0, 10)


def test_the_rate_is_the_one_that_moved_the_parameters(tmp_path, capsys):
    """Also after a skipped update, which the schedule does not count, and after a resume."""

    @fnpar.parallelize
    def step(state, batch):
        grads = {"w": np.ones(3, "f4") * jax.numpy.where(state.step == 2, np.nan, 1)}
        new = state.apply_gradients(grads)
        return new, {"moved": state.params["w"][0] - new.params["w"][0]}

    strategy, reports = fnpar.strategies.adasum(optax.sgd(SCHEDULE)), []
    options = {"learning_rate": SCHEDULE, "callbacks": [reports.append], "directory": tmp_path}
    for steps in (4, 6):
        toy.fit(toy.new_state(strategy), step=step, steps=steps, progress=True, **options)
    records = toy.records(tmp_path)
    assert [x["moved"] for x in records] == pytest.approx([0.1, 0.09, 0, 0.08, 0.07, 0.06], 1e-4)
    rates = pytest.approx([0.1, 0.09, 0.09, 0.08, 0.07, 0.06], 1e-4)
    assert [x["learning_rate"] for x in records] == rates
    assert [float(x.learning_rate) for x in reports] == rates
    assert "learning_rate 0.06" in capsys.readouterr().err
    assert not any("tokens_per_second" in x or "fnpar" in x for x in records)


def test_an_injected_rate_is_found_unasked(tmp_path):
    strategy = fnpar.strategies.mean(optax.inject_hyperparams(optax.sgd)(SCHEDULE))
    toy.fit(toy.new_state(strategy), steps=3, directory=tmp_path)
    assert [x["learning_rate"] for x in toy.records(tmp_path)] == pytest.approx([0.1, 0.09, 0.08])


def test_a_metric_keeps_its_name(tmp_path):
    def step(state, batch):
        return toy.step(state, batch)[0], {"learning_rate": "mine"}

    toy.fit(step=step, steps=1, learning_rate=0.5, directory=tmp_path)
    assert toy.records(tmp_path)[0]["learning_rate"] == "mine"
    with pytest.raises(fnpar.UsageError, match="a number or a schedule"):
        toy.fit(steps=1, learning_rate="0.1")


def test_the_speed_counts_all_replicas_and_no_evaluation(tmp_path, monkeypatch):
    clock, reports = types.SimpleNamespace(now=0.0), []
    monkeypatch.setattr(gauges, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def step(state, batch):
        clock.now += 0.5
        return jax.block_until_ready(toy.step(state, batch))

    def evaluation(state):
        clock.now += 100
        return {}

    options = {"evaluation": evaluation, "eval_every": 2, "callbacks": [reports.append]}
    toy.fit(step=step, steps=6, tokens_per_example=10, directory=tmp_path, **options)
    speeds = [x.get("tokens_per_second") for x in toy.records(tmp_path)]
    assert speeds == [None, *[4 * 2 * 10 / 0.5] * 5] == [x.tokens_per_second for x in reports]
