"""Admission and eviction in a keyed table."""

import collections
import json
import math

import jax
import numpy as np
import pytest

import fnpar
from fnpar import sparse
from fnpar.sparse._table import geometry
from tests.sparse import reference
from tests.sparse.reference import (
    BATCH,
    REPLICAS,
    WIDTH,
    Dictionary,
    batch_of,
    given_step,
    state_of,
)
from tests.sparse.test_updates import on_the_first_device


def small(**options):
    defaults = {"capacity": 500, "init": 0.0, "half_life": 3}
    return sparse.Table(width=WIDTH, optimizer=sparse.adam(0.1), **defaults | options)


def held(state):
    return set(state.tables["t"].to_numpy()[0].tolist())


def take_step(state, ids, **more):
    batch = batch_of(np.resize(ids, BATCH), np.random.default_rng(0), keyed=True)
    return given_step(state, batch | more)[0]


def churn(table, devices):
    """Steps that overfill the table, some with keys that all live on one of four devices."""
    random = np.random.default_rng(3)
    known = random.integers(-(2**63), 2**63, 4000)
    known[0] = 0
    crowded = on_the_first_device(table, known, 4)
    state = state_of(table, devices)
    for pool in [known[:200], known[:900], crowded, known, crowded[:300], crowded, known[:700]]:
        batch = batch_of(ids := random.choice(pool, BATCH), random, keyed=True)
        state, _ = given_step(state, batch)
        yield state, ids, batch["grads"]


def test_only_the_weakest_are_evicted_and_no_key_inherits_anything():
    table, scores, evictions = small(), {}, 0
    expected = Dictionary(state_of(table).tables["t"], reference.adam)

    def blocks(keys):
        return geometry(table).address(sparse.keys(list(keys)))[0].tolist()

    for state, ids, grads in churn(table, 4):
        before, now, seen = set(scores), held(state), collections.Counter(ids.tolist())
        admitted, evicted = now - before, before - now
        hits = sum(count for key, count in seen.items() if key in before)
        assert state.tables["t"].counts == (hits, BATCH - hits, len(admitted), len(evicted))
        assert len(now) <= table.capacity
        assert admitted <= set(seen)
        assert not evicted & set(seen)
        scores = {key: scores.get(key, 0) / 2 ** (1 / 3) + seen[key] for key in before | now}
        rivals = collections.defaultdict(lambda: math.inf)  # Each block's weakest that was spared.
        for key, block in zip(spared := now - set(seen), blocks(spared), strict=True):
            rivals[block] = min(rivals[block], scores[key])
        for key, block in zip(evicted, blocks(evicted), strict=True):
            assert scores.pop(key) <= rivals[block] * 1.0001
            del expected.rows[key], expected.memory[key]
        for key, block in zip(refused := set(seen) - now, blocks(refused), strict=True):
            assert seen[key] < rivals[block] * 1.0001
        has_row = np.isin(ids, list(now))
        expected.update(ids[has_row], grads[has_row] / REPLICAS, 0.1)
        expected.require_like(state.tables["t"])
        evictions += len(evicted)
    assert evictions > 300


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 8])
def test_the_same_keys_get_rows_on_any_number_of_devices(devices):
    for (ours, *_), (theirs, *_) in zip(churn(small(), devices), churn(small(), 4), strict=True):
        (keys, rows), (their_keys, their_rows) = (x.tables["t"].to_numpy() for x in (ours, theirs))
        np.testing.assert_array_equal(keys, their_keys)
        np.testing.assert_allclose(rows, their_rows, atol=1e-6)


@pytest.mark.slow
def test_frequent_keys_outlast_a_flood_until_their_scores_have_decayed():
    frequent, flood = np.arange(16), iter(np.arange(100, 100 + 40 * BATCH).reshape(40, BATCH))
    state = take_step(state_of(small()), frequent)  # A score of 32, which takes 15 steps to be 1.
    for step in range(1, 21):
        state = take_step(state, next(flood))
        if step == 14:
            assert set(frequent) <= held(state)
    assert not set(frequent) & held(state)
    assert len(held(state)) == 500
    assert not np.asarray(state.tables["t"].lookup(frequent)).any()


def test_fit_logs_the_counts(tmp_path):
    ids = np.arange(BATCH) % 100 + 2**40
    data = batch_of(ids, np.random.default_rng(0), keyed=True)
    sizes = {"steps": 2, "batch_size_per_replica": BATCH // REPLICAS}
    fnpar.fit(given_step, state_of(small()), data, **sizes, directory=tmp_path, progress=False)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["tables"]["t"] for line in lines] == [
        {"hits": 0, "misses": BATCH, "admissions": 100, "evictions": 0},
        {"hits": BATCH, "misses": 0, "admissions": 0, "evictions": 0},
    ]


@pytest.mark.slow
def test_keys_are_admitted_by_how_often_they_occur_and_by_their_importance():
    table = small(capacity=20_000, admit_after=8, init=jax.nn.initializers.constant(2.0))
    state, ones = state_of(table, 2), np.ones(BATCH, np.float32)
    for first, (count, importance, share) in enumerate(
        [(512, 1, 1 / 8), (128, 1, 1 / 2), (512, 8, 1)]
    ):
        keys = np.arange(count) + (first << 32)
        state = take_step(state, keys, importance=ones * importance)
        assert np.isin(keys, list(held(state))).mean() == pytest.approx(share, rel=0.3)
    np.testing.assert_allclose(state.tables["t"].lookup(keys), 2 - 0.1, rtol=1e-5)
    assert take_step(state, keys, importance=-ones).health.skipped == 1


def test_ids_that_may_have_been_narrowed_are_refused():
    state = state_of(small(), make=fnpar.TrainState.abstract)
    with pytest.raises(fnpar.UsageError, match=r"64 bits, but these are int32.*sparse\.keys"):
        given_step.trace(state, batch_of(np.arange(BATCH), np.random.default_rng(0)))
