"""Each column's decimal mark.

A number such as `1,5` or `0.25` settles its own column. `1.100` does not, and a column with only
such numbers goes by the run that it is for, or by the other columns and the delimiter.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnpar._errors import UsageError
from fnpar.data._tables.columns import Columns, quote
from fnpar.data._tables.numbers import MISSING, Mark, possible_marks, value_of

_log = logging.getLogger("fnpar.data")

_USUAL = {",": ".", ";": ","}  # The mark that goes with a delimiter.


class _Doubt(NamedTuple):
    """A column whose numbers can all be read in two ways."""

    problem: str
    signs: set[str]  # The points and commas in it.
    uniform: bool  # Every number has one, as if it was written with three decimals.


def training_marks(columns: Columns, wanted: Sequence[int], decimal: str | None) -> dict[int, Mark]:
    """The marks of the `wanted` columns. One without any has that of the others, if they agree."""
    if decimal:
        return dict.fromkeys(wanted, Mark(decimal, f"decimal is {decimal!r}"))
    marks, doubts = _evidence(columns, wanted)
    shown = {mark.sign: mark for mark in reversed(marks.values())}
    if len(shown) > 1:
        _log.warning(
            f"{shown[','].reason}, and {shown['.'].reason}. Both are read as decimals; name a "
            "column in categorical if it holds no numbers."
        )
    for column, doubt in doubts.items():
        sign = _likely(columns, doubt, set(shown), alone=doubt.uniform or not shown)
        if sign is None:
            raise UsageError(f'{doubt.problem}; set decimal to "." or ",".')
        marks[column] = _assumed(doubt, sign, shown)
    signs = {mark.sign for mark in marks.values()}
    return dict.fromkeys(wanted, Mark(signs.pop(), "")) | marks if len(signs) == 1 else marks


def later_marks(
    columns: Columns, trained: Mapping[int, str | None], delimiter: str | None
) -> dict[int, Mark]:
    """For another file than the training one, whose marks and delimiter are given.

    The training marks hold, unless this file was plainly written in another way.
    """
    marks, doubts = _evidence(columns, list(trained))
    shown = {mark.sign: mark for mark in reversed(marks.values())}
    rewritten = any(trained[column] not in (None, mark.sign) for column, mark in marks.items())
    moved = len(columns.names) > 1 and columns.delimiter != delimiter
    for column, doubt in doubts.items():
        own = trained[column]
        opposed = moved and _USUAL.get(columns.delimiter or "", own) != own
        if own and not rewritten and (doubt.signs == {own} or not opposed):
            marks[column] = Mark(own, "")
            continue
        sign = _likely(columns, doubt, set(shown), alone=own == "." or not (own or shown))
        if sign is None or (own not in (None, sign) and doubt.signs != {sign}):
            raise UsageError(
                f"{doubt.problem}; add a 0 if those are decimals, or else remove the separator."
            )
        marks[column] = _assumed(doubt, sign, shown)
    return marks


def _evidence(columns: Columns, wanted: Sequence[int]) -> tuple[dict[int, Mark], dict[int, _Doubt]]:
    """The columns that show their mark, and those that leave it open."""
    marks, doubts = {}, {}
    for column in wanted:
        if columns.has_numbers(column):
            continue
        words, unclear = columns.words(column), []
        for text in words.distinct:
            possible = possible_marks(text) if "." in text or "," in text else []
            if len(possible) == 1:
                place = columns.cell(words.first_row(text), column)
                marks[column] = Mark(possible[0], f"{place} has {quote(text)}")
                break
            unclear += [text] * bool(possible)
        if unclear and column not in marks:
            text = next((x for x in unclear if "," in x), unclear[0])
            doubts[column] = _Doubt(
                f"{columns.cell(words.first_row(text), column)}: {quote(text)} could be "
                f"{value_of(text, '.'):g} or {value_of(text, ','):g}, and no other cell of its "
                "column tells",
                signs={sign for sign in ".," if any(sign in x for x in unclear)},
                uniform=len(unclear) == sum(x.lower() not in MISSING for x in words.distinct),
            )
    return marks, doubts


def _likely(columns: Columns, doubt: _Doubt, shown: set[str], *, alone: bool) -> str | None:
    """The mark by those `shown` in other columns, or, if it may do so `alone`, by the delimiter.

    A sign sets off thousands only where both agree, since another column's "1,2" may be a list.
    """
    if shown == doubt.signs and len(shown) == 1:
        return min(shown)
    if shown == {usual := _USUAL.get(columns.delimiter or "", ".")}:
        return usual
    return "." if alone and columns.delimiter == "," and doubt.signs == {"."} else None


def _assumed(doubt: _Doubt, sign: str, shown: Mapping[str, Mark]) -> Mark:
    reason = shown[sign].reason if sign in shown else "commas separate the cells"
    if doubt.signs != {sign} or sign not in shown:
        _log.warning(f"{doubt.problem}; its decimal mark is taken to be {sign!r}, since {reason}.")
    return Mark(sign, reason)
