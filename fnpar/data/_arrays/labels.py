"""An array of labels, as classes or as targets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._labels import (
    FEW,
    LEFT_OUT,
    MAX_CLASSES,
    Targets,
    Task,
    evident_task,
    nothing_counts,
)
from fnpar.data._rows import Rows, first_where, parts

Convert = Callable[[np.ndarray], np.ndarray]


class Pair(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    source: str


def infer_task(pair: Pair) -> Task:
    labels = pair.labels
    if labels.dtype.kind in "bUS" or _is_one_hot(labels):
        return "classification"
    if labels.ndim > 1:
        return "regression" if labels.dtype.kind == "f" else "classification"
    small = ((labels >= 0) & (labels < max(FEW, len(labels) // 5))) | (labels == LEFT_OUT)
    if labels.dtype.kind != "f" and small.all():
        return "classification"
    return evident_task(labels, f"The array of labels in {pair.source}")


def as_classes(
    train: Pair, held: Pair, names: Sequence[str] | None
) -> tuple[Convert, int, Sequence[str] | None]:
    """From labels to class numbers; how many classes there are; and their names."""
    if _is_one_hot(train.labels):
        if not _is_one_hot(held.labels):
            raise UsageError(f"The labels of {train.source} are one-hot, but not those held out.")
        return lambda x: _keeping(x[:, 0], x.argmax(1)), train.labels.shape[1], names
    values, others = _distinct(train), _distinct(held)
    if values.dtype.kind == others.dtype.kind == "i" and min(values[0], others[0]) >= 0:
        count = len(names) if names else int(max(values[-1], others[-1], 1)) + 1
        if count <= MAX_CLASSES:
            return lambda x: x.astype(np.int32), count, names
    if unseen := sorted(set(others.tolist()) - set(values.tolist())):
        raise UsageError(
            f"{held.source} has the label {unseen[0]!r}, which {train.source} does not have; "
            "remove those examples, or add some to train on."
        )
    if names is not None:
        raise UsageError(
            f"class_names is for labels numbered from 0, but {train.source} has the label "
            f"{values[0].item()!r}; leave it out, and the labels are the names."
        )
    return (
        lambda x: _keeping(x, np.searchsorted(values, _plain(x))),
        len(values),
        [str(value) for value in values.tolist()],
    )


def as_targets(train: Pair, held: Pair, rows: np.ndarray) -> tuple[Convert, dict[str, Any]]:
    for pair in (train, held):
        if pair.labels.dtype.kind in "US":
            raise UsageError(f"The labels of {pair.source} are text, but regression needs numbers.")
    shape = train.labels.shape[1:] or (1,)
    targets = Targets(Rows(train.labels.__getitem__, rows), shape[-1], train.source)
    return lambda x: targets(x.reshape(-1, *shape)), targets.stored


def _keeping(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`classes`, but for the labels that are left out."""
    return np.where(_is_left_out(labels), LEFT_OUT, classes).astype(np.int32)


def _is_left_out(labels: np.ndarray) -> np.ndarray:
    return _plain(labels) == (str(LEFT_OUT) if labels.dtype.kind in "US" else LEFT_OUT)


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.dtype.kind in "US":
        return False
    counted = (part[(part != LEFT_OUT).any(1)] for _, part in parts(labels))
    return all(((x == 0) | (x == 1)).all() and (x.sum(1) == 1).all() for x in counted)


def _plain(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace").astype(str)
    return labels if labels.dtype.kind == "U" else labels.astype(np.int64)


def _distinct(pair: Pair) -> np.ndarray:
    if pair.labels.dtype.kind not in "bUS":
        largest = np.float64(2**53)
        if bad := first_where(pair.labels, lambda x: (x != np.round(x)) | (abs(x) > largest)):
            raise UsageError(
                f"Example {bad[0]} of {pair.source} has the label {bad[1]}, which is not a class "
                'number; correct it, or set task to "regression".'
            )
    values = _plain(pair.labels[:0].ravel())
    for _, part in parts(pair.labels):
        values = np.union1d(values, _plain(part)[~_is_left_out(part)])
        if len(values) > MAX_CLASSES:
            raise UsageError(
                f"{pair.source} has over {MAX_CLASSES:,} different labels, the limit for classes; "
                'is task meant to be "regression"?'
            )
    if not len(values):
        raise nothing_counts(pair.source)
    return values
