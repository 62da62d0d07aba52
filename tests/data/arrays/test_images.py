"""The ready-made sets of images."""

import gzip

import numpy as np
import pytest

from fnpar import UsageError
from fnpar.data import describe, digits, fashion_mnist, read_inputs
from tests.data.arrays.test_idx import encode


def test_digits_are_the_uci_set():
    data = digits()
    assert (data.input_shape, data.classes) == ((8, 8, 1), 10)
    assert (len(data.train["labels"]), len(data.validation["labels"])) == (1437, 360)
    labels = np.concatenate([data.train["labels"], data.validation["labels"]])
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    pixels = data.train["inputs"].astype(np.float64)
    np.testing.assert_allclose([pixels.mean(), pixels.std()], [0, 1], atol=1e-6)


@pytest.fixture
def files():
    random = np.random.default_rng(0)
    return {
        "train-images-idx3-ubyte": random.integers(256, size=(7, 4, 5), dtype=np.uint8),
        "train-labels-idx1-ubyte": random.integers(10, size=7, dtype=np.uint8),
        "t10k-images-idx3-ubyte": random.integers(100, size=(3, 4, 5), dtype=np.uint8),
        "t10k-labels-idx1-ubyte": random.integers(10, size=3, dtype=np.uint8),
    }


@pytest.mark.parametrize("form", ["packed", "unpacked", "dotted"])
def test_both_splits_are_standardized_by_the_training_pixels(tmp_path, files, form):
    for name, array in files.items():
        if form == "packed":
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(encode(array)))
        else:
            name = name.replace("-idx", ".idx") if form == "dotted" else name
            (tmp_path / name).write_bytes(encode(array))
    data = fashion_mnist(path=tmp_path)
    train = files["train-images-idx3-ubyte"].astype(np.float64)
    for split, prefix in ((data.train, "train"), (data.validation, "t10k")):
        expected = (files[f"{prefix}-images-idx3-ubyte"] - train.mean()) / train.std()
        np.testing.assert_allclose(split["inputs"], expected[..., None], atol=1e-6)
        np.testing.assert_array_equal(split["labels"], files[f"{prefix}-labels-idx1-ubyte"])
    inputs = read_inputs(next(tmp_path.glob("t10k-images*")), describe(data))
    np.testing.assert_array_equal(inputs, data.validation["inputs"], strict=True)
    assert data.class_names[9] == "9"


def test_only_fashion_mnist_has_clothes(tmp_path, files):
    files["train-labels-idx1-ubyte"] = np.uint8([9, 0, 0, 3, 0, 2, 7, 2, 5, 5])
    files["train-images-idx3-ubyte"] = np.zeros((10, 4, 5), np.uint8)
    for name, array in files.items():
        (tmp_path / name).write_bytes(encode(array))
    assert fashion_mnist(path=tmp_path).class_names[9] == "Ankle boot"


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("train-labels-idx1-ubyte", np.zeros(6, np.uint8), "7 inputs and 6 labels"),
        ("t10k-labels-idx1-ubyte", np.uint8([0, 10, 1]), "Example 1 of the validation .* label 10"),
        ("t10k-images-idx3-ubyte", np.zeros(3, np.uint8), "mixed up"),
        ("t10k-images-idx3-ubyte", np.zeros((3, 5, 4), np.uint8), r"\(4, 5, 1\) in the train"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, files, name, array, message):
    for key, value in (files | {name: array}).items():
        (tmp_path / key).write_bytes(encode(value))
    with pytest.raises(UsageError, match=message):
        fashion_mnist(path=tmp_path)


def test_absent_files_come_with_directions(tmp_path):
    with pytest.raises(UsageError, match=r"apt install dataset-fashion-mnist.*data\.path"):
        fashion_mnist(path=tmp_path)
