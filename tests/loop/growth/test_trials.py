"""A batch that grows by trial."""

import functools
import os
import signal

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnpar
from fnpar import BatchGrowth, UsageError
from fnpar.loop import Position
from fnpar.loop.growth.trials import Pending, Trials
from tests.loop import toy
from tests.replicas import assert_same_bits

COMPRESSED = fnpar.strategies.one_bit_sgd(optax.sgd(0.01, momentum=0.5), min_size=1)
GROWS = BatchGrowth(up_to=4, tolerance=10.0)
REFUSES = BatchGrowth(up_to=4, metric="length")


@fnpar.parallelize
def step(state, batch):
    """It draws from the state's key and from one of its own."""
    noise = jax.random.normal(state.key) + jax.random.normal(state.extras)
    state = state.replace(extras=jax.random.split(state.extras)[0])
    state, metrics = toy.replica_step(state, batch | {"y": batch["y"] + noise / 10})
    return state, metrics | {"length": state.accumulator.length}


@pytest.fixture
def soon(monkeypatch):
    """The first trial comes after step 24, and takes 12 steps."""
    monkeypatch.setattr("fnpar.loop.growth.trials._ONE_IN", 2)


@functools.cache
def _first():
    params = {"w": np.ones(3, np.float32)}
    return fnpar.TrainState.create(
        params, COMPRESSED, mesh=toy.mesh_of(2), extras=jax.random.key(1), insight=True
    )


def fit(folder, growth, step=step, **options):
    state = jax.tree.map(lambda x: x.copy(), _first())
    options = {"steps": 46, "batch_size_per_replica": 4} | options
    final = toy.fit(state, step=step, batch_growth=growth, directory=folder, **options)
    return final.replace(extras=jax.random.key_data(final.extras))


def counting(calls, action=lambda count: None):
    def counted(state, batch):
        calls.append(np.asarray(batch["id"]).tolist())
        action(len(calls))
        return step(state, batch)

    return counted


@pytest.mark.parametrize("data", [toy.DATA, toy.Batches()], ids=["arrays", "iterable"])
@pytest.mark.usefixtures("soon")
def test_a_refused_trial_leaves_no_trace(tmp_path, data):
    calls = []
    tried = fit(tmp_path / "tried", REFUSES, counting(calls), data=data)
    assert len(calls) == 46 + 12
    assert calls[24:36] == calls[36:48]
    plain = fit(tmp_path / "plain", BatchGrowth(up_to=1), counting([]), data=data)
    assert_same_bits(tried, plain)
    assert toy.logged(tmp_path / "tried") == toy.logged(tmp_path / "plain")


@pytest.mark.usefixtures("soon")
def test_a_run_grows_without_compiling_and_resumes_within_a_trial_to_the_same_bits(tmp_path):
    compiled = []

    def note(event, seconds, **_):
        compiled.append(event.endswith("backend_compile_duration"))

    def forget(state):
        if state.step == 16:
            compiled.clear()
        return {"compiled": sum(compiled) if state.step == 40 else 0}

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        calm = fit(tmp_path / "calm", GROWS, evaluation=forget, eval_every=8)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    records = toy.records(tmp_path / "calm")
    assert [x["batch_size"] for x in records] == [8] * 36 + [16] * 10
    assert records[39]["eval"] == {"compiled": 0}
    for steps in (24, 33, 37):
        fit(tmp_path / "resumed", GROWS, steps=steps)
    assert_same_bits(fit(tmp_path / "resumed", GROWS), calm)


@pytest.mark.usefixtures("soon")
def test_a_stop_gives_the_trial_up_and_the_resumed_run_takes_it_again(tmp_path):
    def stop(count):
        if count == 29:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(fnpar.Stopped) as stopped:
        fit(tmp_path / "stopped", GROWS, counting([], stop))
    assert toy.saved_steps(tmp_path / "stopped") == [stopped.value.state.step] == [24]
    assert_same_bits(fit(tmp_path / "stopped", GROWS, counting([])), fit(None, GROWS, counting([])))


def test_only_the_trials_own_steps_are_compared_even_if_the_verdict_is_late():
    assert list(filter(Pending(2, 10, [1.0] * 3).compares, range(20))) == [8, 9, 10]


def test_what_trials_cannot_do_without_is_asked_for_at_the_start():
    with pytest.raises(UsageError, match=r"compare 'nll', but .* are \['length', 'loss'\]"):
        fit(None, BatchGrowth(up_to=2, metric="nll"), steps=1)
    scheduled = toy.new_state(fnpar.strategies.mean(optax.sgd(lambda count: 0.1)))
    with pytest.raises(UsageError, match="as learning_rate="):
        toy.fit(scheduled, steps=1, batch_growth=GROWS)


def plan(steps, rate, verdicts, period=1, up_to=16):
    """The step, the length and the steps of each trial."""
    position, length, found = Position(0, 0), 1, []
    trials = Trials(BatchGrowth(up_to=up_to), position, rate, period, None)
    while position.step < steps:
        if proposal := trials.proposal(length, 8):
            longer, count = proposal
            found.append((position.step, longer, count))
            trials.add(longer, [1.0 if verdicts(len(found)) else 2.0] * count, 8)
            trials.pending.own = [1.0] * len(trials.pending.tried)
            position.step += count
            length = trials.verdict() or length
        else:
            position.step += length
        position.examples = 8 * position.step
    return found


@given(st.integers(0, 2**12), st.integers(1, 40), st.integers(2, 20), st.integers(0, 3000))
def test_trials_wait_for_the_warm_up_and_take_at_most_a_twentieth(verdicts, period, up_to, warm):
    def rate(step):
        return min(step / (warm + 1), max(1 - (step - warm) / 6000, 0))

    found, spent = plan(9000, rate, lambda n: verdicts >> n & 1, period, up_to), 0
    assert found
    for at, length, count in found:
        spent += count
        assert at >= warm
        assert spent <= at / 20
        assert length <= up_to
        assert count >= max(period, 6) * length


def test_at_a_constant_rate_the_batch_follows_the_root_of_the_examples():
    starts = [at for at, _, _ in plan(20_000, lambda step: 1.0, lambda n: True)]
    assert starts == pytest.approx([240, 4 * 252, 16 * 262, 64 * 272], rel=0.03)


@pytest.mark.parametrize(
    ("tried", "own", "verdict"),
    [
        ([2.01, 4.03], [2.0, 4.0], True),
        ([2.04, 4.04], [2.0, 4.0], False),
        ([-1.99, -3.99], [-2.0, -4.0], True),
        ([2.3, 1.8, 2.2, 1.9], [2.0] * 4, True),  # Within the noise.
        ([2.0, 2.0, 2.0, 9.0], [2.0] * 4, False),
        ([1.0, None], [2.0, 2.0], False),
        ([1.0, None], [2.0, None], True),  # No example counted.
        ([None], [None], False),
    ],
)
def test_the_verdict(tried, own, verdict):
    assert Pending(2, 0, tried, own).is_as_good(0.01) is verdict
