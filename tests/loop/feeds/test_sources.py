"""Random-access sources of single examples."""

import grain
import numpy as np
import pytest

import fnpar
from fnpar import UsageError
from fnpar.loop.feeds.sources import as_rows, is_stream
from tests.loop import toy
from tests.loop.toy import ITEMS
from tests.replicas import assert_same_bits


class Dataset:
    """Gives Python's numbers and lists, and has a table's `shape`, as Hugging Face's does."""

    shape = (toy.EXAMPLES, 3)

    def __len__(self):
        return toy.EXAMPLES

    def __getitem__(self, index):
        assert type(index) is int
        return {name: x.tolist() for name, x in ITEMS[index].items()}


class View:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __len__(self):
        return len(self._array)

    def __getitem__(self, rows):
        assert rows.ndim == 1
        return self._array[rows]


KINDS = {
    "list": ITEMS,
    "dataset": Dataset(),
    "grain": grain.MapDataset.source(ITEMS),
    "views": {name: View(x) for name, x in toy.DATA.items()},
}


@pytest.mark.parametrize("data", KINDS.values(), ids=KINDS)
def test_a_source_trains_and_evaluates_as_its_arrays_do(data):
    state = toy.fit(data=data, epochs=1.5)
    assert_same_bits(state, toy.fit(epochs=1.5))
    losses = (toy.DATA["x"] @ np.float64(state.params["w"]) - toy.DATA["y"]) ** 2
    result = fnpar.evaluate(toy.measure, state, data, batch_size_per_replica=2)
    assert result == {"loss": pytest.approx(losses.mean(), rel=1e-5), "examples": 50}


def test_a_source_resumes_a_run_on_arrays(tmp_path):
    toy.fit(steps=4, directory=tmp_path)
    assert_same_bits(toy.fit(data=ITEMS, steps=9, directory=tmp_path), toy.fit(steps=9))


def test_what_could_be_taken_for_another_kind():
    columns, view = [toy.DATA["x"], toy.DATA["y"]], View(toy.DATA["x"])
    assert as_rows(columns) is columns
    assert as_rows(view) is view
    x, y = as_rows([(np.ones(2), 0.5), (np.zeros(2), 3)])[np.array([1, 0])]
    assert (x.tolist(), y.tolist()) == ([[0, 0], [1, 1]], [3, 0.5])
    methods = {"__len__": None, "__getitem__": None, "__iter__": lambda self: iter(())}
    assert is_stream(type("IterableDataset", (), methods)())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no examples"),
        ([np.ones(3)] * 5, "examples, batches or columns"),
        ([{"y": 1}, {"y": 1.5}], r"Example 1 has \['y'\] float64"),
        ([{"y": np.int8(1)}, {"y": 300}], r"Example 1 has \['y'\] int64"),
        ([{"x": [1, 2]}, {"x": [1]}], r"Example 1 has \['x'\] int64\[1\]"),
        ([{"x": 1}, {"y": 1}], "same fields"),
        ([{"x": [[1], [2, 3]]}], "different lengths"),
        ([{"text": "a"}], r"Example 0\['text'\] is of type str"),
        (KINDS["grain"].repeat(), "endless"),
        (KINDS["grain"].filter(lambda example: example["id"] == 0), "is None"),
        ("train.csv", "Read the file"),
        (lambda: iter(()), "Pass what it returns"),
    ],
)
def test_unusable_sources_are_explained(data, message):
    with pytest.raises(UsageError, match=message):
        toy.fit(step=fnpar.parallelize(lambda state, _: (state, {})), data=data, steps=1)
