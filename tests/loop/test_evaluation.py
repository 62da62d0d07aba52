import jax
import numpy as np
import pytest
import scipy.stats

import fnpar
from fnpar import UsageError
from tests.loop import toy


@pytest.mark.parametrize(
    ("devices", "examples", "batch_size"), [(1, 50, 3), (4, 50, 1), (4, 3, 32), (2, 48, 4)]
)
def test_every_example_counts_once(devices, examples, batch_size):
    data = {name: array[:examples] for name, array in toy.DATA.items()}
    state = toy.new_state(devices=devices)
    result = fnpar.evaluate(toy.measure, state, data, batch_size_per_replica=batch_size)
    losses = (data["x"].astype(np.float64).sum(1) - data["y"]) ** 2
    assert result == {"loss": pytest.approx(losses.mean(), rel=1e-6), "examples": examples}
    assert not state.params["w"].is_deleted()


def test_narrow_types_are_added_widely_and_an_explicit_mesh_works():
    def measure(state, batch):
        return {"even": batch % 2 == 0, "one": jax.numpy.ones(len(batch), "bfloat16")}

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    state = fnpar.TrainState.create({"w": np.ones(3, np.float32)}, toy.MEAN, mesh=mesh)
    result = fnpar.evaluate(measure, state, np.arange(1001), batch_size_per_replica=300)
    assert result == {"even": 501 / 1001, "one": 1.0, "examples": 1001}


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda state, batch: {"loss": batch["y"].mean()}, "not their mean"),
        (lambda state, batch: batch["y"], "return a dict"),
        (lambda state, batch: {"examples": batch["y"]}, "rename"),
    ],
)
def test_values_that_cannot_be_counted_are_refused(measure, message):
    with pytest.raises(UsageError, match=message):
        fnpar.evaluate(measure, toy.new_state(), toy.DATA)


def test_weights_count_tokens_and_a_mean_of_nothing_is_no_score():
    def measure(state, batch):
        return {"loss": (batch["sum"] / batch["tokens"], batch["tokens"])}

    def loss(sums, tokens):
        data = {"sum": np.float32(sums), "tokens": np.int32(tokens)}
        return fnpar.evaluate(measure, toy.new_state(), data)["loss"]

    assert loss([6, 0, 1], [3, 0, 1]) == 7 / 4
    assert np.isnan(loss([0, 0, 0], [0, 0, 0]))
    with pytest.raises(UsageError, match="the weight -1"):
        loss([1, 1, 1], [1, -1, 1])


def ranked(state, batch):
    return {"auc": fnpar.AUC(*batch)}


def by_pairs(scores, labels, weights):
    ones, zeros = labels == 1, labels == 0
    wins = (scores[ones, None] > scores[zeros]) + (scores[ones, None] == scores[zeros]) / 2
    return np.average(wins, weights=np.outer(weights[ones], weights[zeros]))


def test_auc_is_that_of_the_whole_data_with_ties_weights_and_padding(monkeypatch):
    monkeypatch.setattr("fnpar.loop.ranking._PART", 16)
    random, state = np.random.default_rng(0), toy.new_state(devices=4)
    values = np.float32([-np.inf, -1, -0.0, 0, 1, np.nextafter(np.float32(1), 2), 7, np.inf])
    for share in (0.1, 0.5, 0.9):
        labels = np.int32(random.random(101) < share)
        scores = values[random.integers(7, size=101) + labels]
        weights = random.integers(4, size=101).astype(np.float32) / 4
        labels[weights == 0], scores[weights == 0] = -100, np.nan
        result = fnpar.evaluate(ranked, state, (scores, labels, weights), batch_size_per_replica=2)
        assert result["auc"] == pytest.approx(by_pairs(scores, labels, weights), rel=1e-12)


def test_auc_without_weights_agrees_with_the_u_statistic_or_has_no_value():
    def auc(scores, labels):
        return fnpar.evaluate(ranked, state, (np.float32(scores), np.int32(labels)))["auc"]

    state, scores = toy.new_state(), np.array([0.1, 0.4, 0.35, 0.8, 0.4])
    u = scipy.stats.mannwhitneyu(scores[2:], scores[:2]).statistic
    assert auc(scores, [0, 0, 1, 1, 1]) == pytest.approx(u / 6)
    assert np.isnan(auc(scores, [1] * 5))
    assert np.isnan(auc([*scores[:4], np.nan], [0, 0, 1, 1, 1]))
    with pytest.raises(UsageError, match="the label -1, but AUC takes 0 and 1"):
        auc(scores, [-1, -1, 1, 1, 1])
