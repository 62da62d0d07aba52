"""CSV and its relatives, as spreadsheets and people save them.

pyarrow splits rows into cells. This module finds the header by the names that are wanted, and
sees to it that every row below is read or refused by its line.
"""

from __future__ import annotations

import functools
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from fnpar._errors import UsageError
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, fold_name, quote, tidy

DELIMITERS = (",", ";", "\t", "|")

_MAX_ROW = 1 << 20
_HEADER_WITHIN = 100  # Rows that are not empty.
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_NUMBER = re.compile(r"[-+]?[\d.,]+")
# Decoded text has neither of these, so they can mark things inside a row.
_LINE_BREAK, _STRAY_QUOTE = "\r", "\0"


def read_delimited(
    text: str, source: str, *, wanted: Sequence[str], delimiters: Sequence[str] = DELIMITERS
) -> Columns:
    """The table in `text`, whose header is the row that has the `wanted` names."""
    text = text.removesuffix("\x1a")
    if declared := _DECLARED.match(text):  # Excel's way to name the delimiter.
        text, delimiters = text[declared.end() :], [declared[1]]
    delimiter, top, header = _find_header(text[: 2 * _MAX_ROW], source, wanted, delimiters)
    names = [tidy(name) for name in header]
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"{source} has {len(names):,} columns, but the limit is {MAX_COLUMNS:,}.")
    if _STRAY_QUOTE not in "".join(names) and {*map(fold_name, wanted)} - {*map(fold_name, names)}:
        # No rows, so that the caller's look-up reports the missing column before all else.
        return Columns(source=source, names=names, cells=[], count=0)

    rows = {line: row for line, row in _rows(text, source, delimiter) if line >= top}
    del text
    table, lines = _split_evenly(rows, source, delimiter, len(names)), np.array(list(rows))
    # The header itself, and its repeats in files that were joined.
    headers = functools.reduce(compute.and_, (compute.equal(x, x[0]) for x in table.columns))
    examples = np.flatnonzero(~headers.to_numpy())
    if not examples.size:
        raise UsageError(f"{source} has a header on line {top}, but no rows below it.")
    return Columns(
        source=source,
        names=names,
        cells=table.take(examples).columns,
        count=len(examples),
        lines=lines[examples],
        delimiter=delimiter,
    )


def _rows(text: str, source: str, delimiter: str) -> Iterator[tuple[int, str]]:
    """The rows that are not empty, each with the line that it starts on.

    pyarrow counts no lines, sees no quote after a space, and lets one that is never closed take in
    the rest of the file. So spaces before a cell are removed, and quotes are marked.
    """
    edge = rf"[^{re.escape(delimiter)}\n]"
    cell = rf'(?<!{edge})(?=[ "]) *+(?:("(?:[^"]++|"")*+")(?= *(?!{edge}))|("))?'

    def marked(match: re.Match[str]) -> str:
        return _STRAY_QUOTE if match[2] else (match[1] or "").replace("\n", _LINE_BREAK)

    line, is_empty = 1, _empty(delimiter).fullmatch
    for row in re.sub(cell, marked, text).split("\n"):
        if len(row) > _MAX_ROW:
            raise UsageError(
                f"{source}, line {line}: the row is longer than {_MAX_ROW:,} characters, the "
                "limit; is it a table, and are its quotes closed?"
            )
        if not is_empty(row):
            yield line, row
        line += 1 + row.count(_LINE_BREAK)


def _empty(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf'(?:[\s{re.escape(delimiter)}]|"\s*+"(?!"))*+')


def _split(rows: Sequence[str], delimiter: str, width: int) -> tuple[pa.Table, dict[int, int]]:
    """The cells of the rows that have `width` of them, and by index how many the others have."""
    others, names = {}, list(map(str, range(width)))

    def note(row: csv.InvalidRow) -> str:
        others[row.number - 1] = row.actual_columns
        return "skip"

    mark = delimiter if delimiter.isascii() else "\x1f"  # pyarrow takes only ASCII.
    table = csv.read_csv(
        pa.py_buffer("\n".join([*rows, ""]).replace(delimiter, mark).encode("utf-8", "replace")),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=16 * _MAX_ROW),
        csv.ParseOptions(delimiter=mark, newlines_in_values=True, invalid_row_handler=note),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    if mark != delimiter:
        table = pa.table([compute.replace_substring(x, mark, delimiter) for x in table], names)
    return table, others


def _split_evenly(rows: dict[int, str], source: str, delimiter: str, width: int) -> pa.Table:
    """The cells of all `rows`, which are keyed by line. Only empty ones may lie beyond `width`."""
    lines, texts = list(rows), list(rows.values())
    if stray := next((line for line, row in rows.items() if _STRAY_QUOTE in row), None):
        raise UsageError(
            f"{source}, line {stray}: the row cannot be read. A cell that starts with a quote must "
            "end with one, and a quote inside it is written twice."
        )
    table, others = _split(texts, delimiter, width)
    for index, count in others.items():
        kept, *surplus = texts[index].rsplit(delimiter, max(count - width, 0))
        if not surplus or not all(map(_empty(delimiter).fullmatch, surplus)):
            remedy = "complete the row, or delete it if it is a note"
            if surplus:
                remedy = f"put quotes around a cell that contains {delimiter!r}"
            raise UsageError(
                f"{source}, line {lines[index]}: the header has {width} cells, but this row has "
                f"{count} ({quote(texts[index])}); {remedy}."
            )
        texts[index] = kept
    if others:
        table, _ = _split(texts, delimiter, width)
    # Two stray quotes, such as ditto marks, turn all the rows between them into one cell.
    broken = np.flatnonzero([_LINE_BREAK in row for row in texts])
    for column, cells in enumerate(table.take(broken).columns if width > 1 else ()):
        for index, cell in zip(broken.tolist(), cells.to_pylist(), strict=True):
            counts = [piece.count(delimiter) for piece in cell.split(_LINE_BREAK)]
            if counts == [width - 1 - column, *[width - 1] * (len(counts) - 2), column]:
                raise UsageError(
                    f"{source}, line {lines[index]}: a quote opens a cell that takes in the rows "
                    f"down to line {lines[index] + len(counts) - 1}; remove the stray quotes."
                )
    return table


def _find_header(
    text: str, source: str, wanted: Sequence[str], delimiters: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's line and cells; or a likely row if none has the names."""
    names, options = {*map(fold_name, wanted)}, []
    for delimiter in delimiters:
        sample = _sample(text, source, delimiter)
        usual = statistics.median_high([len(row) for row in sample.values()][-9:] or [0])
        # A title may mention a column's name too, but is narrower than the rows below it.
        scores = {
            line: (
                len(names & {*map(fold_name, row)}),
                len(row) >= min(usual, max(usual - 1, 2)),
            )
            for line, row in sample.items()
        }
        if top := max(scores, key=scores.__getitem__, default=0):  # The first of equals.
            options.append((scores[top][0], len(sample[top]), top, delimiter, sample))
    if not options:
        raise UsageError(f"{source} is empty at the top, where it should have a header and rows.")
    found, width, top, delimiter, sample = max(options, key=lambda option: option[:2])
    for line, row in sample.items():
        filled = list(filter(None, map(str.strip, row)))
        numeric = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) >= max(width, 3) - 1
        if line < top and found == len(names) and len(filled) == width > 1 and numeric:
            raise UsageError(
                f"{source}, line {line}: this looks like data, but the header with "
                f"{quote(wanted[0])} is on line {top}; move the header to the top."
            )
    return delimiter, top, sample[top]


def _sample(text: str, source: str, delimiter: str) -> dict[int, list[str]]:
    """The first rows by line, each up to its last cell that holds something."""
    mark, sample = re.escape(delimiter), {}
    cell = re.compile(rf'(?:"((?:[^"]++|"")*+)")?([^{mark}]*+){mark}?')
    for line, row in itertools.islice(_rows(text, source, delimiter), _HEADER_WITHIN):
        cells = sample[line] = [x.replace('""', '"') + bare for x, bare in cell.findall(row)]
        while cells and not cells[-1].strip():
            cells.pop()
        if len(cells) > 3 * MAX_COLUMNS:  # With room for the commas inside numbers.
            raise UsageError(f"{source} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}.")
    return sample
