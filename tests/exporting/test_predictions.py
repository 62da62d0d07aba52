"""`fnpar predict`'s output, for models whose answers are known."""

import csv
import io
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar.data import Dataset, text
from fnpar.exporting.loading import Model
from fnpar.exporting.predictions import Predictions
from fnpar.exporting.writing import export


def parsed(content):
    return list(csv.reader(io.StringIO(content, newline="")))


def rows(outputs, *, classes=None, label_shape=(), **description):
    description |= {"classes": classes, "label_shape": label_shape}
    predictions = Predictions(description, outputs.shape[1:])
    return parsed("".join(predictions.csv([outputs[:1], outputs[1:]])))


def identity(folder, classes):
    """A model whose logits are its inputs."""
    split = {"inputs": np.zeros((1, classes), np.float32), "labels": np.zeros(1, int)}
    dataset = Dataset(train=split, validation=split, classes=classes)
    export(lambda _, x: x, {}, split["inputs"], folder, dataset=dataset)


@given(st.lists(st.text(' ,"\r\n;=é\\a'), min_size=2, max_size=4))
def test_class_names_survive_a_csv_reader(names):
    header, *table = rows(np.eye(len(names)), classes=len(names), class_names=names)
    assert header == ["prediction", *(f"p({name})" for name in names)]
    assert [row[0] for row in table] == names
    assert {len(row) for row in table} == {len(header)}


def test_of_a_thousand_classes_the_likeliest_five_are_listed():
    chances = np.full((2, 1000), 0.25 / 995)
    chances[:, [700, 3, 999, 0, 41]] = 0.3, 0.2, 0.12, 0.08, 0.05
    header, row, _ = rows(np.log(chances) + 1000, classes=1000)
    assert header[:4] == ["prediction", "probability", "prediction_2", "probability_2"]
    assert row == ["700", "0.3", "3", "0.2", "999", "0.12", "0", "0.08", "41", "0.05"]


def test_a_row_of_tokens_stays_one_row():
    chances = np.array([[[0.9, 0.1], [0.25, 0.75]], [[np.nan, 1], [0.4, 0.6]]])
    _, *table = rows(np.log(chances), classes=2, label_shape=[2], class_names=['a"', "b"])
    assert [list(map(json.loads, row)) for row in table] == [
        [['a"', "b"], [0.9, 0.75]],
        [[None, "b"], [None, 0.6]],
    ]


def test_values_are_in_the_labels_units():
    target = {"mean": [1.7e9, -1], "scale": [10, 0.5]}
    preprocessing = {"kind": "table", "labels": ["time", "a,b"], "target": target}
    assert rows(np.array([[0.25, 2], [-1, 0]]), label_shape=[2], preprocessing=preprocessing) == [
        ["prediction(time)", "prediction(a,b)"],
        ["1700000002.5", "0"],
        ["1699999990", "-1"],
    ]


def test_many_batches_keep_their_order_in_both_formats(cli):
    identity("model", 3)
    logits = np.random.default_rng(0).normal(size=(2500, 3)).astype(np.float32)
    expected = np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum(1, keepdims=True)
    np.save("x.npy", logits)
    assert [len(batch) for batch in Model(Path("model")).outputs(logits)] == [1024, 1024, 452]
    assert cli("predict", "model", "x.npy", "--out", "p.npy")[0] == 0
    np.testing.assert_allclose(np.load("p.npy"), expected, 1e-6)
    assert cli("predict", "model", "x.npy", "--out", "new/p.csv")[0] == 0
    assert cli("predict", "model", "x.npy") == (0, Path("new/p.csv").read_text(), "")
    table = np.loadtxt("new/p.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(table, np.c_[logits.argmax(1), expected], 1e-6)


def test_an_export_without_data_gives_its_outputs_and_owns_up_to_nan(cli):
    export(lambda _, x: x**0.5, {}, np.zeros(1), "model")
    np.save("x.npy", [4.0, -1.0])
    code, out, error = cli("predict", "model", "x.npy")
    assert (code, out) == (0, "prediction\n2\nnan\n")
    assert "for 1 of 2 examples" in error
    assert rows(np.array([[np.nan, 0], [0, 9]]), classes=2)[1] == ["", "nan", "nan"]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("./x.npy", "the file of the examples"),
        ("link.npy", "the file of the examples"),
        ("p.txt", "ends in .csv or .npy"),
        ("earlier.csv", "should have one example of shape (3,)"),
    ],
)
def test_a_mistake_overwrites_nothing(cli, out, message):
    identity("model", 3)
    np.save("x.npy", np.ones((2, 4)))
    os.symlink("x.npy", "link.npy")
    Path("earlier.csv").write_text("earlier")
    code, _, error = cli("predict", "model", "x.npy", "--out", out)
    assert code == 2
    assert message in error
    assert np.load("x.npy").tolist() == [[1] * 4] * 2
    assert Path("earlier.csv").read_text() == "earlier"


@pytest.mark.parametrize("command", ["predict model x.npy", "plan digits --devices 2"])
def test_a_closed_pipe_is_quiet(command, cli, monkeypatch):
    identity("model", 3)
    np.save("x.npy", np.ones((2, 3)))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # Closing flushes once more.
        patch.setattr(sys, "stdout", pipe)
        assert cli(*command.split()) == (141, "", "")


def test_a_model_of_text_predicts_text(cli):
    """This one answers each byte with the next in the alphabet, and pads its vocabulary."""
    Path("a.txt").write_text("<HAL\x1f+" * 4)
    dataset = text(path="a.txt", context=6)
    example = dataset.train["inputs"]
    export(lambda _, x: jax.nn.one_hot(x + 1, 260), {}, example, "model", dataset=dataset)
    for _ in range(2):  # Its own file is replaced.
        assert cli("predict", "model", "a.txt", "--out", "next.csv")[0] == 0
    header, first, *_ = parsed(Path("next.csv").read_text())
    assert (header[2], first[2], json.loads(first[0])) == ("text", '"=IBM ,"', list(b"=IBM ,"))
