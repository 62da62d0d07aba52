"""From text to rows, and from rows to cells. pyarrow splits them; what it cannot is refused."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from fnpar._errors import UsageError
from fnpar.data._tables.columns import MAX_COLUMNS, quote

_MAX_ROW = 1 << 20
# Runs of blanks that align columns: of two or more, so that a cell may hold one, or of any.
BLANKS = ("  ", " ")
# Decoded text has neither of these, so they can mark things inside a row.
_LINE_BREAK, STRAY_QUOTE = "\r", "\0"
_SAMPLED = 100  # Rows that are not empty.
_TOP = re.compile(r"(?:\W*+.*+){0,2000}")  # Lines with a word: room for cells that span several.


def unaligned(text: str, delimiter: str) -> tuple[str, str]:
    """The text with one character between its cells, and that character."""
    if delimiter not in BLANKS:
        return text, delimiter
    runs, mark = (r"[ \t]+", " ") if delimiter == " " else (r"[ \t]{2,}|\t", "\t")
    return re.sub(runs, mark, "\n".join(x.strip(" \t") for x in text.split("\n"))), mark


def sample(text: str, source: str, delimiter: str) -> dict[int, list[str]]:
    """The cells of the first rows, by line."""
    top = _TOP.match(text, 0, 2 * _MAX_ROW)
    text, delimiter = unaligned(top[0] if top else "", delimiter)
    mark, rows = re.escape(delimiter), {}
    cell = re.compile(rf'(?:^|{mark})(?:"((?:[^"]++|"")*+)")?([^{mark}]*+)')
    for line, row in itertools.islice(rows_of(text, source, delimiter), _SAMPLED):
        found = cell.findall(row if row[0] != delimiter else f" {row}")
        rows[line] = [(x.replace('""', '"') + bare).strip() for x, bare in found]
        if (width := len(trimmed(rows[line]))) > 3 * MAX_COLUMNS:  # Room for commas in numbers.
            raise UsageError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}.")
    return rows


def trimmed(row: list[str]) -> list[str]:
    """Up to the last cell that holds something."""
    return row[: next((i for i in range(len(row), 0, -1) if row[i - 1]), 0)]


def rows_of(text: str, source: str, delimiter: str) -> Iterator[tuple[int, str]]:
    """The rows that are not empty, each with the line that it starts on.

    pyarrow counts no lines, sees no quote after a space, and lets one that is never closed take in
    the rest of the file. So spaces before a cell are removed, and quotes are marked.
    """
    edge = rf"[^{re.escape(delimiter)}\n]"
    cell = rf'(?<!{edge})(?=[ "]) *+(?:("(?:[^"]++|"")*+")(?= *(?!{edge}))|("))?'

    def marked(match: re.Match[str]) -> str:
        return STRAY_QUOTE if match[2] else (match[1] or "").replace("\n", _LINE_BREAK)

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


def split_evenly(
    rows: dict[int, str], source: str, delimiter: str, width: int, model: str
) -> pa.Table:
    """The cells of all `rows`, which are keyed by line. Only empty ones may lie beyond `width`.

    `model` is what has that many cells.
    """
    lines, texts = list(rows), list(rows.values())
    if stray := next((line for line, row in rows.items() if STRAY_QUOTE in row), None):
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
                f"{source}, line {lines[index]}: {model} has {width} cells, but this row has "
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
