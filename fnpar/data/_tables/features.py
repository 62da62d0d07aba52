"""From a table's columns to a model's inputs, as a stored "table" preprocessing describes it."""

from __future__ import annotations

import collections
import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._inputs import IDS, Inputs
from fnpar.data._rows import select, standardized
from fnpar.data._tables.columns import Columns, Words, fold, quote, tidy
from fnpar.data._tables.decimals import later_marks
from fnpar.data._tables.delimited import Expected
from fnpar.data._tables.files import read_columns
from fnpar.data._tables.ids import Ids, read_ids
from fnpar.data._tables.numbers import read_numbers
from fnpar.data._tables.summaries import is_summary, refuse_summaries, refuse_sums

_log = logging.getLogger("fnpar.data")

_EMPTY, _UNSEEN = -1, -2
_WHOLE = re.compile(r"^(-?\d+)[.,]00?$")


def read_words(columns: Columns, column: int) -> Words:
    """A column's cells as categories. A spreadsheet's 3.0 is the category 3."""
    return columns.words(column).respelt(lambda word: _WHOLE.sub(r"\1", tidy(word)))


def positions(words: Words, categories: Sequence[str]) -> np.ndarray:
    """Each row's place among `categories`, in any letter case; negative if it has none."""
    exact = {category: index for index, category in enumerate(categories)} | {"": _EMPTY}
    counts = collections.Counter(map(fold, categories))
    folded = {fold(x): index for index, x in enumerate(categories) if counts[fold(x)] == 1}
    found = [exact.get(word, folded.get(fold(word), _UNSEEN)) for word in words.distinct]
    return np.array(found, np.int32)[words.codes]


def encoder(
    columns: Columns,
    places: Sequence[int],
    numbers: Mapping[int, np.ndarray],
    ids: Mapping[int, Ids],
    preprocessing: Mapping[str, Any],
) -> Callable[[np.ndarray | int], Inputs]:
    """The function from row numbers, or their count, to inputs.

    Args:
        columns: The table.
        places: The column of each feature in `preprocessing`.
        numbers: The values of the numeric ones.
        ids: Those of the id columns. If there are any, the inputs are a dict.
        preprocessing: The features, and the policies for what is missing or unseen.
    """
    scaled, scaled_at, ones, width, named = [], [], [], 0, {}
    gaps: dict[str, list[tuple[int, int, int]]] = {"missing": [], "unseen": []}
    for column, feature in zip(places, preprocessing["features"], strict=True):
        if column in ids:
            found = {} if feature["bag_size"] else {"missing": ids[column].sizes == 0}
            named[feature["name"]] = functools.partial(ids[column].inputs, feature)
        elif feature["type"] == "numeric":
            found = {"missing": np.isnan(numbers[column])}
            values = standardized(numbers[column], feature["mean"], feature["scale"])
            scaled.append(np.where(found["missing"], np.float32(0), values))
            scaled_at.append(width)
            width += 1
        else:
            codes = positions(read_words(columns, column), feature["categories"])
            found = {"missing": codes == _EMPTY, "unseen": codes == _UNSEEN}
            ones.append(np.where(codes < 0, -1, codes + width))
            width += len(feature["categories"])
        for kind, mask in found.items():
            if mask.any():
                gaps[kind].append((int(mask.argmax()), column, int(mask.sum())))
    for kind, found_in in gaps.items():
        if found_in:
            _report(columns, kind, found_in, refuse=preprocessing[kind] == "error")
    dense = np.stack(scaled, 1) if scaled else np.zeros((columns.count, 0), np.float32)
    sparse = np.stack(ones, 1) if ones else np.zeros((columns.count, 0), np.int32)

    def read(rows: np.ndarray) -> np.ndarray:
        inputs = np.zeros((len(rows), width + 1), np.float32)  # The last column takes the -1s.
        inputs[:, scaled_at] = dense[rows]
        inputs[np.arange(len(rows))[:, None], sparse[rows]] = 1
        return inputs[:, :-1]

    def inputs(rows: np.ndarray | int) -> Inputs:
        values = {"values": select(read, rows, dense, sparse)} if width else {}
        return values | {IDS: {k: x(rows) for k, x in named.items()}} if named else values["values"]

    return inputs


def _report(columns: Columns, kind: str, gaps: list[tuple[int, int, int]], *, refuse: bool) -> None:
    row, column, _ = min(gaps)
    if kind == "missing":
        problem, result = "the value is missing", "the training mean, or as no category or id"
    else:
        problem = f"{quote(columns.words(column).at(row))} is not among the training categories"
        result = "no category"
    problem = f"{columns.cell(row, column)}: {problem}"
    if refuse:
        raise UsageError(f'{problem}, and {kind} is "error"; correct the cell, or delete the row.')
    count = sum(count for *_, count in gaps)
    _log.warning(f"{problem}. Such cells ({count:,} in all) are read as {result}.")


def encode_file(
    path: Path, preprocessing: Mapping[str, Any], also: Sequence[str] = ()
) -> tuple[Inputs, Columns, dict[int, np.ndarray]]:
    """A table other than the training one: its inputs, its columns, and its numbers.

    Those are the numeric features', and those of the labels that `also` names.
    """
    features = preprocessing["features"]
    found = preprocessing.get("found", {})  # Format 1 has only the options as they were set.
    columns = read_columns(path, _expected(preprocessing, found))
    places = [columns.find(feature["name"], "a feature of the model") for feature in features]
    if len(set(places)) < len(places):
        name = columns.names[collections.Counter(places).most_common(1)[0][0]]
        raise UsageError(
            f"Column {quote(name)} of {columns.source} could be either of two features; give both, "
            "spelt as in training."
        )
    pairs = list(zip(places, features, strict=True))
    trusted = [place for place, x in pairs if any(map(is_summary, x.get("categories", ())))]
    trusted += [x for x, name in enumerate(columns.names) if name in preprocessing["labels"]]
    named = {place: feature for place, feature in pairs if _is_id(feature)}
    refuse_summaries(columns, trusted, named)
    numeric = {place: feature["name"] for place, feature in pairs if feature["type"] == "numeric"}
    numeric |= {columns.find(name, "the label"): name for name in also}
    decimals = found.get("decimals", {})
    trained = {x: decimals.get(name, preprocessing["decimal"]) for x, name in numeric.items()}
    marks = later_marks(columns, trained, found.get("delimiter", preprocessing["delimiter"]))
    numbers = read_numbers(columns, list(numeric), marks, training=False)
    refuse_sums(columns, numbers)
    ids = {place: read_ids(columns, place, feature) for place, feature in named.items()}
    return encoder(columns, places, numbers, ids, preprocessing)(columns.count), columns, numbers


def _is_id(feature: Mapping[str, Any]) -> bool:
    return feature["type"] in ("key", "row")


def _expected(preprocessing: Mapping[str, Any], found: Mapping[str, Any]) -> Expected:
    """Without a header, a file has all columns of training, all but the labels, or the features."""
    wanted, labels = [x["name"] for x in preprocessing["features"]], preprocessing["labels"]
    every = found.get("columns") or []
    layouts = every, [x for x in every if x not in labels], [x for x in every if x in wanted]
    return Expected(
        wanted=wanted,
        labels=labels,
        header=not every if found else None,
        layouts=list({len(x): x for x in layouts if x}.values()),
        delimiter=found.get("delimiter") or preprocessing["delimiter"],
        encoding=preprocessing["encoding"],
        ids=[x["name"] for x in preprocessing["features"] if _is_id(x)],
        training=False,
    )


def table_inputs(path: Path, description: Mapping[str, Any]) -> Inputs:
    return encode_file(path, description["preprocessing"])[0]
