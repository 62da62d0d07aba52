"""Steps, and whole runs, in which no example counts."""

import numpy as np
import pytest

import fnpar
from fnpar.reporting import read_runs
from tests.loop import toy
from tests.replicas import assert_same_bits
from tests.sweeps import slow


@fnpar.parallelize
def step(state, batch):
    def loss(params, part, key):
        return (toy.squared_errors(params, part) * part["real"]).sum() / count(part).clip(1)

    def count(part):
        return part["real"].sum()

    result = fnpar.gradients(loss, state, batch, count=count)
    state = state.apply_gradients(result.grads, weight=result.weight, value=result.loss)
    return state, {"loss": result.loss}


def fit(real, strategy=toy.MEAN, **options):
    first = next(iter(toy.Batches()))
    batches = (first | {"real": np.full(8, x, np.float32)} for x in real)
    return toy.fit(toy.new_state(strategy), step=step, data=batches, max_skipped=2, **options)


@pytest.mark.parametrize("strategy", [toy.MEAN, *slow(toy.LOCAL, toy.ADASUM)], ids=str)
def test_a_run_of_padding_has_no_loss(tmp_path, capsys, strategy):
    state = fit([0] * 5, strategy, directory=tmp_path, progress=True)
    assert [record["loss"] for record in toy.records(tmp_path)] == [None] * 5
    assert state.params["w"].tolist() == [1, 1, 1]
    assert "no example counts" in capsys.readouterr().err
    assert read_runs([tmp_path])[0].status == "nothing counted"


def test_batches_of_padding_among_good_ones_do_no_harm(tmp_path, capsys):
    real = [1, 0, 0, 0, 1, 0, 0, 0]
    state = fit(real, directory=tmp_path, progress=True)
    assert_same_bits(state.params, fit([1, 1]).params)
    assert [record["loss"] is not None for record in toy.records(tmp_path)] == real
    assert (int(state.health.skipped), "Warning" in capsys.readouterr().err) == (0, False)
    assert read_runs([tmp_path])[0].status == "finished"
