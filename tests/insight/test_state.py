import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar import strategies
from fnpar.insight import figures as insight
from tests import hlo
from tests.insight.support import SHAPES, create, given_step, gradients
from tests.replicas import assert_same_bits, mesh_of

ADASUM = strategies.adasum(optax.sgd(0.02, momentum=0.9))


def trained(state, steps):
    for _ in range(steps):
        state, _ = given_step(state, (gradients(int(state.step)), None))
    return state


@pytest.fixture(scope="module")
def measured():
    return trained(create(ADASUM, insight_every=3), 17)


def test_the_record_is_plain_json(measured):
    record = measured.insight.record()
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    assert list(record) == ["orthogonality", "noise_scale", "outliers"]
    assert record["outliers"] == []


def test_only_every_kth_step_measures_or_exchanges_more(measured):
    def averages(state):
        return state.insight.by_leaf, state.insight.moments, state.insight.scores

    assert_same_bits(averages(trained(measured, 1)), averages(measured))
    assert trained(measured, 2).insight.record() != measured.insight.record()
    on, off = (
        given_step.lower(state, (gradients(0), None)).compile().as_text()
        for state in (measured, create(ADASUM, insight=False))
    )
    assert sorted(hlo.collectives(hlo.outside_conditionals(on))) == sorted(hlo.collectives(off))
    assert 0 < hlo.bytes_sent(on) - hlo.bytes_sent(off) < 2048


def test_checkpoints_restore_with_it_on_or_off_and_resized(measured, tmp_path):
    def template(replicas=4, **options):
        shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in SHAPES.items()}
        options |= {"mesh": mesh_of(2), "replicas": replicas, "insight_every": 3}
        return fnpar.TrainState.abstract(shapes, ADASUM, **options)

    on, off, record = template(insight=True), template(), measured.insight.record()
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save({"on": measured, "off": dataclasses.replace(measured, insight=None)})
        same = checkpoints.restore({"on": on, "off": off})
        swapped = checkpoints.restore({"on": off, "off": on})
        smaller = {"on": template(2, insight=True), "off": template(2, insight=True)}
        smaller = checkpoints.restore(smaller, resize=True)

    assert_same_bits(trained(same["on"], 3), trained(measured, 3))
    assert_same_bits(swapped["on"], same["off"])
    assert swapped["off"].insight.record() == {}
    assert "orthogonality" in trained(swapped["off"], 1).insight.record()
    assert smaller["on"].insight.record() == {"noise_scale": record["noise_scale"]}
    assert smaller["on"].insight.outliers.shape == smaller["off"].insight.outliers.shape == (2,)


@pytest.mark.parametrize(
    ("params", "names"),
    [
        (np.zeros(2), ["params"]),
        ({"a/b": np.zeros(2), "a": {"b": np.zeros(2)}}, ["['a']['b']", "['a/b']"]),
        ({"attention": {"value": np.zeros(2)}}, ["attention/value"]),
    ],
)
def test_every_leaf_has_a_name_of_its_own(params, names):
    strategy = strategies.mean(optax.sgd(1.0))
    assert list(insight.start(params, strategy, 4, 8).orthogonality) == names


@pytest.mark.parametrize(
    "options", [{"insight": 4}, {"insight_every": 0}, {"insight_every": 2**31}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(fnpar.UsageError, match="insight"):
        create(ADASUM, **options)
