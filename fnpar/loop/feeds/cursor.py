"""One process's place in an iterable of batches: reading on, storing it, returning to it."""

from __future__ import annotations

import base64
import copy
import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.loop.feeds.parts import checksum, read_part

# A loader with several workers ends with a short batch from each.
_MOST_SHORT_BATCHES = 256
_END = object()


class Mark(NamedTuple):
    """A batch, and the place just after it."""

    batch: PyTree
    epoch: int  # Passes over the iterable before this one.
    batches: int  # Read in this pass.
    state: Any  # The iterator's own, if it has one.

    def to_json(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "batches": self.batches}
        return {**place, "state": encode(self.state), "checksum": checksum(self.batch)}


class Cursor:
    """Reads batches of one size, pass after pass.

    Attributes:
        rows: The size of a batch; if not given, that of the first.
        short: The examples left out in short batches at the end of the last pass.
    """

    def __init__(self, data: Iterable[Any], *, rows: int | None, reason: str) -> None:
        self.rows, self.epoch, self.batches, self.short = rows, 0, 0, 0
        self._data, self._reason = data, reason
        self._iterator: Any = None

    def read(self) -> Mark | None:
        """The next whole batch, or None at the end of the pass."""
        iterator = self._open()
        sizes: list[int] = []
        while (item := next(iterator, _END)) is not _END:
            batch, rows = read_part(item, f"Batch {self.batches + len(sizes) + 1}")
            self.rows = self.rows or rows
            if rows and rows == self.rows and not sizes:
                self.batches += 1
                state = copy.deepcopy(iterator.get_state()) if has_state(iterator) else None
                return Mark(batch, self.epoch, self.batches, state)
            sizes.append(rows)
            if rows >= self.rows or not self.batches or len(sizes) > _MOST_SHORT_BATCHES:
                raise UsageError(
                    f"Batch {self.batches + 1} has {sizes[0]} rows, but {self._reason} "
                    f"{self.rows or 'to have 1 or more'}. Give all batches one size: only those "
                    "that end the data may be smaller. In Grain, batch with drop_remainder=True."
                )
        self.short = sum(sizes)
        return None

    def next_pass(self) -> None:
        self.close()
        self.epoch, self.batches = self.epoch + 1, 0

    def seek(self, saved: dict[str, Any]) -> bool:
        """Goes to a stored mark, and tells whether the data was as before, as far as one sees."""
        # Each earlier pass is begun, for the sake of iterables that shuffle anew each time.
        while self.epoch < saved["epoch"]:
            if not has_state(self._open()):
                next(self._iterator, None)
            self.next_pass()
        iterator = self._open()
        if saved["state"] is not None:
            if not has_state(iterator):
                raise UsageError(
                    "The checkpoint holds an iterator's state, but this iterator has no "
                    "set_state; resume with the same data, or start in a new folder."
                )
            iterator.set_state(decode(saved["state"]))
            self.batches = saved["batches"]
            return True
        while self.batches < saved["batches"]:
            if (item := next(iterator, _END)) is _END:
                raise UsageError(
                    f"The checkpoint is {saved['batches']} batches into the data, which now ends "
                    f"after {self.batches}. Pass a new iterator, from the start of the same data."
                )
            self.batches += 1
        return checksum(read_part(item, f"Batch {self.batches}")[0]) == saved["checksum"]

    def give_back(self, mark: Mark) -> None:
        """Returns the caller's own iterator to `mark`, if it can be, so that no batch is lost."""
        if self._iterator is self._data and mark.state is not None:
            self._open().set_state(mark.state)

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        close_if_ours(iterator, self._data)

    def _open(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._data)
        return self._iterator


def has_state(iterator: Iterator[Any]) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


def close_if_ours(iterator: Any, data: Iterable[Any]) -> None:
    """Ends the workers of an iterator that we made. The caller's own stays open."""
    if iterator is not data and hasattr(iterator, "close"):
        iterator.close()


def encode(state: Any) -> Any:
    """An iterator's state as JSON, with the types that plain JSON would lose."""
    if isinstance(state, np.ndarray | np.generic) and not state.dtype.hasobject:
        np.save(file := io.BytesIO(), state, allow_pickle=False)
        kind = "array" if isinstance(state, np.ndarray) else "scalar"
        return {kind: base64.b64encode(file.getvalue()).decode()}
    if state is None or isinstance(state, str | int | float):
        return state
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, dict):
        return {"dict": [[encode(key), encode(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: [encode(item) for item in state]}
    raise UsageError(
        f"The iterator's get_state() holds a {type(state).__name__}, which a checkpoint cannot "
        "store. Use dicts, lists, tuples, strings, bytes, numbers and NumPy arrays."
    )


def decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "dict":
        return {decode(key): decode(value) for key, value in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(decode, content))
    raw = base64.b64decode(content)
    if kind == "bytes":
        return raw
    array = np.load(io.BytesIO(raw), allow_pickle=False)
    return array if kind == "array" else array[()]
