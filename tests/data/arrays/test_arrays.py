import gzip
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs
from fnpar.data._arrays import read_array
from fnpar.data._splits import split
from fnpar.loop.feeds.batches import read_batches
from tests.data.arrays.test_idx import encode, header

X = np.random.default_rng(0).integers(999, size=(20, 3, 2)).astype(np.int16)
Y = np.arange(20, dtype=np.uint8) % 3
TRAIN, HELD = split(20, 0.1, 0, "")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(save=np.savez, **arrays):
    save(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def write(name, content):
    with open(name, "wb") as file:
        file.write(content)
    return name


def load(x=X, y=Y, **options):
    return data.arrays(path=write("a.npz", npz(x=x, y=y)), **options)


@pytest.mark.parametrize(
    "form",
    [
        npy,
        encode,
        lambda a: gzip.compress(encode(a)),
        lambda a: npy(np.asfortranarray(a.astype(">f8"))),
        lambda a: gzip.compress(npy(np.asfortranarray(a))),
        lambda a: npz(arr_0=np.asfortranarray(a)),
        lambda a: npz(np.savez_compressed, anything=a),
    ],
)
def test_every_format_gives_the_same_examples(form):
    dataset = data.arrays(path=write("x", form(X)), labels_path=write("y", form(Y)))
    expected = (X - X[TRAIN].mean()) / X[TRAIN].std()
    for part, rows in ((dataset.train, TRAIN), (dataset.validation, HELD)):
        np.testing.assert_allclose(part["inputs"], expected[rows], rtol=1e-6)
        np.testing.assert_array_equal(part["labels"], Y[rows])
    inputs = read_inputs("x", json.loads(json.dumps(describe(dataset))))
    np.testing.assert_array_equal(inputs[TRAIN], dataset.train["inputs"], strict=True)
    assert dataset.classes == 3


def test_ways_to_standardize():
    by_channel = (X - X[TRAIN].mean((0, 1))) / X[TRAIN].std((0, 1))
    inputs = load(standardize="last_axis").train["inputs"]
    np.testing.assert_allclose(inputs, by_channel[TRAIN], rtol=1e-6)
    np.testing.assert_allclose(load(input_shape=[6]).train["inputs"].std(0), 1, rtol=1e-6)
    inputs = load(standardize="none", input_shape=[3, 2, 1]).train["inputs"]
    np.testing.assert_array_equal(inputs, X[TRAIN, ..., None].astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (Y[:, None].astype(float), None),
        (np.eye(3)[Y], None),
        (np.array(["a", "b", "ç"])[Y], ["a", "b", "ç"]),
        (np.array([b"a", b"b", b"c"])[Y], ["a", "b", "c"]),
    ],
)
def test_kinds_of_classes(labels, names):
    dataset = load(y=labels)
    assert (dataset.train["labels"].tolist(), dataset.classes) == (Y[TRAIN].tolist(), 3)
    assert dataset.class_names == names


def test_signed_classes_and_targets():
    assert load(y=np.sign(Y - 0.5)).class_names == ["-1", "1"]
    assert load(class_names=list("abcd")).classes == 4
    dataset = load(y=X[:, 0] / 7)
    target = dataset.preprocessing["target"]
    restored = dataset.validation["labels"] * target["scale"] + target["mean"]
    np.testing.assert_allclose(restored, X[HELD, 0] / 7, rtol=1e-5)
    np.testing.assert_allclose(dataset.train["labels"].std(0), 1, rtol=1e-6)


def test_examples_to_hold_out_by_key_or_by_file():
    write("a.npz", npz(X_train=X[:15], y_train=Y[:15], x_test=X[15:], y_test=Y[15:]))
    write("b.npz", npz(images=X[15:], labels=Y[15:]))
    for options in (
        {"validation_inputs_key": "x_test", "validation_labels_key": "y_test"},
        {"validation_path": "b.npz"},
    ):
        held = data.arrays(path="a.npz", **options).validation
        expected = (X[15:] - X[:15].mean()) / X[:15].std()
        np.testing.assert_allclose(held["inputs"], expected, rtol=1e-6)
        np.testing.assert_array_equal(held["labels"], Y[15:])
    with pytest.raises(UsageError, match="set validation_inputs_key"):
        data.arrays(path="a.npz", validation_path="a.npz")


def boastful(shape):
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue() + bytes(64)


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", content)
    return buffer.getvalue()


NOISE = np.random.default_rng(0).bytes(50_000)
MISTAKES = [
    (npy(np.array([{}] * 20)), "pickled objects"),
    (npy(X.astype(complex)), "complex128 values"),
    (npy(X.astype(str)), "should hold real numbers"),
    (npy(np.where(np.arange(20) == 7, np.nan, 1)), "Example 7 of x has the value nan"),
    (npy(X[:19]), r"inputs of shape \(19, 3, 2\) and labels of shape \(20,\)"),
    (npy(X)[:-1], "too small to hold"),
    (npy(X) * 2, "but more follow"),
    (npy(X)[:40], "damaged header"),
    (boastful((-2, -8)), "the shape is"),
    (b"\x93NUMPY\2\0\xff\xff\xff\xff", "damaged header .*4294967295 bytes"),
    (boastful((10**12, 8)), "32,000,000,000,000 bytes"),
    (zipped(boastful((10**12,))), "4,000,000,000,000 bytes"),
    (zipped(boastful((10**6,)), zipfile.ZIP_STORED), "'x' in x announces"),
    (zipped(boastful((10**7,)) + NOISE), "40,000,000 bytes, which the file is too small"),
    (npz(np.savez_compressed, x=np.zeros(2**25, np.uint8)), "unpacks to more than 33,554,432"),
    (npz(x=np.array([{}] * 20)), "'x' in x holds pickled objects"),
    (gzip.compress(npz(x=X)), "inside a gzip file"),
    (gzip.compress(header(8, 40_000_000) + NOISE), "save it without compression"),
    (npz(x=X).replace(X.tobytes(), X[::-1].tobytes()), "damaged .npz .*CRC"),
    (npz(x=X)[:-30], "damaged .npz"),
    (npz(a=X, b=X), "holds the arrays 'a', 'b'; set inputs_key"),
    (b"a,b\n1,2\n", "not a .npy, .npz or IDX file"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[x[1] for x in MISTAKES])
def test_a_bad_file_is_named(content, message):
    with pytest.raises(UsageError, match=message):
        data.arrays(path=write("x", content), labels_path=write("y", npy(Y)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_in_an_npz_changes_the_values(save):
    content, refused = npz(save, x=Y), 0
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        try:
            np.testing.assert_array_equal(read_array(Path(write("x", damaged))), Y, strict=True)
        except UsageError:
            refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels_key": "z"}, "but no 'z'"),
        ({"input_shape": [5]}, "as many values"),
        ({"class_names": ["a", "b"]}, "has the label 2"),
        ({"y": Y / 2, "task": "classification"}, "Example 1 .* label 0.5"),
        ({"y": Y * np.int64(500)}, "classes or quantities"),
        ({"x": X * np.int64(2**32), "standardize": "none"}, "does not fit"),
        ({"validation_labels_key": "y"}, "set validation_path, or both"),
        ({"split_seed": -1}, "0 or more"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        load(**options)


def test_the_inputs_are_never_taken_for_the_labels():
    for content in (npy(Y), npz(x=Y)):
        with pytest.raises(UsageError, match="set labels_"):
            data.arrays(path=write("x", content))


@pytest.mark.parametrize("form", [npy, encode, lambda a: npz(x=a)])
def test_a_large_file_is_not_copied_and_gives_batches(form, monkeypatch):
    monkeypatch.setattr("fnpar.data._rows._EAGER_BYTES", 2**14)
    monkeypatch.setattr("fnpar.data._rows._PART_VALUES", 2**13)
    monkeypatch.setattr("fnpar.data._arrays.files.CHUNK_BYTES", 2**14)
    x = np.random.default_rng(0).normal(3, 2, (500, 1000)).astype(np.float32)
    write("x", form(x))
    write("y", npy(np.arange(500) % 2))
    tracemalloc.start()
    try:
        dataset = data.arrays(path="x", labels_path="y", standardize="all")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
    x = x[split(500, 0.1, 0, "")[0]].astype(np.float64)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    (batch,) = read_batches(dict(dataset.train), [np.array([449, 3])], mesh)
    np.testing.assert_allclose(batch["inputs"], (x[[449, 3]] - x.mean()) / x.std(), atol=1e-6)


def test_new_arrays_are_checked_against_the_description(caplog):
    description = describe(load())
    for array, message in [
        (X[0], r"\(N, 3, 2\)"),
        (X / 999, "whole numbers .* not scaled"),
        (X[:0], "no examples"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_inputs(write("x", npy(array)), description)
    write("x", npy(X))
    with pytest.raises(UsageError, match=r"format 99.* upgrade"):
        read_inputs("x", description | {"format": 99})
    with pytest.raises(UsageError, match="damaged"):
        read_inputs("x", description | {"preprocessing": {"kind": "array"}})
    own = read_inputs("x", description | {"preprocessing": None})
    np.testing.assert_array_equal(own, X.astype(np.float32), strict=True)
    assert not caplog.records
    read_inputs("x", describe(load(X / 999)))
    assert "same scale" in caplog.text
