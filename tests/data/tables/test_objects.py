"""JSON Lines as a table."""

import gzip
import json

import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import read_inputs
from tests.data.tables.test_headers import INPUTS, NAMES, ROWS, aligned, check

LINES = "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        gzip.compress(LINES.encode("utf-8-sig")),
        LINES.replace("40.5", '"40.5"').replace('"width": 3.0', '"width": 3'),
    ],
)
def test_json_lines_are_a_table(write, content):
    description = check(write(content), label="kind")
    np.testing.assert_allclose(
        read_inputs(write(aligned([NAMES, *ROWS])), description), INPUTS, atol=1e-6
    )


def test_json_lines_may_lack_keys_and_nest_what_is_ignored(write):
    path = write('{"x": 1.125, "m": {}, "y": true}\n{"y": false}\n{"x": 3.125, "y": true}\n')
    dataset = data.table(path=path, label="y", ignore=["m"], validation_path=path)
    assert dataset.train["inputs"].tolist() == [[-1], [0], [1]]
    assert dataset.class_names == ["false", "true"]
    with pytest.raises(UsageError, match=r"'m' .* JSON, with an object"):
        data.table(path=path, label="y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES[:-5], "line 12: this is not a whole JSON object"),
        (LINES + "[1]", "line 13: this is a list in JSON"),
        (LINES + '{"kind": 1, "kind": 2}', "line 13: .* a key twice"),
        (LINES + '{"width": 1}', "line 13, column 'kind': the label is missing"),
        (json.dumps([{"kind": 1}], indent=2), "line 1: .* makes that of a JSON list"),
    ],
)
def test_bad_json_is_named(write, content, message):
    with pytest.raises(UsageError, match=message):
        data.table(path=write(content), label="kind")


def test_json_is_never_read_as_text_or_numbers(write):
    path = write(LINES)
    for read in (
        lambda: data.text(path=path, context=4),
        lambda: data.tokens(path=path, context=4, dtype="uint8"),
        lambda: data.arrays(path=path, labels_path=path),
    ):
        with pytest.raises(UsageError, match="JSON"):
            read()
