import decimal
import hashlib
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs

NONE = 2**64 - 1
USERS = [7, 2**53 + 1, 2**53, 2**64 - 2, 0, 7]
ITEMS = ["ab", "Ab", "007", "7", "-1", ""]
TAGS = [["x", "12"], [], ["12", "12", "y"], ["y"], ["x"], ["3"]]
COLUMNS = {"user": USERS, "item": ITEMS, "tags": TAGS, "age": [1, 2, 3] * 2, "y": [0, 1] * 3}


def hashed(word):
    return int(hashlib.blake2b(word.encode(), digest_size=8).hexdigest(), 16)


def numbers(keys):
    return np.ascontiguousarray(keys, ">u4").view(">u8")[..., 0].tolist()


def read(path, **options):
    return data.table(path=path, validation_path=path, label="y", **options)


@pytest.fixture
def column(tmp_path):
    def column(*cells, name="a.csv"):
        rows = (f"{cell};{index % 2}\n" for index, cell in enumerate(cells))
        (tmp_path / name).write_text("".join(["id;y\n", *rows]))
        return tmp_path / name

    return column


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "decimal"])
def test_every_format_gives_the_same_keys(tmp_path, form):
    path, rows = tmp_path / "a", list(zip(*COLUMNS.values(), strict=True))
    if form == "csv":
        lines = (f"{a}, {b},{' | '.join(c)},{d},{e}\n" for a, b, c, d, e in rows)
        path.write_text("".join([",".join(COLUMNS), "\n", *lines]))
    elif form == "jsonl":
        path.write_text(
            "".join(json.dumps(dict(zip(COLUMNS, x, strict=True))) + "\n" for x in rows)
        )
    else:
        users = (
            pa.array(USERS, pa.uint64()) if form == "parquet" else [*map(decimal.Decimal, USERS)]
        )
        parquet.write_table(pa.table(COLUMNS | {"user": users}), path, row_group_size=4)
    dataset = read(path, ids=["User", "item"], bags=["tags"])
    description = json.loads(json.dumps(describe(dataset)))
    x, y = hashed("x"), hashed("y")
    for inputs in (dataset.train["inputs"], read_inputs(path, description)):
        assert {name: numbers(keys) for name, keys in inputs["ids"].items()} == {
            "user": USERS,
            "item": [hashed("ab"), hashed("Ab"), hashed("007"), 7, hashed("-1"), NONE],
            "tags": [
                [*b, *[NONE] * (3 - len(b))] for b in ([x, 12], [], [12, 12, y], [y], [x], [3])
            ],
        }
        np.testing.assert_allclose(inputs["values"][:3, 0], [-(1.5**0.5), 0, 1.5**0.5])
    assert dataset.input_shape == {
        "values": (1,),
        "ids": {"user": (2,), "item": (2,), "tags": (3, 2)},
    }
    assert [x.get("distinct") for x in dataset.preprocessing["features"]] == [5, 5, 4, None]


@given(
    st.lists(
        st.text("019aAé-", min_size=1, max_size=21) | st.integers(0, 2**65).map(str), min_size=2
    )
)
def test_ids_share_a_key_only_if_they_are_equal(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "ids.parquet"
    parquet.write_table(pa.table({"id": ids, "y": np.arange(len(ids)) % 2}), path)
    keys = numbers(read(path, ids=["id"]).train["inputs"]["ids"]["id"])
    assert len(set(keys)) == len(set(ids)) == len(set(zip(keys, ids, strict=True)))


@pytest.mark.parametrize(
    ("clean", "saved"),
    [
        (["1234", "5", ""], ["1234.0", "5,00", "NaN"]),
        (["1234", "5678901", ""], ["1,234", "5\xa0678\xa0901", "NA"]),
        (["0012", "0345", "6789"], ['="0012"', "'0345", "6789"]),
        (["0012", "0345", "6789"], ["12", "345.0", "6789"]),
        (["total", "sum", "b"], [" total", "sum\u200b", '"b"']),
    ],
)
def test_ids_survive_pandas_and_spreadsheets(column, clean, saved):
    dataset = read(column(*clean), ids=["id"])
    later = read_inputs(column(*saved, name="b.csv"), describe(dataset))
    np.testing.assert_array_equal(later["ids"]["id"], dataset.train["inputs"]["ids"]["id"])


def test_row_numbers_are_padded_and_held_to_their_table(column):
    dataset = read(
        column("3 007", "", "0"), bags=["id"], bag_separator=" ", ids_as="rows", bag_size=3
    )
    assert dataset.train["inputs"]["ids"]["id"].tolist() == [[3, 7, -1], [-1] * 3, [0, -1, -1]]
    description = describe(dataset) | {"input_limits": {"ids": {"id": [8]}}}
    with pytest.raises(UsageError, match=r"Example 1 of .* row number 8 for 'id', .* has 8 rows"):
        read_inputs(column("7", "1 8"), description)
    with pytest.raises(UsageError, match=r"line 3, .* has 4 ids, but there is room for 3"):
        read_inputs(column("7", "1 2 3 4"), description)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["5", "1.23457E+17"], {}, r"line 3, column 'id': '1.23457E\+17' .* lost some"),
        (["5", "9007199254740992.0"], {}, "lost some of the id's digits"),
        (["1234", "1.234"], {}, "'1.234' would share a row with '1234'"),
        (["7", "007"], {"ids_as": "rows"}, "'007' would share a row with '7'"),
        (["7", "-1"], {"ids_as": "rows"}, "line 3.* is no row number"),
        (["7", "4294967303"], {"ids_as": "rows"}, "is no row number"),
        (["7", str(NONE)], {"ids_as": "rows"}, "is no row number"),
        (["7", "8", "Total"], {}, "line 4: 'Total' looks like a row of totals"),
        (["7", ""], {"missing": "error"}, "line 3.* the value is missing"),
        (["7", "8,9"], {"bags": ["id"]}, r"'8,9' is not a list of ids with '\|'"),
        (["[7]", "[8, 9]"], {"bags": ["id"], "bag_separator": ","}, "leave out brackets"),
        (["7", "8"], {"bags": ["y"]}, "'y' is the label"),
        (["7", "8"], {"bag_size": 0}, "from 1 to 4,096"),
    ],
)
def test_refusals(column, cells, options, message):
    with pytest.raises(UsageError, match=message):
        read(column(*cells), ids=["id"], **options)


def test_a_hash_that_is_another_ids_key_is_refused(column):
    with pytest.raises(UsageError, match="'a' would share a row with"):
        read(column(hashed("a"), "a"), ids=["id"])


def test_lists_are_for_bags_and_floats_may_hold_small_ids(tmp_path):
    columns = {"a": [1e15, None], "b": [[1], None], "c": [1e17, 1.0], "y": [0, 1]}
    parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    inputs = read(path, ids=["a"], bags=["b"], ignore=["c"]).train["inputs"]
    assert [numbers(x) for x in inputs["ids"].values()] == [[10**15, NONE], [[1], [NONE]]]
    with pytest.raises(UsageError, match=r"(?s)holds lists; name it in bags.*lost some"):
        read(path, ids=["a", "b", "c"])
