"""CSV and its relatives, as spreadsheets and people save them."""

from __future__ import annotations

import array
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, fold_name, quote, tidy

DELIMITERS = (",", ";", "\t", "|")

_MAX_LINE = 1 << 20
_HEADER_WITHIN = 100  # Rows that are not empty.
_HEADER_LINES = 10_000
_PART_CELLS = 1 << 18
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_NUMBER = re.compile(r"[-+]?[\d.,]+")

_Record = tuple[int, list[str]]  # The line that it starts on, and its cells.


def read_delimited(
    text: str, source: str, *, wanted: Sequence[str], delimiters: Sequence[str] = DELIMITERS
) -> Columns:
    """The table in `text`, whose header is the row that has the `wanted` names."""
    text = text.removesuffix("\x1a")
    if declared := _DECLARED.match(text):  # Excel's way to name the delimiter.
        text, delimiters = text[declared.end() :], [declared[1]]
    content = text.encode("utf-8", "replace")  # A StringIO would take four bytes a character.
    del text
    delimiter, above, header = _find_header(content, source, wanted, delimiters)
    width = _extent(header)
    if width > MAX_COLUMNS:
        raise UsageError(f"{source} has {width:,} columns, but the limit is {MAX_COLUMNS:,}.")
    names = [tidy(name) for name in header[:width]]
    if not {fold_name(name) for name in wanted} <= {fold_name(name) for name in names}:
        # No rows, so that the caller's look-up reports the missing column before all else.
        return Columns(source=source, names=names, cells=[], count=0)

    lines, rows, parts = array.array("q"), [], []
    for line, row in _records(content, source, delimiter):
        if line <= above or row == header:  # Files that were joined repeat their header.
            continue
        if len(row) != width:
            if len(row) < width or _extent(row) > width:
                raise _ragged(source, line, row, width, delimiter)
            del row[width:]
        lines.append(line)
        rows.append(row)
        if len(rows) * width >= _PART_CELLS:
            parts.append(np.array(rows, np.dtypes.StringDType()))
            rows.clear()
    if not lines:
        raise UsageError(f"{source} has a header on line {above}, but no rows below it.")
    parts.append(np.array(rows, np.dtypes.StringDType()).reshape(-1, width))
    del content
    return Columns(
        source=source,
        names=names,
        cells=list(np.concatenate(parts).T),
        count=len(lines),
        lines=np.array(lines),
        delimiter=delimiter,
    )


def _records(
    content: bytes, source: str, delimiter: str, *, strict: bool = True, limit: int | None = None
) -> Iterator[_Record]:
    """The rows that are not empty, within `limit` lines."""
    file, start, length = io.BytesIO(content), 1, 0

    def lines() -> Iterator[str]:
        nonlocal length
        while line := file.readline(_MAX_LINE + 1):
            length += len(line)
            if length > _MAX_LINE:
                raise UsageError(
                    f"{source}, line {start}: the row is longer than 1 MiB, the limit; is it a "
                    "table, and are its quotes closed?"
                )
            yield line.decode()

    reader = csv.reader(
        itertools.islice(lines(), limit), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    try:
        for row in reader:
            if reader.line_num > start and strict:
                _check_quotes(row, source, start, delimiter)
            if "".join(row).strip():
                yield start, row
            start, length = reader.line_num + 1, 0
    except csv.Error as error:
        if strict:
            raise UsageError(
                f"{source}, line {start}: the row cannot be read ({error}). A cell that starts "
                "with a quote must end with one, and a quote inside it is written twice."
            ) from None


def _check_quotes(row: list[str], source: str, line: int, delimiter: str) -> None:
    """Two stray quotes, such as ditto marks, turn all the rows between them into one cell."""
    for column, cell in enumerate(row):
        counts = [piece.count(delimiter) for piece in cell.split("\n")]
        whole = [len(row) - 1 - column, *[len(row) - 1] * (len(counts) - 2), column]
        if len(counts) > 1 and len(row) > 1 and counts == whole:
            raise UsageError(
                f"{source}, line {line}: a quote opens a cell that takes in the rows down to line "
                f"{line + len(counts) - 1}; remove the stray quotes."
            )


def _extent(row: list[str]) -> int:
    """How many cells there are up to the last that holds something."""
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _find_header(
    content: bytes, source: str, wanted: Sequence[str], delimiters: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's line and cells; or a likely row if none has the names."""
    names = {fold_name(name) for name in wanted}
    options = [
        (*_likeliest(sample, names), delimiter, sample)
        for delimiter in delimiters
        if (sample := _sample(content, source, delimiter))
    ]
    if not options:
        list(_records(content, source, delimiters[0], limit=_HEADER_LINES))  # Raises if it can.
        raise UsageError(f"{source} is empty at the top, where it should have a header and rows.")
    found, extent, index, delimiter, sample = max(options, key=lambda option: option[:2])
    line, header = sample[index]
    for number, row in sample[:index] if found == len(names) else ():
        filled = [cell.strip() for cell in row if cell.strip()]
        if len(filled) == extent > 1 and 2 * sum(map(_is_number, filled)) >= max(extent, 3) - 1:
            raise UsageError(
                f"{source}, line {number}: this looks like data, but the header with "
                f"{quote(wanted[0])} is on line {line}; move the header to the top."
            )
    return delimiter, line, header


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _sample(content: bytes, source: str, delimiter: str) -> list[_Record]:
    """The rows among which the header is sought; fewer if they are very wide."""
    sample, cells = [], 0
    for record in _records(content, source, delimiter, strict=False, limit=_HEADER_LINES):
        sample.append(record)
        cells += len(record[1])
        if len(sample) == _HEADER_WITHIN or cells > 10 * MAX_COLUMNS:
            break
    return sample


def _likeliest(sample: list[_Record], names: set[str]) -> tuple[int, int, int]:
    """Of the row that is most like a header: how many `names` it has, its extent and its index."""
    extents = [_extent(row) for _, row in sample]
    usual = statistics.median_high(extents[-9:])

    def score(index: int) -> tuple[int, bool]:
        found = names.intersection(map(fold_name, sample[index][1][: MAX_COLUMNS + 1]))
        # A title may mention a column's name too, but is narrower than the rows below it.
        return len(found), extents[index] >= min(usual, max(usual - 1, 2))

    index = max(range(len(sample)), key=score)  # The first of equals.
    return score(index)[0], extents[index], index


def _ragged(source: str, line: int, row: list[str], width: int, delimiter: str) -> UsageError:
    if len(row) > width:
        count, remedy = _extent(row), f"put quotes around a cell that contains {delimiter!r}"
    else:
        count, remedy = len(row), "complete the row, or delete it if it is a note"
    return UsageError(
        f"{source}, line {line}: the header has {width} cells, but this row has {count} "
        f"({quote(delimiter.join(row))}); {remedy}."
    )
