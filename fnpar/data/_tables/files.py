"""From a file in any of the table formats to its columns."""

from __future__ import annotations

from pathlib import Path

from fnpar._errors import UsageError
from fnpar.data._decoding import decode
from fnpar.data._files import first_bytes, read_bytes
from fnpar.data._json_lines import is_json
from fnpar.data._tables.columns import Columns, fold_name
from fnpar.data._tables.delimited import Expected, read_delimited
from fnpar.data._tables.objects import read_objects
from fnpar.data._tables.parquet import read_parquet

_OTHER_FORMATS = {
    b"PK\3\4": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUM": "a NumPy array",
    b"ARRO": "an Arrow file",
}


def read_columns(path: Path, expected: Expected) -> Columns:
    start, ids = first_bytes(path, 4), set(map(fold_name, expected.ids))
    if start == b"PAR1":
        return read_parquet(path, ids)
    if start in _OTHER_FORMATS:
        raise UsageError(
            f"{path} is {_OTHER_FORMATS[start]}, but a table is needed; save it as CSV or Parquet."
        )
    content = read_bytes(path, remedy="save the table as Parquet")
    text = decode(content, path, encoding=expected.encoding, training=expected.training)
    del content
    if is_json(path):
        return read_objects(text, str(path), ids)
    return read_delimited(text, str(path), expected)
