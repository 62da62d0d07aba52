"""What `fit` does with the state that it is given, and with its folder, before the first step."""

import errno
import functools
import gc
import os

import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar.checkpoints import arrays
from tests.checkpoints.conftest import either_device  # noqa: F401
from tests.checkpoints.support import flip, largest
from tests.loop import toy
from tests.replicas import assert_same_bits

SIZE = 12_345
STRATEGY = fnpar.strategies.mean(optax.sgd(0.1, momentum=0.9))


def shrink(state, batch):
    return state.apply_gradients(state.params), {}


step, keeping = fnpar.parallelize(shrink), fnpar.parallelize(shrink, donate=False)


@functools.cache
def first_state():
    return fnpar.TrainState.create([np.ones(SIZE, np.float32)] * 4, STRATEGY, mesh=toy.mesh_of(2))


def new_state():
    return jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), first_state())


def fit(state, folder, steps, step=step, **options):
    return toy.fit(state, step=step, directory=folder, steps=steps, checkpoint_every=1, **options)


def held():
    return sum(x.shape == (SIZE,) and len(x.devices()) == 2 for x in jax.live_arrays())


@pytest.mark.usefixtures("either_device")
def test_a_resume_never_holds_two_states_on_the_devices(tmp_path, monkeypatch):
    expected = jax.device_get(fit(new_state(), tmp_path / "whole", 4).params)
    fit(new_state(), tmp_path / "run", 2)
    gc.collect()
    counts, put, base = [], jax.device_put, held()
    state = new_state()
    monkeypatch.setattr(arrays.reading, "_ELEMENTS_AT_ONCE", SIZE)
    monkeypatch.setattr(jax, "device_put", lambda *x: counts.append(held()) or put(*x))
    state = fit(state, tmp_path / "run", 4, callbacks=[lambda report: counts.append(held())])
    assert len(counts) > 8
    assert max(counts) - base == 8
    assert_same_bits(state.params, expected)


def test_a_wrapped_step_donates_on_a_resume_as_it_did_before(tmp_path):
    first_state()
    gc.collect()
    counts, base = [], held()
    for steps in (1, 2):
        state = new_state()
        fit(state, tmp_path, steps, step=lambda *x: counts.append(held()) or step(*x))
    assert counts == [base + 8] * 2


def fail(*arguments):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def test_the_given_state_outlives_a_failed_or_refused_resume(tmp_path, monkeypatch):
    fit(new_state(), tmp_path, 3)
    state, read = new_state(), arrays.read
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "read", lambda at, *x: (fail if at.name == "state" else read)(at, *x))
        with pytest.raises(OSError, match="Could not read"):
            fit(state, tmp_path, 4)
    with pytest.raises(fnpar.UsageError, match="already at step 3"):
        fit(state, tmp_path, 2)
    assert_same_bits(state, first_state())

    flip(largest(tmp_path / "checkpoints" / "3"))
    with pytest.warns(RuntimeWarning, match="Restored step 2 instead"):
        assert_same_bits(fit(state, tmp_path, 4), fit(new_state(), None, 4))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_that_does_not_donate_leaves_the_given_state_and_no_other(tmp_path, wrapped):
    state, counts = new_state(), []
    own = (lambda *x: keeping(*x)) if wrapped else keeping
    gc.collect()
    for steps in (2, 4):
        fit(state, tmp_path, steps, step=own, callbacks=[lambda _: counts.append(held())])
    assert counts[3] == counts[1]
    assert_same_bits(state, first_state())


def test_a_folder_that_cannot_take_a_save_is_found_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays.Writer, "finalize", fail)
    state = new_state()
    with pytest.raises(OSError, match="Cannot save checkpoints in"):
        fit(state, tmp_path, 1)
    assert_same_bits(state, first_state())
