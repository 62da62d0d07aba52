"""Which steps a folder holds, and the calls that it refuses."""

import math
import signal
import threading
import time

import jax
import numpy as np
import pytest

import fnpar
from fnpar.checkpoints import checksums
from tests.checkpoints.support import (
    PARAMS,
    names,
    restore,
    save_steps,
    snapshot,
    state_at,
    usual,
)
from tests.replicas import assert_same_bits


def test_the_last_three_are_kept_by_default(folder):
    save_steps(folder, 10)
    assert names(folder) == ["10", "2", "3"]
    assert fnpar.Checkpointer(folder).steps() == [2, 3, 10]


@pytest.mark.parametrize(
    ("mode", "best"), [("min", 2), pytest.param("max", 3, marks=pytest.mark.slow)]
)
def test_retention_holds_across_a_restart(tmp_path, mode, best):
    losses = {1: math.nan, 2: np.float32(0.5), 3: 2.0, 4: 1.0, 5: None, 6: 0.5, 7: math.inf}
    for steps in ([1, 2, 3], [4, 5, 6, 7]):
        options = {"keep_last": 1, "keep_every": 4, "keep_best": "loss", "best_mode": mode}
        with fnpar.Checkpointer(tmp_path, **options) as checkpoints:
            for step in steps:
                metrics = losses[step] and {"loss": losses[step]}
                checkpoints.save(state_at(step), metrics=metrics)
    assert (checkpoints.steps(), checkpoints.best_step()) == ([best, 4, 7], best)


def test_a_misspelt_best_metric_is_pointed_out(tmp_path):
    with (
        fnpar.Checkpointer(tmp_path, keep_best="acuracy") as checkpoints,
        pytest.warns(RuntimeWarning, match="'acuracy'.*accuracy"),
    ):
        checkpoints.save(state_at(1), metrics={"accuracy": 0.5})


def test_saving_a_step_again_changes_nothing(folder):
    with fnpar.Checkpointer(folder, keep_last=None) as checkpoints:
        state = checkpoints.restore(usual())
        checkpoints.save(state_at(4))
        checkpoints.save(state_at(4))
        checkpoints.wait()
        before = snapshot(folder)
        checkpoints.save(state, extra="other")
        checkpoints.save(state_at(4), extra="other")
        checkpoints.wait()
        assert snapshot(folder) == before


def test_saving_a_step_again_that_has_been_deleted_does_not_pass_for_done(tmp_path):
    with fnpar.Checkpointer(tmp_path, keep_last=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(state_at(step))
        with pytest.raises(fnpar.UsageError, match=r"step 1 .* later steps have replaced it"):
            checkpoints.save(state_at(1))


@pytest.mark.parametrize("step", [2, 3])
def test_a_run_that_did_not_restore_cannot_mix_its_steps_in(folder, step):
    before = snapshot(folder)
    with pytest.raises(fnpar.UsageError, match=r"already has step 3\. Call `restore` first"):
        save_steps(folder, step)
    assert snapshot(folder) == before


def test_going_on_from_an_older_step_sets_the_later_ones_aside(folder):
    with fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.restore(usual(), step=1)
        assert checkpoints.steps() == [1, 2, 3]
        checkpoints.save(state_at(2), extra="again")
        assert int(checkpoints.restore(usual()).step) == 2
        assert checkpoints.extra == "again"
    assert names(folder) == ["1", "2", "superseded-2", "superseded-3"]


def test_ctrl_c_while_waiting_does_not_lose_the_save(folder, monkeypatch):
    measure, waiting, left = checksums.measure, threading.Event(), threading.Event()

    def interrupt(*arguments):
        monkeypatch.undo()
        waiting.wait()
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        left.wait(0.5)  # Time enough to leave the block, if that did not wait for the save.
        return measure(*arguments)

    def run():
        with fnpar.Checkpointer(folder) as checkpoints:
            checkpoints.save(state_at(4))
            waiting.set()
            checkpoints.wait()

    monkeypatch.setattr(checksums, "measure", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Ignored in a shell's `&`.
    try:
        with pytest.raises(KeyboardInterrupt):
            run()
    finally:
        signal.signal(signal.SIGINT, previous)
        left.set()
    assert_same_bits(restore(folder), state_at(4))


def test_a_relative_path_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fnpar.Checkpointer("runs/a b%20c#?[1]") as checkpoints:
        monkeypatch.chdir("/")
        checkpoints.save(state_at(1), extra={"n": np.int64(7), "big": 2**70})
        assert_same_bits(checkpoints.restore(usual()), state_at(1))
        assert checkpoints.extra == {"n": 7, "big": 2**70}
    assert names(tmp_path / "runs/a b%20c#?[1]") == ["1"]


def donated():
    state = state_at(9)
    jax.tree.leaves(state.params)[0].delete()
    return state


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.save(PARAMS), r"state\['dense'\]\['bias'\] is a ndarray"),
        (lambda c: c.save({}), "state is a dict"),
        (lambda c: c.save(usual()), "no values"),
        (lambda c: c.save(donated()), "donated"),
        (lambda c: c.save(state_at(9), extra={1, 2}), "JSON: it contains a set"),
        (lambda c: c.save(state_at(9), metrics={"loss": np.ones(2)}), "'loss'.*single numbers"),
        (lambda c: c.restore(PARAMS), "restore_params"),
        (lambda c: c.restore(usual(), step=7), "7 does not exist. Choose one of the steps 1, 2, 3"),
        (lambda c: c.restore(usual(), step="3"), "whole number"),
        (lambda c: c.restore_params({"dense": "x"}), r"params\['dense'\] is a str"),
        (lambda c: c.restore_params(PARAMS["dense"]), r"params\['bias'\]: not in the checkpoint"),
    ],
)
def test_mistaken_calls_change_nothing(folder, call, message):
    with fnpar.Checkpointer(folder) as checkpoints, pytest.raises(fnpar.UsageError, match=message):
        call(checkpoints)
    assert names(folder) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "options",
    [{"keep_last": 0}, {"keep_every": 2.5}, {"keep_best": True}, {"best_mode": "lowest"}],
)
def test_mistaken_options(tmp_path, options):
    with pytest.raises(fnpar.UsageError, match=next(iter(options))):
        fnpar.Checkpointer(tmp_path, **options)


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    checkpoints = fnpar.Checkpointer(tmp_path / "file")
    for call in (checkpoints.steps, lambda: checkpoints.restore(usual())):
        with pytest.raises(fnpar.UsageError, match="a file is in its way"):
            call()


def test_reading_creates_nothing(tmp_path):
    with fnpar.Checkpointer(tmp_path / "absent") as checkpoints:
        assert checkpoints.steps() == []
        with pytest.raises(fnpar.UsageError, match="no checkpoint in"):
            checkpoints.restore_params(PARAMS)
    assert names(tmp_path) == []
