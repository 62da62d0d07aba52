"""Arrays that are too large to copy: read in parts, and converted when they are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from fnpar._errors import UsageError

_PART_VALUES = 1 << 20
_EAGER_BYTES = 1 << 25
LARGEST = float(np.finfo(np.float32).max)


class Summary(NamedTuple):
    """What is known of integers without reading them: they lie from 0 to `largest`, or are -100."""

    largest: int
    leaves_out: bool
    digest: str | None = None  # Of all that they are read from.


class Rows:
    """A read-only array whose rows are made when they are indexed. `np.asarray` makes them all."""

    def __init__(
        self,
        read: Callable[[np.ndarray], np.ndarray],
        rows: np.ndarray | range,
        summary: Summary | None = None,
        made_of: Sequence[np.ndarray] = (),
    ) -> None:
        """Row i is the one that `read` gives for `rows[i]`, from the arrays `made_of`."""
        self._read, self._rows, self.summary, self._made_of = read, rows, summary, made_of
        sample = read(np.zeros(0, np.intp))
        self.shape = (len(rows), *sample.shape[1:])
        self.dtype, self.ndim = sample.dtype, sample.ndim

    @functools.cached_property
    def digest(self) -> str | None:
        """`fit` tells data apart by it, where it would otherwise have to read the rows."""
        if not self._made_of:
            return self.summary.digest if self.summary else None
        checksum = google_crc32c.Checksum()
        for array in self._made_of:
            for _, part in parts(array):
                checksum.update(part.tobytes())
        return checksum.digest().hex()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            raise IndexError("Only rows can be selected; write x[rows][:, ...] for the other axes.")
        if isinstance(self._rows, np.ndarray) or isinstance(index, slice):
            rows = np.asarray(self._rows[index], np.intp)
        else:
            rows = np.asarray(index)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp)
            if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
                raise IndexError(f"An index is out of bounds for {len(self)} rows.")
            rows = rows % len(self)
        return self._read(rows.ravel()).reshape(*rows.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for start, part in parts(self):
            whole[start : start + len(part)] = part
        return whole

    def __repr__(self) -> str:
        return f"Rows(shape={self.shape}, dtype={self.dtype})"


Array = np.ndarray | Rows


def summary_of(array: Array) -> Summary | None:
    if isinstance(array, Rows) and array.summary:
        return array.summary
    return Summary(np.iinfo(array.dtype).max, False) if array.dtype.kind == "u" else None


def select(
    read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray | int, *made_of: np.ndarray
) -> Array:
    """`read(rows)`, or of all rows up to a count: at once if it is small, and otherwise lazily."""
    lazy = Rows(read, range(rows) if isinstance(rows, int) else rows, made_of=made_of)
    return np.asarray(lazy) if math.prod(lazy.shape) * lazy.dtype.itemsize <= _EAGER_BYTES else lazy


def parts(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of rows that are small enough to compute on, each with the number of its first."""
    step = max(_PART_VALUES // max(math.prod(array.shape[1:]), 1), 1)
    for start in range(0, len(array), step):
        yield start, np.asarray(array[start : start + step])


def first_where(array: Array, test: Callable[[np.ndarray], np.ndarray]) -> tuple[int, Any] | None:
    """The row and the value of the first element that passes `test`."""
    for start, part in parts(array):
        found = test(part)
        if found.any():
            where = np.unravel_index(found.argmax(), found.shape)
            return start + int(where[0]), part[where]
    return None


def check_finite(array: np.ndarray, source: object) -> None:
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{source} holds {array.dtype} values, but should hold real numbers.")
    largest = np.float64(LARGEST)
    if array.dtype.kind == "f" and (bad := first_where(array, lambda x: ~(abs(x) <= largest))):
        raise UsageError(
            f"Example {bad[0]} of {source} has the value {bad[1]}, but values must be finite in "
            "float32; fill it in, or remove the example."
        )


def moments(
    array: Array, width: int, without: Callable[[np.ndarray], np.ndarray] | None = None
) -> dict[str, list[float]]:
    """The "mean" and "scale" that standardize `array.reshape(-1, width)`; a constant's scale is 1.

    They are rounded to 12 digits, so that the order of additions hardly ever shows in them. The
    values that `without` marks play no part.
    """
    origin = np.asarray(array[:1], np.float64).reshape(-1, width)[0]
    origin = np.where(without(origin), 0, origin) if without else origin
    count, mean, squares = np.zeros(width), np.zeros(width), np.zeros(width)
    for _, part in parts(array):
        values = part.reshape(-1, width)
        kept: Any = ~without(values) if without else True
        added = kept.sum(0) if without else len(values)
        values = values - origin
        center = values.sum(0, where=kept) / np.maximum(added, 1)
        share = added / np.maximum(count + added, 1)
        squares += np.square(values - center).sum(0, where=kept)
        squares += np.square(center - mean) * count * share
        mean += (center - mean) * share
        count += added
    scale = np.sqrt(squares / count)
    return {
        "mean": [float(f"{x:.12g}") for x in mean + origin],
        "scale": [float(f"{x:.12g}") if x > 1e-30 else 1.0 for x in scale],
    }


def standardized(values: np.ndarray, mean: Any, scale: Any) -> np.ndarray:
    return ((values - np.asarray(mean, np.float64)) / np.asarray(scale)).astype(np.float32)
