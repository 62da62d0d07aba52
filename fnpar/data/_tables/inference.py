"""Which of a table's columns are features, and what the training rows say of each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._labels import FEW
from fnpar.data._rows import moments
from fnpar.data._tables.columns import Columns, Words, fold, fold_name, listed, quote
from fnpar.data._tables.features import read_words

_MAX_INFERRED_CATEGORIES = 1_000
_MAX_WIDTH = 100_000
_ROW_NUMBERS = re.compile(r"index level \d+|unnamed: 0")
_ID_NAME = re.compile(r"(?i:(?:.*[\W_])?id|index|row)|.*[a-z](?:Id|ID)")
_DATE = re.compile(
    r"\d{1,4}[-/. ]+(?:\d\d?|[^\W\d]{3,9})[-/., ]+\d{1,4}(?:[T ].*)?"
    r"|[^\W\d]{3,9}\.? \d\d?, \d{4}.*|\d\d?:\d\d.*"
)


def choose_features(
    columns: Columns, labels: list[int], features: Sequence[str] | None, ignore: Sequence[str]
) -> list[int]:
    ignored = {columns.find(name, "in ignore") for name in ignore}
    if features is not None:
        places = list(dict.fromkeys(columns.find(name, "in features") for name in features))
        if leaked := set(places) & set(labels):
            name = quote(columns.names[leaked.pop()])
            raise UsageError(f"{name} is the label, and so cannot be in features too.")
        return [column for column in places if column not in ignored]
    places = []
    for column, name in enumerate(columns.names):
        if column in ignored or column in labels or _ROW_NUMBERS.fullmatch(fold_name(name)):
            continue
        if name:
            places.append(columns.find(name, "a feature"))  # Refuses a name that is repeated.
            continue
        words = columns.words(column)
        word = next(filter(None, words.distinct), "")
        if word and (column or len(words.distinct) < columns.count):  # pandas and R name the rows.
            place = columns.row(words.first_row(word))
            raise UsageError(
                f"{place}: cell {column + 1} holds {quote(word)}, but its column has no name; give "
                "it one, or list the columns to use in features."
            )
    return places


def refuse_numeric_id(columns: Columns, column: int, values: np.ndarray) -> None:
    # In a file that is sorted by its label, a row's number gives the answer away.
    name = columns.names[column]
    if _ID_NAME.fullmatch(name) and len(np.unique(values[values % 1 == 0])) == len(values):
        raise UsageError(
            f"Column {quote(name)} of {columns.source} looks like an ID, with another whole number "
            "in each row; add it to ignore, or list it in features to learn from it all the same."
        )


def numeric_feature(values: np.ndarray) -> dict[str, Any] | None:
    values = values[~np.isnan(values)]
    if not values.size:
        return None
    return {"type": "numeric"} | {key: x for key, (x,) in moments(values, 1).items()}


def categorical_feature(
    columns: Columns, column: int, train: np.ndarray, *, declared: bool
) -> dict[str, Any] | None:
    words = read_words(columns, column)
    if not declared:
        filled = list(filter(None, words.distinct))
        problem = f"Column {quote(columns.names[column])} of {columns.source}"
        remedy = (
            "add it to ignore, or to categorical if each value is to be an input of its own, or to "
            "ids if each is to have an embedding"
        )
        if filled and 2 * sum(bool(_DATE.fullmatch(word)) for word in filled) > len(filled):
            raise UsageError(
                f"{problem} holds dates or times, such as {quote(filled[0])}; turn them into "
                f"numbers, {remedy}."
            )
        if len(filled) > min(max(FEW, columns.count // 2), _MAX_INFERRED_CATEGORIES):
            raise UsageError(
                f"{problem} has {len(filled):,} different values in {columns.count:,} rows, such "
                f"as {quote(filled[0])}, and so looks like an ID or free text; {remedy}."
            )
        refuse_mixed_case(columns, column, words)
    categories = in_order([words.distinct[code] for code in np.unique(words.codes[train])])
    return {"type": "categorical", "categories": categories} if categories else None


def refuse_mixed_case(columns: Columns, column: int, words: Words) -> None:
    seen: dict[str, str] = {}
    for word in words.distinct:
        if (other := seen.setdefault(fold(word), word)) != word:
            raise UsageError(
                f"{columns.cell(words.first_row(word), column)}: {quote(word)} is spelt "
                f"{quote(other)} in an earlier row; spell them alike, or name the column in "
                "categorical if they are different things."
            )


def in_order(words: Sequence[str]) -> list[str]:
    words = sorted(filter(None, words), key=lambda word: (fold(word), word))
    numbered = all(re.fullmatch(r"-?\d{1,20}(\.\d+)?", word) for word in words)
    return sorted(words, key=float) if numbered else words


def check_width(columns: Columns, features: list[dict[str, Any]]) -> None:
    if not features:
        raise UsageError(
            f"{columns.source} has no column to learn from, among {listed(columns.names)}; check "
            "features, ignore and delimiter."
        )
    widths = {feature["name"]: len(feature.get("categories", "1")) for feature in features}
    if sum(widths.values()) > _MAX_WIDTH:
        name = max(widths, key=widths.__getitem__)
        raise UsageError(
            f"The columns of {columns.source} make {sum(widths.values()):,} inputs, but the limit "
            f"is {_MAX_WIDTH:,}; {quote(name)} alone makes {widths[name]:,}, so add it to ignore."
        )
