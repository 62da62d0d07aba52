"""From a file in any of the table formats to its columns."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._files import decode, first_bytes, read_bytes
from fnpar.data._tables.columns import Columns, quote
from fnpar.data._tables.delimited import DELIMITERS, read_delimited
from fnpar.data._tables.parquet import read_parquet

_OTHER_FORMATS = {
    b"PK\3\4": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUM": "a NumPy array",
    b"ARRO": "an Arrow file",
}
_TOTAL = re.compile(r"(?:(?:grand |sub[ -]?)?totals?|totale|totaal|sum|summe|gesamt|somme) ?:?")
_AVERAGE = re.compile(r"(?:average|avg|mean) ?:?")


def read_columns(
    path: Path,
    wanted: Sequence[str],
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    training: bool = True,
) -> Columns:
    """The table with the `wanted` columns. The options of training are only hints afterwards."""
    start = first_bytes(path, 4)
    if start == b"PAR1":
        return read_parquet(path)
    if start in _OTHER_FORMATS:
        raise UsageError(
            f"{path} is {_OTHER_FORMATS[start]}, but a table is needed; save it as CSV or Parquet."
        )
    if training:
        delimiters, encodings = [delimiter] if delimiter else DELIMITERS, [encoding]
    else:
        delimiters, encodings = [*DELIMITERS, delimiter or ","], ["utf-8", encoding]
    return read_delimited(
        decode(
            read_bytes(path, remedy="save the table as Parquet"),
            path,
            encodings=list(filter(None, encodings)) if encoding else (),
            remedy="set encoding" if training else "",
        ),
        str(path),
        wanted=wanted,
        delimiters=list(dict.fromkeys(delimiters)),
    )


def is_summary(text: str) -> bool:
    return len(text) < 16 and any(x.fullmatch(text.lower()) for x in (_TOTAL, _AVERAGE))


def refuse_summaries(columns: Columns, trusted: Collection[int]) -> None:
    """Refuses a row that starts with a word such as "Total", and a note below the table.

    In a `trusted` column, such words are categories.
    """
    if columns.lines is None:
        return
    last = [str(columns.values(column)[-1]).strip() for column in range(len(columns.names))]
    first = next(column for column, text in enumerate(last) if text)
    for column in sorted({0, first} - set(trusted)):
        texts = columns.texts(column)
        words = {text for text in set(texts) if len(text) < 16 and _TOTAL.fullmatch(text.lower())}
        if is_summary(texts[-1]) and texts.count(texts[-1]) == 1:
            words.add(texts[-1])
        if words:
            row = next(row for row, text in enumerate(texts) if text in words)
            raise UsageError(
                f"{columns.row(row)}: {quote(texts[row])} looks like a row of totals, and not like "
                "an example; delete it. If it is a category, name its column in categorical."
            )
    alone = len(last) > 2 and not any(last[1:]) and columns.texts(0).count(last[0]) == 1
    if alone and " " in last[0] and 0 not in trusted:
        raise UsageError(
            f"{columns.row(columns.count - 1)}: {quote(last[0])} stands alone in its row, and "
            "looks like a note; delete it."
        )


def refuse_sums(columns: Columns, numbers: Mapping[int, np.ndarray]) -> None:
    """Refuses a last row in which every number is the sum of at least three above it."""
    ends = [values for values in numbers.values() if not np.isnan(values[-1])]
    if (
        columns.lines is not None
        and any(
            np.count_nonzero(np.nan_to_num(x[:-1])) >= (3 if len(ends) > 1 else 10) for x in ends
        )
        and any(abs(x[-1]) > np.nan_to_num(abs(x[:-1])).max() for x in ends)
        and all(math.isclose(np.nansum(x[:-1]), x[-1], rel_tol=1e-5, abs_tol=1e-9) for x in ends)
    ):
        raise UsageError(
            f"{columns.row(columns.count - 1)}: the numbers are the sums of the rows above, so "
            "this looks like a row of totals; delete it, or move it up if it is an example."
        )
