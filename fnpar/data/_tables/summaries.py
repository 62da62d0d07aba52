"""Rows of totals and notes, which people put below a table and which are no examples."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._tables.columns import Columns, quote

_TOTAL = re.compile(r"(?:(?:grand |sub[ -]?)?totals?|totale|totaal|sum|summe|gesamt|somme) ?:?")
_AVERAGE = re.compile(r"(?:average|avg|mean) ?:?")


def is_summary(text: str) -> bool:
    return len(text) < 16 and any(x.fullmatch(text.lower()) for x in (_TOTAL, _AVERAGE))


def refuse_summaries(columns: Columns, trusted: Collection[int], ids: Collection[int]) -> None:
    """Refuses a row that starts with a word such as "Total", and a note below the table.

    In a `trusted` column, such words are categories. Among `ids` they are, but in the last row.
    """
    if columns.delimiter is None:
        return
    last = [columns.values(column)[-1].as_py().strip() for column in range(len(columns.names))]
    first = next(column for column, text in enumerate(last) if text)
    for column in sorted({0, first} - set(trusted)):
        if column in ids:
            if is_summary(last[column]) and _only_last(columns, column):
                raise UsageError(
                    f"{columns.row(columns.count - 1)}: {quote(last[column])} looks like a row of "
                    "totals; delete it, or move it up if it is an example."
                )
            continue
        words = columns.words(column)
        found = [word for word in words.distinct if _TOTAL.fullmatch(word.lower())]
        if is_summary(last[column]) and _only_last(columns, column):
            found.append(words.at(-1))
        if found:
            raise UsageError(
                f"{columns.row(words.first_row(found[0]))}: {quote(found[0])} looks like a row of "
                "totals, and not like an example; delete it. If it is a category, name its column "
                "in categorical."
            )
    alone = len(last) > 2 and not any(last[1:]) and _only_last(columns, 0)
    if alone and " " in last[0] and 0 not in trusted:
        raise UsageError(
            f"{columns.row(columns.count - 1)}: {quote(last[0])} stands alone in its row, and "
            "looks like a note; delete it."
        )


def _only_last(columns: Columns, column: int) -> bool:
    codes = columns.words(column).codes
    return codes[-1] not in codes[:-1]


def refuse_sums(columns: Columns, numbers: Mapping[int, np.ndarray]) -> None:
    """Refuses a last row in which every number is the sum of at least three above it."""
    ends = [values for values in numbers.values() if not np.isnan(values[-1])]
    if (
        columns.delimiter is not None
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
