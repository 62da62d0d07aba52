"""One process's place in an iterable of batches: reading on, storing it, returning to it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.loop.feeds.encoding import decode, encode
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


class Cursor:
    """Reads batches of one size, pass after pass.

    Attributes:
        rows: The size of a batch; if not given, that of the first.
        short: The examples left out in short batches at the end of the last pass.
        opening: That of the checkpoint's `place`, if the run has resumed.
    """

    def __init__(self, data: Iterable[Any], *, rows: int | None, reason: str) -> None:
        self.rows, self.epoch, self.batches, self.short = rows, 0, 0, 0
        self.opening: dict[str, Any] | None = None
        self._data, self._reason = data, reason
        self._iterator: Any = None
        self._peeked: list[Any] = []
        self._origin: Any = None  # The state in which the first iterator came.
        self._first: int | None = None  # The checksum of the first batch.

    def read(self) -> Mark | None:
        """The next whole batch, or None at the end of the pass."""
        iterator = self._open()
        sizes: list[int] = []
        while (item := self._next()) is not _END:
            batch, rows = read_part(item, f"Batch {self.batches + len(sizes) + 1}")
            self.rows = self.rows or rows
            if rows and rows == self.rows and not sizes:
                self.batches += 1
                if (self.epoch, self.batches) == (0, 1):
                    self._first = checksum(batch)
                return Mark(batch, self.epoch, self.batches, _state_of(iterator))
            sizes.append(rows)
            if rows >= self.rows or not self.batches or len(sizes) > _MOST_SHORT_BATCHES:
                raise UsageError(
                    f"Batch {self.batches + 1} has {sizes[0]} rows, but {self._reason} "
                    f"{self.rows or 'to have 1 or more'}. Give all batches one size: only those "
                    "that end the data may be smaller. In Grain, batch with drop_remainder=True."
                )
        self.short = sum(sizes)
        return None

    def place(self, mark: Mark, following: Mark | None) -> dict[str, Any]:
        """For a checkpoint: the way back to `mark`, and batches by which to know the data again."""
        place = {"epoch": mark.epoch, "batches": mark.batches, "state": encode(mark.state)}
        place |= {"checksum": checksum(mark.batch), "opening": self.opening}
        place["length"] = _length_of(self._data)
        if self._first is not None:
            place["opening"] = {"state": encode(self._origin), "checksum": self._first}
        if following and following.epoch == mark.epoch and mark.state is not None:
            place["next"] = checksum(following.batch)
        return place

    def require_rows(self, rows: int) -> None:
        if self.rows not in (None, rows):
            raise UsageError(
                f"The checkpoint's place in the iterator counts batches of {rows} rows, but "
                f"{self._reason} {self.rows}. Keep the size, or start in a new folder."
            )
        self.rows, self._reason = rows, "the checkpoint's batches have"

    def begins_like(self, saved: dict[str, Any]) -> bool:
        """Whether the first batch is that of a stored place's data. It is still to be read."""
        return bool(saved.get("opening")) and self._peek() == saved["opening"]["checksum"]

    def compare(self, saved: dict[str, Any]) -> Literal["same", "other", "random"]:
        """Holds one batch against a stored place's, with no more reading than `seek` would do."""
        iterator = self._open()
        if "next" in saved:
            self.seek(saved)
            state, expected = saved["state"], saved["next"]
        elif saved.get("opening"):
            state, expected = saved["opening"]["state"], saved["opening"]["checksum"]
            if state is not None and has_state(iterator):
                self._set_state(state)
        else:  # Format 1 has nothing to compare with.
            return "same"
        if (found := self._peek()) in (expected, None):
            return "same"
        if state is not None and has_state(iterator):
            self._set_state(state)
        elif isinstance(self._data, Iterator):
            return "other"
        else:
            self.close()
        resized = saved.get("length") != _length_of(self._data)
        return "other" if resized or self._peek() == found else "random"

    def next_pass(self) -> None:
        self.close()
        self.epoch, self.batches = self.epoch + 1, 0

    def seek(self, saved: dict[str, Any]) -> bool:
        """Goes to a stored mark, and tells whether the data was as before, as far as one sees."""
        if "next" in saved and (self.epoch, self.batches) == (saved["epoch"], saved["batches"]):
            return True
        # Each earlier pass is begun, for the sake of iterables that shuffle anew each time.
        while self.epoch < saved["epoch"]:
            if not has_state(self._open()):
                self._next()
            self.next_pass()
        iterator = self._open()
        if saved["state"] is not None:
            if not has_state(iterator):
                raise UsageError(
                    "The checkpoint holds an iterator's state, but this iterator has no "
                    "set_state; resume with the same data, or start in a new folder."
                )
            self._set_state(saved["state"])
            self.batches = saved["batches"]
            return True
        while self.batches < saved["batches"]:
            if (item := self._next()) is _END:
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
        iterator, self._iterator, self._peeked = self._iterator, None, []
        close_if_ours(iterator, self._data)

    def _open(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._data)
            self._origin = self._origin if self.epoch else _state_of(self._iterator)
        return self._iterator

    def _next(self) -> Any:
        return self._peeked.pop() if self._peeked else next(self._open(), _END)

    def _peek(self) -> int | None:
        """The checksum of the next batch, if there is one."""
        item = self._next()
        self._peeked = [item]
        return None if item is _END else checksum(read_part(item, f"Batch {self.batches + 1}")[0])

    def _set_state(self, stored: Any) -> None:
        self._open().set_state(decode(stored))
        self._peeked = []


def _state_of(iterator: Any) -> Any:
    return copy.deepcopy(iterator.get_state()) if has_state(iterator) else None


def _length_of(data: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def has_state(iterator: Iterator[Any]) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


def close_if_ours(iterator: Any, data: Iterable[Any]) -> None:
    """Ends the workers of an iterator that we made. The caller's own stays open."""
    if iterator is not data and hasattr(iterator, "close"):
        iterator.close()
