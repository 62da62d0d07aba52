"""The label -100 is left out, whatever reads it."""

import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe

OUT = np.arange(60) % 4 == 1
CLASSES = np.arange(60) % 3


def marked(labels, mark=-100):
    return np.where(OUT.reshape(-1, *[1] * (labels.ndim - 1)), mark, labels)


def from_arrays(folder, labels, **options):
    np.savez(path := folder / "a.npz", x=np.arange(60.0), y=labels)
    return data.arrays(path=path, validation_path=path, **options)


def from_table(folder, labels, **options):
    rows = [f"{i % 7},{label}" for i, label in enumerate(labels)]
    (path := folder / "t.csv").write_text("\n".join(["x,y", *rows]))
    return data.table(path=path, label="y", validation_path=path, **options)


@pytest.mark.parametrize("read", [from_arrays, from_table])
@pytest.mark.parametrize(
    "labels",
    [
        marked(CLASSES),
        marked(CLASSES).astype(float),
        marked(np.array(["a", "b", "c"])[CLASSES], "-100"),
    ],
)
def test_it_is_no_class(tmp_path, read, labels, caplog):
    dataset = read(tmp_path, labels)
    for split in (dataset.train, dataset.validation):
        assert split["labels"].tolist() == marked(CLASSES).tolist()
    assert (dataset.classes, describe(dataset)["leaves_out"]) == (3, True)
    assert "15 labels are -100" in caplog.text


@pytest.mark.parametrize("read", [from_arrays, from_table])
def test_beside_two_classes_of_any_numbers(tmp_path, read):
    dataset = read(tmp_path, marked(np.arange(60) // 30 * 2 - 1))
    assert dataset.class_names == ["-1", "1"]
    assert dataset.train["labels"].tolist() == marked(np.arange(60) // 30).tolist()


def test_among_tags_one_hot_rows_and_tokens(tmp_path):
    tags = np.stack([CLASSES, marked(CLASSES)], 1)
    dataset = from_arrays(tmp_path, tags)
    assert (dataset.train["labels"].tolist(), dataset.classes) == (tags.tolist(), 3)
    dataset = from_arrays(tmp_path, marked(np.eye(3)[CLASSES]))
    assert dataset.train["labels"].tolist() == marked(CLASSES).tolist()
    np.save(path := tmp_path / "t.npy", [5, 6, -100, 7, 8])
    dataset = data.tokens(path=path, validation_path=path, context=4)
    assert dataset.train["inputs"].tolist() == [[5, 6, 0, 7]]
    assert (dataset.train["labels"].tolist(), dataset.classes) == ([[6, -100, 7, 8]], 9)
    assert describe(dataset)["leaves_out"]


@pytest.mark.parametrize("read", [from_arrays, from_table])
@pytest.mark.parametrize(("low", "high"), [(-2.5, 3), (0.5, 9e5), (-150.5, 80)])
def test_a_target_is_left_out_whatever_the_others_are(tmp_path, read, low, high, caplog):
    targets = np.linspace(low, high, 60)
    labels = read(tmp_path, marked(targets)).validation["labels"]
    expected = marked((targets - targets[~OUT].mean()) / targets[~OUT].std())
    np.testing.assert_allclose(labels[:, 0], expected, rtol=1e-5)
    assert labels.dtype == np.float32
    assert "If that is an amount" in caplog.text


@pytest.mark.parametrize("read", [from_arrays, from_table])
@pytest.mark.parametrize("task", [None, "regression"])
def test_something_must_count(tmp_path, read, task):
    with pytest.raises(UsageError, match="only the label -100"):
        read(tmp_path, np.full(60, -100), task=task)
