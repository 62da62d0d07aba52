"""The area under the ROC curve, which unlike a mean needs all examples' scores at once."""

from __future__ import annotations

import array
import dataclasses
import math

import jax
import numpy as np

from fnpar._errors import UsageError

_PART = 1 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AUC:
    """Asks `evaluate` for the area under the ROC curve of the whole data, in place of a mean.

    ```python
    def measure(state, batch):
        return {"auc": fnpar.AUC(model(state.params, batch["inputs"]), batch["labels"])}
    ```

    That is the chance that an example of class 1 has a higher score than one of class 0, with a
    tie counting half. It is exact for scores in float32, and NaN if a score is NaN or a class has
    no example. Each process keeps 8 bytes for each example until the evaluation ends.

    Attributes:
        scores: One number for each example, which rises with the chance of class 1. Logits are
            better than probabilities, which round to 0 and 1.
        labels: 0 or 1.
        weights: A pair of examples counts by the product of their weights. One of weight 0 is
            ignored, whatever its score and label.
    """

    scores: jax.Array
    labels: jax.Array
    weights: jax.Array | None = None


class Ranking:
    """Collects each class's scores with their weights."""

    def __init__(self, name: str) -> None:
        self._name, self._classes = name, (array.array("f"), array.array("f"))

    def add(self, weights: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        if (strays := labels[(labels != 0) & (labels != 1)]).size:
            raise UsageError(
                f"The metric {self._name!r} has the label {strays[0]:g}, but AUC takes 0 and 1; "
                "give other examples the weight 0."
            )
        with np.errstate(over="ignore"):
            pairs = np.stack([scores, weights], 1).astype(np.float32)
        for label, kept in enumerate(self._classes):
            kept.frombytes(pairs[labels == label].tobytes())

    def result(self) -> float:
        zeros, ones = (np.frombuffer(x, np.float32).reshape(-1, 2) for x in self._classes)
        if not (len(zeros) and len(ones)) or np.isnan([zeros.max(), ones.max()]).any():
            return math.nan
        return _wins(ones, zeros) if len(zeros) < len(ones) else 1 - _wins(zeros, ones)


def _wins(many: np.ndarray, few: np.ndarray) -> float:
    """The share of pairs in which `many` has the higher score. Only `few` is sorted whole."""
    scores, weights = _sorted(few)
    below, won = np.concatenate([[0], weights.cumsum(dtype=np.float64)]), 0.0
    for start in range(0, len(many), _PART):
        own, counts = _sorted(many[start : start + _PART])  # A search in order stays in the cache.
        lower, not_higher = (below[scores.searchsorted(own, side)] for side in ("left", "right"))
        won += ((lower + not_higher) * counts).sum() / 2
    return float(won / (below[-1] * many[:, 1].sum(dtype=np.float64)))


def _sorted(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = pairs[:, 0].argsort()
    return pairs[order, 0], pairs[order, 1]
