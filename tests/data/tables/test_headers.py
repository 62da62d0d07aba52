"""Tables without a header, aligned by blanks, or in JSON Lines."""

import gzip
import json

import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs

NAMES = ["width", "weight", "skin", "kind"]
ROWS = [
    [3 + i / 4, 40.5 - i, ["red", "dark green"][i % 3 > 0], ["plum", "pear"][i % 2]]
    for i in [0, *range(11)]  # The first comes twice, as a repeated header would.
]
NUMBERS = np.array([row[:2] for row in ROWS])
SKINS = np.array([row[2] for row in ROWS])[:, None] == ["dark green", "red"]
INPUTS = np.hstack([(NUMBERS - NUMBERS.mean(0)) / NUMBERS.std(0), SKINS])
LABELS = [int(row[3] == "plum") for row in ROWS]


@pytest.fixture
def write(tmp_path):
    def write(content, name="t.data"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def joined(delimiter, rows=ROWS):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def aligned(rows):
    return "".join("".join(f"{cell!s:>12}" for cell in row) + " \n" for row in rows)


FORMS = {
    "commas": lambda rows: joined(",", rows),
    "commas and spaces": lambda rows: joined(", ", rows),
    "tabs": lambda rows: joined("\t", rows),
    "decimal commas": lambda rows: joined(";", rows).replace(".", ","),
    "aligned": aligned,
    "aligned, decimal commas": lambda rows: aligned(rows).replace(".", ","),
    "aligned by tabs": lambda rows: joined("\t", rows).replace("red\t", "red\t\t "),
    "one space": lambda rows: joined(" ", rows).replace("dark green", '"dark green"'),
    "a comment": lambda rows: "# Fruit, by size\n" + joined(",", rows),
    "trailing commas": lambda rows: joined(",", rows).replace("\n", ",\n"),
}


def check(path, **options):
    dataset = data.table(path=path, validation_path=path, **options)
    for split in (dataset.train, dataset.validation):
        np.testing.assert_allclose(split["inputs"], INPUTS, atol=1e-6)
        assert split["labels"].tolist() == LABELS
    return json.loads(json.dumps(describe(dataset)))


@pytest.mark.parametrize("form", FORMS)
def test_no_row_is_lost(write, form):
    path = write(FORMS[form](ROWS))
    for label in ("plum", "pear", "kind", "3.0"):
        with pytest.raises(UsageError, match=r"looks like an example.* set header"):
            data.table(path=path, label=label)
    check(path, header=False, label="column 4")
    description = check(path, header=NAMES, label="kind")
    for rows in (ROWS, [row[:3] for row in ROWS], [NAMES, *ROWS]):
        inputs = read_inputs(write(FORMS[form](rows), "new"), description)
        np.testing.assert_allclose(inputs, INPUTS, atol=1e-6)
    one = read_inputs(write(FORMS[form]([ROWS[-1][:3]]), "new"), description)
    np.testing.assert_allclose(one, INPUTS[-1:], atol=1e-6)


@pytest.mark.parametrize("form", ["aligned", "aligned, decimal commas", "one space"])
def test_blanks_below_a_header(write, form):
    check(write(FORMS[form]([NAMES, *ROWS])), label="kind")


def test_a_gap_in_an_aligned_row_shifts_nothing(write):
    with pytest.raises(UsageError, match="line 3: the header has 4 cells, but this row has 3"):
        data.table(
            path=write(aligned([NAMES, ROWS[0], [1, "", "red", "plum"], *ROWS])), label="kind"
        )


def test_commas_in_numbers_do_not_pass_for_the_delimiter(write):
    path = write("".join(f"{i},5;1 20{i};a;b;{'pq'[i % 2]}\n" for i in range(4)))
    features = data.table(
        path=path, header=False, label="column 5", validation_path=path
    ).preprocessing["features"]
    assert [x.get("mean") for x in features] == [2, 1201.5, None, None]


def test_words_alone_show_that_there_is_no_header(write):
    with pytest.raises(UsageError, match="looks like an example"):
        data.table(path=write(joined(",", [row[2:] for row in ROWS[1:]])), label="plum")


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ([0, 1, 2], {"label": "2"}),
        ([2023, 2024, 2025], {"label": "2025"}),
        ([400.5, 410.5, "y"], {"label": "y"}),
        ([7, 3, 1], {"label": "1", "header": True}),
    ],
)
def test_numbers_can_be_names(write, names, options):
    path = write(joined(",", [names, *([i / 2, i % 5, i % 2] for i in range(12))]))
    dataset = data.table(path=path, validation_path=path, **options)
    assert len(dataset.train["labels"]) == len(read_inputs(path, describe(dataset))) == 12


def test_a_new_file_that_does_not_fit_is_named(write):
    headed = check(write(joined(",", [NAMES, *ROWS])), label="kind")
    with pytest.raises(UsageError, match=r"looks like an example.* names on the first line"):
        read_inputs(write(joined(",")), headed)
    bare = check(write(joined(",")), header=NAMES, label="kind")
    with pytest.raises(UsageError, match=r"no header and 2 columns, but should have 4 .* or 3"):
        read_inputs(write("1,2\n"), bare)
    with pytest.raises(UsageError, match="no header and 4 columns, but should have 2"):
        data.table(path=write(joined(",")), header=["a", "b"], label="b")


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
