import os
from pathlib import Path

import numpy as np
import pytest

import fnpar
from fnpar.cli.outputs import replacing
from fnpar.exporting import Predictions, are_predictions
from tests.reporting.support import write_run


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out.csv"
    path.write_bytes(b"earlier")
    usual_mode = path.stat().st_mode

    def write(*pieces):
        with replacing(path) as file:
            file.writelines(pieces)

    with pytest.raises(TypeError):
        write(b"half", None)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out.csv"], b"earlier")
    write(b"new")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out.csv"], b"new")
    assert path.stat().st_mode == usual_mode


def assert_refused(cli, *command):
    before = Path(command[-1]).read_bytes()
    code, _, errors = cli(*command)
    assert (code, "left as it is" in errors) == (2, True), errors
    assert Path(command[-1]).read_bytes() == before


def test_a_report_replaces_only_a_report(cli):
    write_run(Path("run"), losses=[1.0])
    Path("index.html").write_text("<title>About the fnpar report</title>")
    assert_refused(cli, "report", "run", "--out", "index.html")
    assert [cli("report", "run")[0] for _ in range(2)] == [0, 0]


def test_predictions_replace_only_predictions(cli):
    fnpar.export(lambda _, x: 2 * x, {}, np.zeros(1), "model")
    np.save("x.npy", [1.0, 2.0])
    np.save("labels.npy", [3.0, 5.0])  # Of the very shape and type that predictions have.
    Path("train.csv").write_text("x,label\n1,3\n")
    Path("checked.csv").write_text("prediction,my verdict\n2,wrong\n")
    for name in ("labels.npy", "train.csv", "checked.csv"):
        assert_refused(cli, "predict", "model", "x.npy", "--out", name)
    Path("p.csv").touch()
    for name in ("p.npy", "p.csv") * 2:
        assert cli("predict", "model", "x.npy", "--out", name)[0] == 0
    assert np.load("p.npy", mmap_mode="r").tolist() == [2, 4]


@pytest.mark.parametrize(
    ("shape", "description"),
    [
        ((3,), {"classes": 3, "label_shape": [], "class_names": ["a,b", 'c"\n', "\u732b"]}),
        ((200,), {"classes": 200, "label_shape": []}),
        ((4, 3), {"classes": 3, "label_shape": [4]}),
        ((2,), {"label_shape": [2], "preprocessing": {"kind": "table", "labels": ["a,", "b"]}}),
    ],
)
def test_every_kind_of_predictions_is_recognized(shape, description):
    predictions = Predictions({"classes": None} | description, shape)
    assert are_predictions("".join(predictions.csv([np.zeros((1, *shape))])).encode())
