"""JSON Lines as a table, with a row for each object and a column for each key."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from fnpar._errors import UsageError
from fnpar.data._json_lines import kind_of, read_records
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, fold_name, tidy

_MAX_CELLS = 1 << 28


def read_objects(text: str, source: str, ids: Collection[str]) -> Columns:
    """A key that an object lacks is a missing value. A nested value is an error only if used.

    The keys whose folded names are among `ids` may hold lists.
    """
    lines: list[int] = []
    columns: dict[str, list[Any]] = {}
    for line, record in read_records([text], source):
        for key, value in record.items():
            column = columns.setdefault(key, [])
            column += [None] * (len(lines) - len(column))
            column.append(value)
        lines.append(line)
        if len(columns) > MAX_COLUMNS or len(columns) * len(lines) > _MAX_CELLS:
            raise UsageError(
                f"{source} has {len(columns):,} different keys by line {line}, but the limits are "
                f"{MAX_COLUMNS:,} columns and {_MAX_CELLS:,} cells."
            )
    if not lines:
        raise UsageError(f"{source} is empty, but should have a JSON object on each line.")
    return Columns(
        source=source,
        names=[tidy(_valid(key)) for key in columns],
        cells=[
            (_lists if fold_name(key) in ids else _cells)(x + [None] * (len(lines) - len(x)))
            for key, x in columns.items()
        ],
        count=len(lines),
        lines=np.array(lines),
    )


def _cells(values: list[Any]) -> pa.ChunkedArray | str:
    kinds = {type(value) for value in values if value is not None}
    if nested := kinds & {list, dict}:
        return f"JSON, with {kind_of(nested.pop()())} for a value"
    if kinds and kinds <= {int, float} and all(abs(x) < 2**53 for x in values if type(x) is int):
        return pa.chunked_array([values], pa.float64() if float in kinds else pa.int64())
    texts = [
        _valid(x) if isinstance(x, str) else "" if x is None else json.dumps(x) for x in values
    ]
    return pa.chunked_array([texts], pa.large_string())


def _lists(values: list[Any]) -> pa.ChunkedArray | str:
    if not any(isinstance(x, list) for x in values):
        return _cells(values)
    bags = [x if isinstance(x, list) else [x] for x in values]
    if isinstance(items := _cells([item for bag in bags for item in bag]), str):
        return items
    starts = np.cumsum([0, *map(len, bags)])
    return pa.chunked_array([pa.LargeListArray.from_arrays(starts, items.combine_chunks())])


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
