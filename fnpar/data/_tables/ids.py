"""A table's id columns, as 64-bit keys or as row numbers.

An id's key depends on that id alone. So no vocabulary is stored, and a later file may add ids.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fnpar._errors import UsageError
from fnpar.data._inputs import as_keys
from fnpar.data._rows import Array, select
from fnpar.data._tables.columns import Columns, distinct, quote, tidy
from fnpar.data._tables.numbers import MISSING

_MAX_BAG = 4096

_NONE = 2**64 - 1
_MOST_ROWS = 2**31 - 1
_DRESSED = re.compile(r"""="(\d+)"|'(\d+)|(-?\d+)[.,]00?""", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u2019])\d{3}(?:\1\d{3})*", re.ASCII)
_ROUNDED = re.compile(r"-?\d(?:[.,]\d+)?[eE]\+\d+", re.ASCII)
_PART = 1 << 16


class Ids(NamedTuple):
    """A column's ids as numbers. Those of row i are `numbers[starts[i] : starts[i + 1]]`."""

    numbers: np.ndarray
    starts: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def inputs(self, feature: Mapping[str, Any], rows: np.ndarray | int) -> Array:
        size = feature["bag_size"]

        def read(rows: np.ndarray) -> np.ndarray:
            places = self.starts[rows, None] + np.arange(size or 1)
            filled = places < self.starts[rows + 1, None]
            numbers = np.full(places.shape, _NONE, np.uint64)
            numbers[filled] = self.numbers[places[filled]]
            numbers = numbers if size else numbers[:, 0]
            return as_keys(numbers) if feature["type"] == "key" else numbers.astype(np.int32)

        return select(read, rows, *self)


def check_bags(separator: str, size: int | None) -> None:
    if not separator:
        raise UsageError('bag_separator is empty, but must be text, such as "|".')
    if size is not None and not 1 <= size <= _MAX_BAG:
        raise UsageError(f"bag_size is {size}, but must be from 1 to {_MAX_BAG:,}.")


def id_columns(
    columns: Columns,
    ids: Sequence[str],
    bags: Sequence[str],
    separator: str,
    taken: Collection[int],
) -> dict[int, str | None]:
    """Each column of ids, with its separator if it holds bags."""
    found: dict[int, str | None] = {columns.find(name, "in ids"): None for name in ids}
    found |= {columns.find(name, "in bags"): separator for name in bags}
    if both := found.keys() & taken:
        raise UsageError(
            f"{quote(columns.names[both.pop()])} is the label or in categorical, and so cannot be "
            "in ids or bags too."
        )
    return found


def id_feature(
    columns: Columns, column: int, kind: str, separator: str | None, bag_size: int | None
) -> tuple[dict[str, Any], Ids]:
    """What the training file says of an id column, and its ids. A bag has a `separator`."""
    cells = _Cells(columns, column, separator)
    feature = {"type": kind, "separator": separator, "bag_size": None, "digits": cells.digits()}
    if separator:
        cells.require_separated(separator)
        feature["bag_size"] = bag_size or _MAX_BAG
    ids = cells.read(feature)
    if separator and not bag_size:
        feature["bag_size"] = max(int(ids.sizes.max()), 1)
    return feature | {"distinct": cells.count, "shortest": cells.shortest()}, ids


def read_ids(columns: Columns, column: int, feature: Mapping[str, Any]) -> Ids:
    return _Cells(columns, column, feature["separator"]).read(feature)


class _Cells:
    """A column's ids as the file spells them. Python sees only those that are not plain numbers."""

    def __init__(self, columns: Columns, column: int, separator: str | None) -> None:
        self._columns, self._column = columns, column
        cells = columns.values(column, lists=bool(separator)).combine_chunks()
        self._listed = pa.types.is_large_list(cells.type)
        if separator and not self._listed:
            cells = compute.split_pattern(_as_text(cells), separator)
        self._rows = np.arange(columns.count)
        if separator:
            self._rows = self._rows.repeat(cells.value_lengths().fill_null(0))
            cells = cells.flatten()
        values, self._codes = distinct(cells)
        self._texts = compute.utf8_trim_whitespace(_as_text(values).fill_null(""))
        self.count = 0

    def digits(self) -> int | None:
        """The length of all ids, if they are numbers that zeros fill up to one length."""
        numbers = self._texts.filter(self._matching(r"^\d+$"))
        lengths = compute.utf8_length(numbers).unique()
        padded = len(lengths) == 1 and self._matching(r"^0\d+$").any()
        others = (x.as_py().lower() for x in self._texts.filter(~self._matching(r"^\d+$")))
        return lengths[0].as_py() if padded and all(x in MISSING for x in others) else None

    def shortest(self) -> int | None:
        """The fewest digits of an id that is a number."""
        numbers = self._texts.filter(self._matching(r"^\d+([.,]00?)?$"))
        whole = compute.replace_substring_regex(numbers, "[.,].*", "")
        return compute.min(compute.utf8_length(whole)).as_py()

    def require_separated(self, separator: str) -> None:
        if self._listed:
            return
        alone = len(self._rows) <= self._columns.count
        if (joined := self._matching(r"^\[|[,;|\s]" if alone else r"^\[")).any():
            raise self._error(
                int(joined.argmax()),
                f"is not a list of ids with {separator!r} between them; set bag_separator, and "
                "leave out brackets and quotes",
            )

    def read(self, feature: Mapping[str, Any]) -> Ids:
        least = feature["digits"] or 1
        plain = self._matching(r"^(0|[1-9]\d{0,18})$")
        plain &= compute.utf8_length(self._texts).to_numpy() >= least
        numbers = np.empty(len(plain), np.uint64)
        numbers[plain] = self._texts.filter(plain).cast(pa.uint64()).to_numpy()
        others = np.flatnonzero(~plain)
        for codes in np.split(others, range(_PART, len(others), _PART)):
            pairs = zip(codes.tolist(), self._texts.take(codes).to_pylist(), strict=True)
            numbers[codes] = [self._number(code, text, feature) for code, text in pairs]
        if feature["type"] == "row" and (far := (numbers >= _MOST_ROWS) & (numbers < _NONE)).any():
            raise self._no_row(int(far.argmax()))
        self._require_apart(numbers)
        filled = (numbers != _NONE)[self._codes]
        sizes = np.bincount(self._rows[filled], minlength=self._columns.count)
        if sizes.max() > (most := feature["bag_size"] or 1):
            raise UsageError(
                f"{self._columns.cell(int(sizes.argmax()), self._column)}: the bag has "
                f"{sizes.max():,} ids, but there is room for {most:,}; shorten it, or train with a "
                f"larger bag_size, of up to {_MAX_BAG:,}."
            )
        return Ids(numbers[self._codes[filled]], np.concatenate([[0], sizes.cumsum()]))

    def _number(self, code: int, text: str, feature: Mapping[str, Any]) -> int:
        word = _spelling(text)
        if word.lower() in MISSING:
            return _NONE
        if _ROUNDED.fullmatch(word) or (text.endswith(".0") and _beyond_floats(word)):
            raise self._error(
                code,
                "is a floating-point number that has lost some of the id's digits; save the column "
                "as text or as integers",
            )
        if grouped := _GROUPED.fullmatch(word):
            word = word.replace(grouped[1], "")
        if word.isascii() and word.isdigit() and len(word) <= 20:
            word = word.zfill(feature["digits"] or 0)  # A spreadsheet drops the zeros.
            if (feature["type"] == "row" or word == str(int(word))) and int(word) < _NONE:
                return int(word)
        if feature["type"] == "row":
            raise self._no_row(code)
        return int.from_bytes(hashlib.blake2b(word.encode(), digest_size=8).digest(), "big")

    def _require_apart(self, numbers: np.ndarray) -> None:
        ranked = np.sort(numbers[numbers != _NONE])
        repeated = ranked[1:][ranked[1:] == ranked[:-1]]
        self.count, first = len(ranked) - len(repeated), dict[int, str]()
        codes = np.flatnonzero(np.isin(numbers, repeated))
        for code, text in zip(codes.tolist(), self._texts.take(codes).to_pylist(), strict=True):
            if (other := first.setdefault(int(numbers[code]), _spelling(text))) != _spelling(text):
                raise self._error(
                    code,
                    f"would share a row with {quote(other)}; spell them alike if they are one id, "
                    "and otherwise rename one",
                )

    def _matching(self, pattern: str) -> np.ndarray:
        return compute.match_substring_regex(self._texts, pattern).to_numpy(False, writable=True)

    def _no_row(self, code: int) -> UsageError:
        return self._error(
            code,
            f"is no row number, which is a whole number from 0 to {_MOST_ROWS - 1:,}; correct it, "
            'or train with ids_as = "keys"',
        )

    def _error(self, code: int, problem: str) -> UsageError:
        place = self._columns.cell(int(self._rows[(self._codes == code).argmax()]), self._column)
        return UsageError(f"{place}: {quote(self._texts[code].as_py())} {problem}.")


def _as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_floating(cells.type):  # As in a CSV file; pyarrow would write 1e+10.
        return pa.array([x if x is None else str(x) for x in cells.to_pylist()], pa.large_string())
    return cells.cast(pa.large_string())


def _spelling(text: str) -> str:
    """Without what pandas and spreadsheets put around a number: 7.0, ="007" or '007."""
    word = tidy(text)
    return dressed[dressed.lastindex or 0] if (dressed := _DRESSED.fullmatch(word)) else word


def _beyond_floats(word: str) -> bool:
    return word.isascii() and word.removeprefix("-").isdigit() and abs(float(word)) >= 2**53
