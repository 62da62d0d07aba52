import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs
from tests.data.tables.test_tables import CITIES, HEADER, INCOMES, KINDS, SIZES, assert_clean

COLUMNS = dict(zip(HEADER, [SIZES, INCOMES, CITIES, KINDS], strict=True))


@pytest.fixture
def write(tmp_path):
    def write(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
        return tmp_path / "t.parquet"

    return write


def test_parquet_gives_what_csv_does(write):
    typed = COLUMNS | {
        "Größe": pa.array(SIZES, pa.float32()),
        "net income": [decimal.Decimal(x) for x in INCOMES],
        "city": pa.array(CITIES).dictionary_encode(),
        "__index_level_0__": list(range(8)),
        "tags": [[{"a": [1]}]] * 8,
    }
    assert_clean(data.table(path=write(typed, row_group_size=3), label="KIND", ignore=["tags"]))
    with pytest.raises(UsageError, match=r"'tags' .* of type list<.* add it to ignore"):
        data.table(path=write(typed), label="kind")


def test_nulls_booleans_and_codes_match_their_spelling_in_csv(write, tmp_path):
    columns = {"x": [1, None, 3], "b": [True, None, False], "zip": [7.0, 8.0, None], "y": [0, 1, 0]}
    path = write(columns)
    dataset = data.table(path=path, label="y", categorical=["zip"], validation_path=path)
    inputs = [[-1, 0, 1, 1, 0], [0, 0, 0, 0, 1], [1, 1, 0, 0, 0]]
    assert dataset.train["inputs"].tolist() == inputs
    (tmp_path / "t.csv").write_text("x,b,zip\n1,TRUE,7\n,,8\n3,False,\n")
    assert read_inputs(tmp_path / "t.csv", describe(dataset)).tolist() == inputs


def test_a_stored_dictionary_adds_no_class_that_no_row_has(write):
    kinds = pa.DictionaryArray.from_arrays(pa.array([2, 1, 2], pa.int8()), ["unused", "b", "a"])
    path = write({"x": [1, 2, 3], "y": kinds}, row_group_size=2)
    dataset = data.table(path=path, label="y", validation_path=path)
    assert (dataset.class_names, dataset.train["labels"].tolist()) == (["a", "b"], [0, 1, 0])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, float("inf")], "row 2, column 'x': 'inf' is too large"),
        ([datetime.date(2024, 1, 2)] * 2, "holds dates"),
        ([b"a", b"b"], "of type binary"),
    ],
)
def test_unusable_columns(write, column, message):
    with pytest.raises(UsageError, match=message):
        data.table(path=write({"x": column, "y": [0, 1]}), label="y")


def varint(number):
    number, encoded = number * 2, bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


@pytest.mark.parametrize(
    ("rows", "message"),
    [(2**40, "the limits are"), (2**27, "unpacks to more"), (9000, "damaged Parquet")],
)
def test_a_footer_that_claims_more_rows_is_refused(write, rows, message):
    path = write({"x": [1.5, 2.5] * 777, "y": [0, 1] * 777})
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[start:-8].replace(b"\x16" + varint(1554), b"\x16" + varint(rows))
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(UsageError, match=message):
        data.table(path=path, label="y")


def test_a_cut_file_is_named(write):
    path = write(COLUMNS)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match="damaged Parquet"):
        data.table(path=path, label="kind")
