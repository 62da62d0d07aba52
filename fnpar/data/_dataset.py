"""What a data factory returns."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.data._inputs import each, leaves, shapes
from fnpar.data._labels import LEFT_OUT, nothing_counts
from fnpar.data._rows import Array, first_where, parts, summary_of

_log = logging.getLogger("fnpar.data")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    """Examples to train on and examples that are held out.

    The label -100 is left out: it counts in no loss and no metric of `fnpar train`.

    Attributes:
        train: `{"inputs": array, "labels": array}`, with one example in each row. `fnpar.fit`
            takes it as it is. A large array may be a lazy view, which has `shape`, `dtype` and
            `len`, is indexed by rows, and is loaded by `np.asarray`. The inputs may also be a dict
            of arrays or of further dicts. A config's `[tables]` looks up those under `"ids"`.
        validation: The same, held out for evaluation.
        classes: How many classes there are, numbered from 0; None if the labels are real-valued
            targets.
        class_names: What to call each class in predictions.
        preprocessing: How a file's examples became the inputs, as JSON that an export carries.
    """

    train: Mapping[str, Any]
    validation: Mapping[str, Any]
    classes: int | None
    class_names: Sequence[str] | None = None
    preprocessing: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, split in (("train", self.train), ("validation", self.validation)):
            _check_arrays(name, split)
            if self.classes is not None:
                _check_classes(name, split["labels"], self.classes)
            if (count := _count_left_out(split["labels"])) == math.prod(split["labels"].shape):
                raise nothing_counts(f"The {name} split")
            if count and (self.classes is None or len(split["labels"].shape) == 1):
                remedy = "" if self.classes else " If that is an amount, write it as -100.001."
                _log.warning(
                    f"In the {name} split, {count:,} labels are -100, and are left out.{remedy}"
                )
        for key in ("inputs", "labels"):
            train, test = shapes(self.train[key], tuple), shapes(self.validation[key], tuple)
            if train != test:
                raise UsageError(
                    f"An example's {key} have shape {train} in the train split and {test} in the "
                    "validation split; they must be equal."
                )
        if self.class_names is not None and (
            len(self.class_names) != self.classes
            or not all(isinstance(name, str) for name in self.class_names)
        ):
            raise UsageError(
                f"class_names has {len(self.class_names)} items and classes is {self.classes}; "
                "give one string for each class."
            )
        try:
            json.dumps(dict(self.preprocessing or {}), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"preprocessing must be a dict of plain JSON: {error}.") from None

    @property
    def input_shape(self) -> Any:
        """The shape of one example's inputs; if they are a dict, a dict of shapes."""
        return shapes(self.train["inputs"], tuple)


def describe(dataset: Dataset) -> dict[str, Any]:
    """All that a model needs to know of the data, as JSON. A run keeps it in `data.json`."""
    inputs, labels = dataset.train["inputs"], dataset.train["labels"]
    return {
        "format": _formats.DATA,
        "input_shape": shapes(inputs),
        "input_dtype": each(lambda x: x.dtype.name, inputs),
        "label_shape": list(labels.shape[1:]),
        "label_dtype": labels.dtype.name,
        "classes": None if dataset.classes is None else int(dataset.classes),
        "class_names": None if dataset.class_names is None else list(dataset.class_names),
        "preprocessing": None if dataset.preprocessing is None else dict(dataset.preprocessing),
        "train_examples": len(labels),
        "leaves_out": any(_count_left_out(x) for x in (labels, dataset.validation["labels"])),
    }


def is_language(description: Mapping[str, Any]) -> bool:
    """Whether each label is the token that follows its input."""
    return (description.get("preprocessing") or {}).get("kind") in ("text", "tokens", "chat")


def _count_left_out(labels: Array) -> int:
    """Of labels that come with a summary, only whether there are any."""
    if known := summary_of(labels):
        return int(known.leaves_out)
    return sum(int((part == LEFT_OUT).sum()) for _, part in parts(labels))


def _check_arrays(name: str, split: Mapping[str, Any]) -> None:
    arrays: list[Any] = (
        [split.get("labels"), *leaves(split.get("inputs"))]
        if isinstance(split, Mapping)
        else [None]
    )
    if not all(getattr(x, "shape", ()) for x in arrays):
        raise UsageError(
            f"The {name} split must be a dict with the arrays 'inputs' and 'labels', each with one "
            "example in a row. The inputs may be a dict of such arrays by their names."
        )
    labels, *lengths = map(len, arrays)
    for inputs in lengths:
        if inputs != labels or not inputs:
            raise UsageError(
                f"The {name} split has {inputs} inputs and {labels} labels; it needs the same "
                "number of each, and at least one."
            )


def _check_classes(name: str, labels: Array, classes: int) -> None:
    # JAX wraps or fills an index that is out of range, so a stray label would train silently.
    if not np.issubdtype(labels.dtype, np.integer):
        raise UsageError(
            f"The {name} labels are {labels.dtype}, but class numbers are integers; convert them, "
            "or pass classes=None for real-valued targets."
        )
    if (known := summary_of(labels)) and known.largest < classes:
        return  # No need to read a corpus.
    if bad := first_where(labels, lambda x: ((x < 0) & (x != LEFT_OUT)) | (x >= classes)):
        raise UsageError(
            f"Example {bad[0]} of the {name} split has the label {bad[1]}, but "
            f"{classes} classes are numbered 0 to {classes - 1}. The label -100 is left out."
        )
