"""A table's labels, as classes or as targets."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._labels import FEW, LEFT_OUT, MAX_CLASSES, nothing_counts
from fnpar.data._tables.columns import Columns, Words, quote
from fnpar.data._tables.features import positions, read_words
from fnpar.data._tables.inference import in_order, refuse_mixed_case
from fnpar.data._tables.numbers import MISSING


def read_targets(
    columns: Columns, labels: list[int], numbers: Mapping[int, np.ndarray]
) -> np.ndarray:
    for column in labels:
        if (gaps := np.isnan(numbers[column])).any():
            raise _no_label(columns, int(gaps.argmax()), column)
    return np.stack([numbers[column] for column in labels], 1)


def class_words(
    columns: Columns, column: int, numbers: Mapping[int, np.ndarray], *, declared: bool
) -> Words:
    if column in numbers:
        values, codes = np.unique(
            read_targets(columns, [column], numbers)[:, 0], return_inverse=True
        )
        return Words([str(x).removesuffix(".0") for x in (values + 0.0).tolist()], codes)
    words = read_words(columns, column)
    for word in words.distinct:
        if not word or (not declared and word.lower() in MISSING - {"none"}):
            raise _no_label(columns, words.first_row(word), column)
    if not declared:
        refuse_mixed_case(columns, column, words)
    return words


def find_classes(columns: Columns, column: int, words: Words, *, settled: bool) -> list[str]:
    names = [word for word in words.distinct if word != str(LEFT_OUT)]
    count, problem = len(names), f"The label {quote(columns.names[column])} of {columns.source} has"
    if not count:
        raise nothing_counts(columns.source)
    if count < 2:
        raise UsageError(f"{problem} the value {quote(names[0])} in every row that counts.")
    if count > MAX_CLASSES:
        raise UsageError(f"{problem} {count:,} classes, but the limit is {MAX_CLASSES:,}.")
    if not settled and count > max(FEW, columns.count // 2):
        raise UsageError(
            f"{problem} {count:,} different values in {columns.count:,} rows, such as "
            f'{quote(names[0])}; write plain numbers, or set task to "classification".'
        )
    return in_order(names)


def class_numbers(words: Words, classes: list[str]) -> np.ndarray:
    """Each row's class; -100 for that label, and another negative number for an unknown one."""
    numbers = positions(words, [*classes, str(LEFT_OUT)])
    return np.where(numbers == len(classes), LEFT_OUT, numbers)


def _no_label(columns: Columns, row: int, column: int) -> UsageError:
    text = columns.words(column).at(row)
    return UsageError(
        f"{columns.cell(row, column)}: the label is missing{text and f' ({quote(text)})'}; fill it "
        f"in or delete the row.{text and ' If that is a class, name the column in categorical.'}"
    )
