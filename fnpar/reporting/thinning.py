"""Many points of several seeds, as few points that hide no extreme."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Points = tuple[np.ndarray, np.ndarray, np.ndarray]
"""One run's steps, the places of those on the horizontal axis, and its values."""


class Curve(NamedTuple):
    """For each stretch of steps: its place, and the finite values in it, or NaN if none is."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    broken: np.ndarray
    """Whether any value was not finite."""


def means(bins: np.ndarray, values: np.ndarray, count: int = 0) -> np.ndarray:
    """The mean of the finite values in each bin, or NaN if it has none."""
    finite = np.isfinite(values)
    sums = np.bincount(bins, np.where(finite, values, 0), count)
    with np.errstate(invalid="ignore"):
        return sums / np.bincount(bins, finite, count)


def thin(runs: Sequence[Points], most: int) -> Curve:
    """At most `most` points. Seeds are matched by step, since their clocks differ.

    >>> steps = np.arange(1.0, 7.0)
    >>> curve = thin([(steps, steps, np.array([1, 1, 1, 1, 7, 1.0]))], 2)
    >>> curve.mean.tolist(), curve.high.tolist()
    ([1.0, 3.0], [1.0, 7.0])
    """
    steps, xs, values = (np.concatenate(parts) for parts in zip(*runs, strict=True))
    distinct, ranks = np.unique(steps, return_inverse=True)
    count = min(most, len(distinct))
    bins = ranks * count // len(distinct)
    low, high = np.full(count, np.nan), np.full(count, np.nan)
    np.fmin.at(low, bins, values)
    np.fmax.at(high, bins, values)
    broken = np.bincount(bins, ~np.isfinite(values)) > 0
    # Where a slow seed ends early, the mean of the others' times would otherwise step back.
    x = np.maximum.accumulate(np.bincount(bins, xs) / np.bincount(bins))
    x[-1] = max(x[-1], xs[steps == distinct[-1]].mean())
    return Curve(x, means(bins, values, count), low, high, broken)
