"""Restoring into a template that differs from what was saved, and refusing one."""

import jax
import numpy as np
import optax
import pytest
from flax.core import freeze
from jax.sharding import AbstractMesh

import fnpar
from tests.checkpoints.support import (
    PARAMS,
    SGD,
    STRATEGY,
    assert_same_form,
    names,
    restore,
    state_at,
    template,
)
from tests.replicas import assert_same_bits


def test_params_alone_take_the_form_of_the_template(folder):
    expected, checkpoints = state_at(2).params, fnpar.Checkpointer(folder)
    on_host = checkpoints.restore_params(PARAMS, step=2)
    free = checkpoints.restore_params(jax.eval_shape(lambda: PARAMS), step=2)
    placed = checkpoints.restore_params(freeze(template(3, 3).params), step=2)
    for params in (on_host, free, placed):
        assert_same_bits(params, expected)
    assert isinstance(on_host["dense"]["bias"], np.ndarray)
    assert not free["dense"]["bias"].committed
    assert placed["dense"]["bias"].sharding.num_devices == 3
    assert checkpoints.extra == {"at": 2}


@pytest.mark.parametrize(
    ("devices", "replicas"), [pytest.param(2, 2, marks=pytest.mark.slow), (3, 6)]
)
def test_other_replicas_only_on_request(folder, devices, replicas):
    other = template(devices, replicas)
    with pytest.raises(fnpar.UsageError, match=f"4 replicas, but this run has {replicas}.*resize"):
        restore(folder, other)
    restored, saved = restore(folder, other, resize=True), state_at(3)
    assert_same_form(restored, other)
    assert_same_bits((restored.step, restored.params), (saved.step, saved.params))
    ancestors = np.arange(replicas) * 4 // replicas
    expected = jax.tree.map(lambda x: np.asarray(x)[ancestors], saved.per_replica)
    assert_same_bits(restored.per_replica, expected)


def dense(**leaves):
    return {"dense": {k: v for k, v in {**PARAMS["dense"], **leaves}.items() if v is not None}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"params": dense(bias=np.ones(4, "f"))},
            r"\['bias'\]: float32\[40\] saved, float32\[4\] here",
        ),
        (
            {"params": dense(bias=np.ones(40, "e"))},
            r"\['bias'\]: float32\[40\] saved, float16\[40\]",
        ),
        (
            {"params": dense(bias=None)},
            r"params\['dense'\]\['bias'\]: float32\[40\] saved, none here",
        ),
        (
            {"params": {"other": np.ones(2, "f")}},
            r"(?s)\['other'\]: not in the checkpoint.*and \d more",
        ),
        ({"strategy": SGD}, r"strategy local\(adasum, period=1\).*has synchronous\(mean\)"),
        ({"strategy": fnpar.strategies.adasum(optax.sgd(1.0))}, r"(?s)\.mu.*parameters do fit"),
    ],
)
def test_a_template_that_does_not_fit_is_named_and_is_no_damage(folder, options, message):
    with pytest.raises(fnpar.UsageError, match=message):
        restore(folder, template(**options))
    assert names(folder) == ["1", "2", "3"]


def test_an_abstract_mesh_is_refused(folder):
    shapes = fnpar.TrainState.abstract(PARAMS, STRATEGY, mesh=AbstractMesh((4,), ("data",)))
    with pytest.raises(fnpar.UsageError, match="AbstractMesh"):
        restore(folder, shapes)
