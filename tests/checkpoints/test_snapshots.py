"""Reading a run's state from outside the run."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import fnpar
from fnpar.checkpoints import loading, read_snapshot
from tests.checkpoints.support import filled, flip, largest, snapshot, state_at, template
from tests.replicas import assert_same_bits

STATISTICS = {"mean": np.zeros(3, np.float32)}


def plain(replicas):
    return template(1, replicas)


def with_statistics(replicas):
    return template(1, replicas, model_state=STATISTICS)


def test_the_given_step_or_the_best_or_the_newest_sound_one(folder, monkeypatch):
    with fnpar.Checkpointer(folder, keep_last=None) as live:
        for step, loss in {4: 0.5, 5: 1.0, 6: 2.0, 7: 0.1}.items():
            live.save(state_at(step), metrics={"loss": loss})
        live.wait()
        flip(folder / "7" / "manifest.json")
        before = snapshot(folder)
        for options, step, is_best, damaged in [
            ({"step": 2, "best": "loss"}, 2, False, []),
            ({"best": "loss"}, 4, True, [7]),
            ({"best": "loss", "best_mode": "max"}, 6, True, [7]),
            ({"best": "accuracy"}, 6, False, [7]),
        ]:
            read = read_snapshot(folder, plain, **options)
            assert (read.step, read.is_best, list(read.damaged)) == (step, is_best, damaged)
            assert_same_bits(read.state, state_at(step))
        assert read.metrics == {"loss": 2.0}
        assert snapshot(folder) == before

    def after_a_live_run_dropped_it(*arguments, load=loading.load_state, **options):
        shutil.rmtree(folder / "4", ignore_errors=True)
        return load(*arguments, **options)

    monkeypatch.setattr(loading, "load_state", after_a_live_run_dropped_it)
    assert read_snapshot(folder, plain, best="loss").step == 5
    flip(largest(folder / "5"))
    with pytest.raises(fnpar.UsageError, match="5 is damaged"):
        read_snapshot(folder, plain, best="loss")
    assert read_snapshot(folder / "absent", plain, best="loss") is None


def test_the_weights_alone(folder):
    shutil.rmtree(folder / "3" / "state")  # Without statistics, nothing is needed of it.
    assert read_snapshot(folder, plain, weights_only=True).step == 3
    state = filled(with_statistics(4), 4)
    with fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.save(state)
    read = read_snapshot(folder, with_statistics, weights_only=True).state
    assert_same_bits((read.params, read.model_state), (state.params, state.model_state))
    rest = jax.tree.leaves(dataclasses.replace(read, params=None, model_state=None))
    assert {type(leaf) for leaf in rest} == {jax.ShapeDtypeStruct}
    with pytest.raises(fnpar.UsageError, match=r"\['mean'\]: float32\[3\] saved, none here"):
        read_snapshot(folder, plain, weights_only=True)
