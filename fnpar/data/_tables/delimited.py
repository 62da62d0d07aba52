"""CSV and its relatives, as spreadsheets and people save them.

The header is found by the names that are wanted, and every row below it is read or refused by its
line.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
from pyarrow import compute

from fnpar._errors import UsageError
from fnpar.data._tables import cells, headers
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, fold_name, tidy

_DELIMITERS = (",", ";", "\t", "|", *cells.BLANKS)
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Expected:
    """What is known of a table before it is read.

    Attributes:
        wanted: The columns that it must have.
        labels: The columns to predict, which it may lack.
        header: Whether it has a header; None if that is to be seen. One that has all `wanted` names
            is used in any case.
        layouts: Without a header, the names that its columns may have.
        ids: The columns that hold ids or bags of them.
        training: If not, `delimiter` and `encoding` are those of another file, and only hints.
    """

    wanted: Sequence[str]
    labels: Sequence[str]
    header: bool | None
    layouts: Sequence[Sequence[str]]
    delimiter: str | None
    encoding: str | None
    ids: Sequence[str]
    training: bool


def read_delimited(text: str, source: str, expected: Expected) -> Columns:
    text, given = text.removesuffix("\x1a"), expected.delimiter
    # The first wins among equals, as all are for a single column.
    delimiters = [given] if given and expected.training else [given or ",", *_DELIMITERS]
    if declared := _DECLARED.match(text):  # Excel's way to name the delimiter.
        text, delimiters = text[declared.end() :], [declared[1]]
    samples = {x: cells.sample(text, source, x) for x in dict.fromkeys(delimiters)}
    top = headers.find_header(samples, source, expected.wanted)
    found = {*map(fold_name, expected.wanted)} <= {*map(fold_name, top.names)}
    named = found or expected.header is not False
    unsure = expected.header is None or not (found or expected.training)
    if not named:
        top = headers.find_first_row(samples, source, expected.layouts, given)
    elif unsure and headers.is_example(top, samples[top.delimiter], expected.labels, found=found):
        raise headers.no_header(top, source, training=expected.training)
    if found:
        headers.refuse_rows_above(top, samples[top.delimiter], source, expected.wanted[0])
    names = [tidy(name) for name in top.names]
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"{source} has {len(names):,} columns, but the limit is {MAX_COLUMNS:,}.")
    if named and not found and cells.STRAY_QUOTE not in "".join(names):
        # No rows, so that the caller's look-up reports the missing column before all else.
        return Columns(source=source, names=names, cells=[], count=0)

    text, mark = cells.unaligned(text, top.delimiter)
    rows = {line: row for line, row in cells.rows_of(text, source, mark) if line >= top.line}
    del text
    model = "the header" if named else "a full row"
    table, lines = cells.split_evenly(rows, source, mark, len(names), model), np.array(list(rows))
    if named:  # The header goes, and so do its repeats in files that were joined.
        repeats = functools.reduce(compute.and_, (compute.equal(x, x[0]) for x in table.columns))
        examples = np.flatnonzero(~repeats.to_numpy())
        if not examples.size:
            raise UsageError(f"{source} has a header on line {top.line}, but no rows below it.")
        table, lines = table.take(examples), lines[examples]
    return Columns(
        source=source,
        names=names,
        cells=table.columns,
        count=len(lines),
        lines=lines,
        delimiter=top.delimiter,
    )
