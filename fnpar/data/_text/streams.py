"""One long run of numbers that lies in many files, and rows that are read from it.

It is read and not mapped, so that a process's memory does not grow with what it has seen.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fnpar._errors import UsageError

_OPEN_FILES = 64


class Stretch(NamedTuple):
    """Numbers that lie side by side in a file, from the byte `offset` on."""

    path: Path
    offset: int
    length: int
    dtype: str


class Stream:
    """Stretches, one after another. Threads may read it at the same time."""

    def __init__(self, stretches: Sequence[Stretch], *, keeping: Sequence[Path] = ()) -> None:
        """The first files of `keeping` are held open, and so may then be deleted."""
        self._stretches = [x._replace(path=x.path.absolute()) for x in stretches if x.length]
        self._starts = [0, *itertools.accumulate(x.length for x in self._stretches)]
        paths = dict.fromkeys([*keeping, *(x.path for x in self._stretches)])
        self._open = {x: os.open(x, os.O_RDONLY) for x in itertools.islice(paths, _OPEN_FILES)}
        for descriptor in self._open.values():
            weakref.finalize(self, os.close, descriptor)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, out: np.ndarray) -> np.ndarray:
        """Fills the vector `out` with the numbers from `start` on."""
        index, done = bisect.bisect_right(self._starts, start) - 1, 0
        while done < len(out):
            stretch, skipped = self._stretches[index], start + done - self._starts[index]
            count = min(len(out) - done, stretch.length - skipped)
            size = np.dtype(stretch.dtype).itemsize
            with self._opened(stretch.path) as file:
                content = os.pread(file, count * size, stretch.offset + skipped * size)
            if len(content) < count * size:
                raise UsageError(
                    f"{stretch.path} has become shorter while it is in use; restore it."
                )
            out[done : done + count] = np.frombuffer(content, stretch.dtype)
            index, done = index + 1, done + count
        return out

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[int]:
        try:
            if path in self._open:
                yield self._open[path]
            else:
                with path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
