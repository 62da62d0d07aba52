"""Tables without a header, or aligned by blanks."""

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
