"""Ids, addresses and descriptions, on the host."""

import math

import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fnpar
from fnpar import sparse
from fnpar.sparse._addresses import Geometry

WORDS = st.integers(-(2**63), 2**63 - 1)


@given(st.lists(WORDS, min_size=1))
def test_keys_keep_every_bit(ids):
    array = np.array(ids, np.int64)
    for form in (ids, array, array.view(np.uint64), [x % 2**64 for x in ids]):
        assert sparse.keys(form).to_numpy().tolist() == ids


@given(st.integers(1, 2**47), st.randoms())
@example(2**31, None)
@example(2**31 + 1, None)
@example(2**33, None)
@example(1, None)
def test_each_row_has_a_place_of_its_own(rows, random):
    shape = Geometry(rows, is_keyed=False)
    some = [random.randrange(rows) for _ in range(20)] if random else [rows // 2]
    ids = np.array([0, rows - 1, *some])
    first, *slot = (x.astype(np.int64) for x in shape.address(sparse.keys(ids)))
    positions = first * shape.slots + slot[0] if slot else first
    assert positions.max() < shape.blocks * shape.slots <= rows * 1.0001
    assert shape.rows_at(positions).tolist() == ids.tolist()


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize("step", [1, 8, 2**16, 2**32])
def test_regular_ids_spread_over_the_devices(is_keyed, step):
    shape = Geometry(2**36 if is_keyed else max(2**23, step * 4096), is_keyed)
    first = shape.address(sparse.keys(np.arange(4096) * step))[0]
    counts = np.bincount(first // (shape.share(8) * shape.stride), minlength=8)
    assert counts.max() < 512 + 6 * math.sqrt(512)


def test_the_places_that_checkpoints_rely_on_stay():
    ids = sparse.keys([1, 2**22 + 5])
    assert np.array(Geometry(2**23, False).address(ids)).tolist() == [[5184384, 511424]]
    assert Geometry(2**23, True).address(ids)[0].tolist() == [89231, 126805]


def test_bags_weigh_their_ids():
    ids = sparse.keys([[5, -1, 2**32 - 1], [-1, -1, -1]])
    assert sparse.bags(ids, padding=-1, combine="mean").weights.tolist() == [[0.5, 0, 0.5], [0] * 3]
    weighted = sparse.bags([[1, 2, 3]], mask=[[1, 1, 0]], weights=[[1, 3, np.nan]], combine="mean")
    assert weighted.weights.tolist() == [[0.25, 0.75, 0]]


def table(**changes):
    return sparse.Table(**{"rows": 9, "width": 2, "optimizer": sparse.sgd(1)} | changes)


MISTAKES = {
    "either rows=": lambda: table(capacity=9),
    "width=0": lambda: table(width=0),
    "rows=1000000.0": lambda: table(rows=1e6),
    "at most 137,438,953,472": lambda: table(rows=None, capacity=2**40),
    "touch only a batch's rows": lambda: table(optimizer=optax.sgd(1)),
    "for a table with capacity=": lambda: table(admit_after=3),
    "admit_after=0": lambda: table(rows=None, capacity=9, admit_after=0),
    "half_life=nan": lambda: table(rows=None, capacity=9, half_life=math.nan),
    r"of shape \(2, 9\)": lambda: table(init=np.ones((2, 9))),
    "learning_rate=-1": lambda: sparse.adagrad(-1),
    "b2=1": lambda: sparse.adam(1, b2=1),
    "eps=0": lambda: sparse.adagrad(1, eps=0),
    "of type float64": lambda: sparse.keys(np.ones(2)),
    "of type <U1": lambda: sparse.keys(["a"]),
    "up to 64 bits": lambda: sparse.keys([2**64]),
    "two uint32 arrays": lambda: sparse.keys(sparse.Keys(np.ones(1, int), np.ones(1, int))),
    "combine is 'max'": lambda: sparse.bags([[1]], combine="max"),
    "mask has shape": lambda: sparse.bags([[1]], mask=[True]),
    "must be a dict": lambda: fnpar.TrainState.abstract(
        np.ones(1), fnpar.strategies.mean(optax.sgd(1)), tables=table()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((fnpar.UsageError, TypeError), match=message):
        MISTAKES[message]()
