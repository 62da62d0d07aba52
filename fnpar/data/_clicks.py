"""Made-up clicks, for a recommender whose data is not at hand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._dataset import Dataset
from fnpar.data._inputs import IDS, as_keys
from fnpar.data._rows import Rows, Summary
from fnpar.data._splits import draws

_MOST = {"columns": 1024, "numbers": 1024, "ids": 2**48, "examples": 2**48}


def clicks(
    *,
    columns: int = 26,
    numbers: int = 13,
    ids: int = 1_000_000,
    examples: int = 1_000_000,
    validation_examples: int = 10_000,
) -> Dataset:
    """Made-up clicks in the form that `table` gives, to plan or time a recommender without data.

    Examples are computed when they are read. Ids are keys that follow Zipf's law, and each has an
    effect of its own on the chance of a click. The numbers are noise.

    Args:
        columns: How many columns of ids there are. They are called `id1`, `id2` and so on.
        numbers: How many numeric columns there are.
        ids: How many different ids a column can have.
        examples: The size of the training split.
        validation_examples: That of the validation split.
    """
    sizes = {"columns": columns, "numbers": numbers, "ids": ids, "examples": examples}
    for name, size in (sizes | {"validation_examples": validation_examples}).items():
        most = _MOST[name.removeprefix("validation_")]
        if not 1 <= size <= most:
            raise UsageError(f"{name} is {size}, but must be from 1 to {most:,}.")

    def uniform(stream: int, places: np.ndarray) -> np.ndarray:
        return draws(places, stream << 52) / 2**64

    def drawn(column: int, rows: np.ndarray) -> np.ndarray:
        return ((ids + 1) ** uniform(2 + 2 * column, rows)).astype(np.uint64)

    def keys(column: int, rows: np.ndarray) -> np.ndarray:
        return as_keys(drawn(column, rows))

    def values(rows: np.ndarray) -> np.ndarray:
        return (uniform(0, rows[:, None] * numbers + np.arange(numbers)) - 0.5).astype(np.float32)

    def labels(rows: np.ndarray) -> np.ndarray:
        effects = sum(uniform(3 + 2 * x, drawn(x, rows)) - 0.5 for x in range(columns))
        return (uniform(1, rows) * (1 + np.exp(8 * effects / columns**0.5)) < 1).astype(np.int32)

    def split(first: int, count: int) -> dict[str, Any]:
        def lazy(read: Callable[[np.ndarray], np.ndarray], largest: int = 2**32) -> Rows:
            summary = Summary(largest, leaves_out=False, digest=str([first, *sizes.values()]))
            return Rows(lambda rows: read(rows + first), range(count), summary)

        named = {f"id{x + 1}": lazy(functools.partial(keys, x)) for x in range(columns)}
        return {"inputs": {"values": lazy(values), IDS: named}, "labels": lazy(labels, 1)}

    return Dataset(
        train=split(validation_examples, examples),
        validation=split(0, validation_examples),
        classes=2,
    )
