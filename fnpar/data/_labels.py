"""Whether numbers are classes or quantities, and which labels are left out."""

from __future__ import annotations

from typing import Literal

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._rows import Array, moments, parts, standardized

Task = Literal["classification", "regression"]

MAX_CLASSES = 100_000
FEW = 20
LEFT_OUT = -100  # The label that counts in no loss and no metric, as in PyTorch.


def evident_task(labels: np.ndarray, source: str) -> Task:
    """The task that numeric labels call for, or an error if they could be meant either way."""
    if (labels != np.round(labels)).any():
        return "regression"
    if not (labels := labels[labels != LEFT_OUT]).size:
        return "classification"
    values = np.unique(labels)
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if len(values) <= 2 or (numbered and len(values) <= max(FEW, len(labels) // 5)):
        return "classification"
    if len(values) > max(FEW, len(labels) // 2):
        return "regression"
    raise UsageError(
        f"{source} has {len(values):,} different whole numbers from {values[0]:.0f} to "
        f'{values[-1]:.0f}, which could be classes or quantities; set task to "classification" or '
        '"regression".'
    )


class Targets:
    """Standardizes real-valued labels, whose last axis has one quantity in each place.

    Attributes:
        stored: The "mean" and "scale" of the training targets that count.
    """

    def __init__(self, train: Array, width: int, source: str) -> None:
        counted = [(part != LEFT_OUT).reshape(-1, width).any(0) for _, part in parts(train)]
        if not np.any(counted, 0).all():
            raise nothing_counts(source)
        self.stored = moments(train, width, without=lambda x: x == LEFT_OUT)

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels == LEFT_OUT, LEFT_OUT, standardized(labels, **self.stored))


def nothing_counts(source: str) -> UsageError:
    return UsageError(
        f"{source} has only the label -100, which means to leave a label out; give it some labels "
        "that count."
    )
