"""A table's columns as they were read, before their cells are given a meaning."""

from __future__ import annotations

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fnpar._errors import UsageError

MAX_COLUMNS = 20_000

_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060\xad]")
_JOINTS = re.compile(r"[\s_\-\u2010-\u2015]+")


class Words(NamedTuple):
    """A column as text: row i holds `distinct[codes[i]]`."""

    distinct: list[str]
    codes: np.ndarray

    def at(self, row: int) -> str:
        return self.distinct[self.codes[row]]

    def first_row(self, word: str) -> int:
        return int((self.codes == self.distinct.index(word)).argmax())

    def respelt(self, spell: Callable[[str], str]) -> Words:
        places: dict[str, int] = {}
        codes = [places.setdefault(spell(word), len(places)) for word in self.distinct]
        return Words(list(places), np.array(codes, np.int32)[self.codes])


@dataclasses.dataclass(kw_only=True)
class Columns:
    """A table.

    Attributes:
        source: What to call it.
        names: The columns' names, which may be empty or repeated.
        cells: For each column, its text or its numbers, or for ids lists of those; or the name of a
            type that cannot be used.
        lines: The line on which each row starts, if the file has lines.
        delimiter: What separates the cells, if anything does.
    """

    source: str
    names: list[str]
    cells: list[pa.ChunkedArray | str]
    count: int
    lines: np.ndarray | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        self._folded: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            self._folded.setdefault(fold_name(name), []).append(column)

    def find(self, name: str, role: str) -> int:
        """The column that is called `name`, or else the one whose name is only spelt otherwise."""
        alike = self._folded.get(fold_name(name), [])
        found = [column for column in alike if self.names[column] == name] or alike
        if len(found) > 1:
            raise UsageError(
                f"Columns {found[0] + 1} and {found[1] + 1} of {self.source} are both called "
                f"{quote(name)}; rename one."
            )
        if not found:
            close = difflib.get_close_matches(fold_name(name), self._folded, n=1)
            guess = close and f"; did you mean {quote(self.names[self._folded[close[0]][0]])}?"
            raise UsageError(
                f"{self.source} has no column {quote(name)} ({role}){guess or '.'} Its columns "
                f"are {listed(self.names)}."
            )
        return found[0]

    def values(self, column: int, *, lists: bool = False) -> pa.ChunkedArray:
        cells = self.cells[column]
        if not (isinstance(cells, str) or lists) and pa.types.is_large_list(cells.type):
            raise UsageError(
                f"Column {quote(self.names[column])} of {self.source} holds lists; name it in bags."
            )
        if isinstance(cells, str):
            raise UsageError(
                f"Column {quote(self.names[column])} of {self.source} is of type {cells}, but only "
                "numbers, text, booleans and dates can be read; flatten it, or add it to ignore."
            )
        return cells

    def has_numbers(self, column: int) -> bool:
        """Whether the file stores the column as numbers, and not as text."""
        kind = self.values(column).type
        return pa.types.is_integer(kind) or pa.types.is_floating(kind)

    def words(self, column: int) -> Words:
        """The cells, without the space around them, in the order in which they first appear."""
        values, codes = distinct(self.values(column).combine_chunks())
        texts = ["" if x is None or x != x else str(x) for x in values.to_pylist()]
        return Words(texts, codes).respelt(lambda x: _visible(x).strip())

    def row(self, row: int) -> str:
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.source}, {place}"

    def cell(self, row: int, column: int) -> str:
        return f"{self.row(row)}, column {quote(self.names[column])}"


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values in the order in which they first appear, and each cell's place among them."""
    coded = cells.dictionary_encode()
    # A dictionary that Parquet stored has its own order, and words that no row has.
    used = coded.indices.dictionary_encode(null_encoding="encode")
    return coded.dictionary.take(used.dictionary), used.indices.to_numpy()


def _visible(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def tidy(text: str) -> str:
    """Text without the differences that nobody can see."""
    return " ".join(_visible(text).split())


def fold(text: str) -> str:
    """What is left of a word whatever its letter case, and with or without a full stop."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold().removesuffix(".")


def fold_name(name: str) -> str:
    return _JOINTS.sub(" ", fold(name).removeprefix("#")).strip()


def quote(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quote, names[:20])) + (", ..." if len(names) > 20 else "")
