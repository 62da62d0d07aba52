"""What the top of a delimited file shows: its delimiter, its header, or that it has none."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fnpar._errors import UsageError
from fnpar.data._tables.cells import BLANKS, trimmed
from fnpar.data._tables.columns import fold_name, listed, quote
from fnpar.data._tables.numbers import MISSING

Sample = Mapping[int, list[str]]

_NUMBER = re.compile(r"[-+]?(?=[.,]?\d)(?:[\d.,]|['\xa0\u202f]\d)++(?<!,)(?:[eE][-+]?\d++)?")
_PLAIN = re.compile(r"[-+]?\d+(\.\d*)?")
_PREFERRED = ("\t", ";", "|", ",", *BLANKS)  # Commas and blanks also occur inside cells.


class Top(NamedTuple):
    """A table's delimiter, its first line, and the names of its columns."""

    delimiter: str
    line: int
    names: list[str]


def find_header(samples: Mapping[str, Sample], source: str, wanted: Sequence[str]) -> Top:
    """The row that has the `wanted` names, or else a likely one. `samples` are by delimiter."""
    names, options, likeliest = {*map(fold_name, wanted)}, [], _likeliest(samples)
    for delimiter, whole in samples.items():
        if delimiter in BLANKS and likeliest not in BLANKS and len(samples) > 1:
            continue
        rows = {line: trimmed(row) for line, row in whole.items()}
        usual = statistics.median_high([len(row) for row in rows.values()][-9:] or [0])
        # A title may mention a column's name too, but is narrower than the rows below it.
        scores = {
            line: (len(names & {*map(fold_name, row)}), len(row) >= min(usual, max(usual - 1, 2)))
            for line, row in rows.items()
        }
        if line := max(scores, key=scores.__getitem__, default=0):  # The first of equals.
            found, width = scores[line][0], len(rows[line])
            padded = (
                delimiter == "\t"
                and likeliest in BLANKS
                and any(len(rows[x]) > width for x in rows if x > line)
            )
            marked = delimiter not in BLANKS and (width > 1 or found > 0) and not padded
            rank = found, marked, delimiter == likeliest and delimiter in BLANKS, width
            options.append((rank, Top(delimiter, line, rows[line])))
    if not options:
        raise UsageError(f"{source} is empty at the top, where it should have a header and rows.")
    return max(options, key=lambda option: option[0])[1]


def refuse_rows_above(top: Top, sample: Sample, source: str, name: str) -> None:
    """What stands above the header is skipped, and so must not be an example."""
    for line, row in sample.items():
        filled, width = list(filter(None, row)), len(top.names)
        numeric = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) >= max(width, 3) - 1
        if line < top.line and len(filled) == width > 1 and numeric:
            raise UsageError(
                f"{source}, line {line}: this looks like data, but the header with "
                f"{quote(name)} is on line {top.line}; move the header to the top."
            )


def is_example(top: Top, sample: Sample, labels: Collection[str], *, found: bool) -> bool:
    """Whether the row that was taken for the header is like the rows around it.

    Numbers do serve as names, as years and wavelengths do, but then they are in order. `found` says
    whether the row has the names that are wanted.
    """
    others = [row for row in map(trimmed, sample.values()) if row != top.names]
    others = [row for row in others if 2 * len(row) > len(top.names)]
    alike = []
    for column, name in enumerate(top.names):
        cells = [x[column] for x in others if column < len(x) and x[column].lower() not in MISSING]
        numeric = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)
        if numeric and not (_NUMBER.fullmatch(name) or name.lower() in MISSING):
            return False
        alike.append(numeric or name in cells)
    if 2 * sum(alike) < max(len(alike), 1):
        return False
    numbers = [float(x) for name in top.names if _PLAIN.fullmatch(x := name.replace(",", "."))]
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if steps and min(steps) <= 0 <= max(steps):
        return True
    numbered = steps == {1} and (numbers[0] >= 1900 or (numbers[0] == 0 and len(numbers) > 2))
    places = [i for i, name in enumerate(top.names) if fold_name(name) in map(fold_name, labels)]
    if not places:
        return not (numbered or found)
    return all(alike[i] and not (numbered and _PLAIN.fullmatch(top.names[i])) for i in places)


def no_header(top: Top, source: str, *, training: bool) -> UsageError:
    remedy = (
        "If the file has none, set header to the list of its columns' names; or to false, and they "
        'are called "column 1", "column 2" and so on. If this is the header, set header to true.'
        if training
        else "Put the columns' names on the first line, or train with the option header."
    )
    return UsageError(
        f"{source}, line {top.line}: the row {listed(top.names)} looks like an example, and not "
        f"like a header. {remedy}"
    )


def find_first_row(
    samples: Mapping[str, Sample],
    source: str,
    layouts: Sequence[Sequence[str]],
    earlier: str | None,
) -> Top:
    """The top of a table without a header.

    Args:
        samples: Its first rows, by delimiter.
        source: What to call it.
        layouts: The columns that it may have, told apart by their number. By default they are
            numbered.
        earlier: The delimiter of the training file, which stands if it gives one of `layouts`.
    """

    def fitting(sample: Sample) -> list[str] | None:
        widths = _usual(sample), _usual({line: trimmed(row) for line, row in sample.items()})
        return next((list(x) for width in widths for x in layouts if len(x) == width), None)

    delimiter = _likeliest(samples)
    kept = samples.get(earlier or "", {})
    if earlier and fitting(kept) and (_usual(kept) > 1 or delimiter == ","):  # Or decimal commas.
        delimiter = earlier
    rows = samples[delimiter]
    width = max(len(trimmed(row)) for row in rows.values() if len(row) == _usual(rows))
    names = fitting(rows) if layouts else [f"column {i + 1}" for i in range(width)]
    if names is None:
        expected = " or ".join(f"{len(x)} ({listed(x)})" for x in layouts)
        raise UsageError(
            f"{source} has no header and {width} columns, but should have {expected}; check the "
            "columns and the delimiter."
        )

    def is_title(row: list[str]) -> bool:
        alone = len(trimmed(row)) == 1 < len(names) - 1 and not _NUMBER.fullmatch(row[0])
        return alone or (row[0].startswith("#") and len(row) != _usual(rows))

    return Top(delimiter, next((x for x, row in rows.items() if not is_title(row)), 1), names)


def _usual(sample: Sample) -> int:
    return statistics.median_high([len(row) for row in sample.values()] or [0])


def _likeliest(samples: Mapping[str, Sample]) -> str:
    """The delimiter that makes the most numbers, in rows of one length."""
    even = {
        delimiter: [row for row in rows.values() if len(row) == usual]
        for delimiter, rows in samples.items()
        if (usual := _usual(rows)) > 1
    }
    marked = any(len(even.get(x, ())) > 0.8 * len(samples[x]) for x in samples if x in ";\t|")

    def score(delimiter: str) -> tuple[float, int]:
        rows = samples[delimiter].values()
        words = [" ".join(itertools.filterfalse(_NUMBER.fullmatch, row)) for row in rows]
        joined = 2 * sum(bool(re.search("[,;|]", x)) for x in words) >= len(rows)
        if delimiter not in even or (
            joined if delimiter in BLANKS else marked and delimiter == ","
        ):
            return -1, 0
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for row in even[delimiter] for cell in row)
        return numbers / max(sum(map(bool, itertools.chain(*rows))), 1), len(even[delimiter])

    return max(sorted(samples, key=lambda x: (*_PREFERRED, x).index(x)), key=score)
