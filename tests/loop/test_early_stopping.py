import math

import pytest

import fnpar
from fnpar import UsageError
from fnpar.loop.early_stopping import EarlyStopping
from tests.loop import toy
from tests.loop.toy import at_step
from tests.replicas import assert_same_bits

NAN = math.nan


def fit(scores, state=None, *, every=1, **options):
    """A run whose evaluations give `scores`, and that would end with the last of them."""

    def evaluation(state):
        score = scores[(int(state.step) - 1) // every]
        return {"loss": score, "test": {"gain": -score}}

    options = {"steps": every * len(scores), "eval_every": every} | options
    return toy.fit(state, evaluation=evaluation, **options)


@pytest.mark.parametrize(
    ("scores", "options", "last"),
    [
        ([5, 4, 4, 6, 3, 3, 3, 3, 0], {}, 8),
        ([5, 4, 3, 2, 1], {"patience": 1}, 5),
        ([5, 4.5, 4, 3, 0], {"patience": 2, "min_delta": 1}, 3),
        ([5, 4.4, 3.8, 3.7, 3.6, 0], {"patience": 2, "min_delta": 1}, 5),
        ([NAN, 5, NAN, -math.inf, 0], {"patience": 2}, 4),
        ([NAN] * 5, {}, 3),
        ([5, 4, 6, 0], {"metric": "test/gain", "mode": "max", "patience": 1}, 3),
    ],
)
def test_where_a_run_stops(scores, options, last):
    assert int(fit(scores, every=2, early_stopping=EarlyStopping(**options)).step) == 2 * last


def test_a_killed_run_stops_where_a_calm_one_does_and_stays_stopped(tmp_path, capsys):
    scores, options = [3, 1, 2, 2, 2, 2, 2, 2], {"directory": tmp_path, "checkpoint_every": 3}
    rule = EarlyStopping()
    with pytest.raises(ZeroDivisionError):
        fit(scores, early_stopping=rule, callbacks=[at_step(4, lambda: 1 / 0)], **options)
    for _ in range(2):
        state = fit(scores, early_stopping=rule, progress=True, **options)
        assert_same_bits(state, toy.fit(steps=5))
        assert "early at step 5: 'loss' has not improved on 1, at step 2" in capsys.readouterr().err
    assert int(fit(scores, early_stopping=EarlyStopping(patience=4), **options).step) == 6
    assert toy.saved_steps(tmp_path) == [2, 3, 5, 6]
    assert int(fit(scores, **options).step) == 8
    assert [(e["event"], e["step"]) for e in toy.records(tmp_path, "events.jsonl")] == [
        *[("start", 0), ("start", 3), ("early_stop", 5)],
        *[("start", 5), ("early_stop", 6), ("start", 6), ("finish", 8)],
    ]


def test_the_evaluation_that_only_ends_a_run_tries_no_patience(tmp_path):
    options = {"every": 2, "early_stopping": EarlyStopping(patience=2), "directory": tmp_path}
    fit([1] * 5, steps=3, **options)
    assert int(fit([1] * 5, **options).step) == 6


@pytest.mark.parametrize(
    ("keep_best", "rule"), [(None, EarlyStopping(min_delta=1)), ("loss", None)]
)
def test_the_best_evaluations_state_is_kept(tmp_path, keep_best, rule):
    """It comes between syncs and between regular saves, and is less than `min_delta` better."""
    with fnpar.Checkpointer(tmp_path, keep_last=1, keep_best=keep_best) as checkpointer:
        options = {"checkpointer": checkpointer, "early_stopping": rule}
        state = fit([2, 1.5, 3, 1.5, 3], toy.new_state(toy.LOCAL), **options)
        assert checkpointer.steps() == [2, 4 if rule else 5]
        best = checkpointer.restore(state, step=checkpointer.best_step()).synchronized()
    assert_same_bits(best, toy.fit(toy.new_state(toy.LOCAL), steps=2))


def test_mistakes_are_explained(tmp_path):
    for wrong in ({"patience": 0}, {"min_delta": NAN}, {"mode": "lowest"}, {"metric": None}):
        with pytest.raises(UsageError, match=f"{next(iter(wrong))} is"):
            EarlyStopping(**wrong)
    with pytest.raises(UsageError, match=r"watches 'gain', but .* \['loss', 'test/gain'\]"):
        fit([1, 2], early_stopping=EarlyStopping("gain"), callbacks=[lambda report: 1 / 0])
    with pytest.raises(UsageError, match="eval_every= too"):
        fit([1], early_stopping=EarlyStopping(), eval_every=None)
    with pytest.raises(UsageError, match="early_stopping is 3"):
        fit([1], early_stopping=3)
    with (
        fnpar.Checkpointer(tmp_path, keep_best="loss") as checkpointer,
        pytest.raises(UsageError, match="keeps its min"),
    ):
        fit([1], early_stopping=EarlyStopping(mode="max"), checkpointer=checkpointer)
