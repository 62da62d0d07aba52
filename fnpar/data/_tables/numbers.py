"""Numbers as people write them in tables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import LARGEST
from fnpar.data._tables.columns import Columns, quote

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"})

_SPACES = " '\u2019\xa0\u2009\u202f"
_OTHER = {".": ",", ",": "."}


def _pattern(mark: str) -> re.Pattern[str]:
    joint, point = f"[{_OTHER[mark]}{_SPACES}]", re.escape(mark)
    grouped = rf"[1-9]\d{{0,2}}(?:{joint}\d{{3}})+(?:{point}\d*)?"
    plain = rf"(?:\d++(?:{point}\d*+)?|{point}\d++)(?:[eE][-+]?\d++)?"
    return re.compile(rf"[-+\u2212]?(?:{plain}|{grouped})", re.ASCII)


_PATTERNS = {mark: _pattern(mark) for mark in _OTHER}
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", "\u2212": "-"} | dict.fromkeys(other + _SPACES))
    for mark, other in _OTHER.items()
}
# Also what is meant as a number but is not read as one: 5%, $5, 5 EUR, (5), 5-, '5, ="5", <5, inf.
_AROUND = "[-+\u2212\u2013()%$\xa2-\xa5\u20a0-\u20c0<>~='\"\\s]"
_LOOKS_NUMERIC = re.compile(
    rf"{_AROUND}*+(?:(?:USD|EUR|GBP|CHF) ?)?"
    rf"(?:[.,]?\d[\d.,{_SPACES}]*+(?:e[-+]?\d++)?|inf(?:inity)?)"
    rf"(?:USD|EUR|GBP|CHF)?{_AROUND}*+",
    re.IGNORECASE,
)


class Mark(NamedTuple):
    """A column's decimal mark, and how it is known."""

    sign: str
    reason: str


def looks_numeric(columns: Columns, column: int, *, label: bool = False) -> bool:
    """Whether half of the cells, or half of the different ones, are meant as numbers."""
    if columns.has_numbers(column):
        return True
    words = columns.words(column)
    counts = dict(zip(words.distinct, np.bincount(words.codes).tolist(), strict=True))
    filled = [text for text in counts if text.lower() not in MISSING]
    filled = [text for text in filled if not (label and text == str(LEFT_OUT))]
    numbers = list(filter(_LOOKS_NUMERIC.fullmatch, filled))
    return bool(numbers) and (
        2 * len(numbers) >= len(filled)
        or 2 * sum(map(counts.__getitem__, numbers)) >= sum(map(counts.__getitem__, filled))
    )


def read_numbers(
    columns: Columns, wanted: list[int], marks: Mapping[int, Mark], *, training: bool = True
) -> dict[int, np.ndarray]:
    """The `wanted` columns in float64, with NaN for what is missing."""
    numbers = {}
    for column in wanted:
        if columns.has_numbers(column):
            values = columns.values(column).to_numpy().astype(np.float64)
        else:
            values = _parse(columns, column, *marks.get(column, (".", "")), training)
        if (beyond := abs(values) > LARGEST).any():
            row = int(beyond.argmax())
            raise UsageError(
                f"{columns.cell(row, column)}: {quote(columns.words(column).at(row))} is too large "
                "for float32; correct the cell, or leave it empty."
            )
        numbers[column] = values
    return numbers


def possible_marks(text: str) -> list[str]:
    """The decimal marks with which `text` is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]


def value_of(text: str, mark: str) -> float:
    return float(text.translate(_TO_PYTHON[mark]))


def _parse(columns: Columns, column: int, mark: str, reason: str, training: bool) -> np.ndarray:
    matches, table = _PATTERNS[mark].fullmatch, _TO_PYTHON[mark]
    words = columns.words(column)
    values = np.full(len(words.distinct), np.nan)
    for code, text in enumerate(words.distinct):
        if matches(text):
            values[code] = float(text.translate(table))
        elif text.lower() not in MISSING:
            problem = f"{columns.cell(words.first_row(text), column)}: {quote(text)}"
            if _PATTERNS[_OTHER[mark]].fullmatch(text):
                raise UsageError(
                    f"{problem} is not a number with the decimal mark {mark!r}, and {reason}; "
                    "write the column's numbers in one way."
                )
            way_out = ", or name the column in categorical or ignore" if training else ""
            raise UsageError(
                f"{problem} is not a plain number, but the column is numeric. Correct the cell, "
                f"leave it empty if the value is missing{way_out}."
            )
    return values[words.codes]
