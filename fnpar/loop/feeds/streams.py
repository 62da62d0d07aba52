"""Training on an iterable of batches, which all processes leave at the same step."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
from jax.profiler import TraceAnnotation

from fnpar._checks import MOST_STEPS
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cluster import agreement, together, watchdog
from fnpar.loop.feeds.batches import global_batch, local_blocks
from fnpar.loop.feeds.cursor import Cursor, Mark
from fnpar.loop.feeds.encoding import encode
from fnpar.loop.feeds.feed import OTHER_DATA, Feed
from fnpar.loop.feeds.parts import check_parts, describe_part, warn
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.sources import batch_shapes
from fnpar.step import TrainState

# A process must not begin a step for which another has no batch. They read this many at a time and
# then compare, so that the other steps are free of messages.
_BATCHES_BETWEEN_MEETINGS = 8


class StreamFeed(Feed):
    """The batches of a run, from each process's own iterable. All processes make the same calls.

    It reads on the caller's thread, while the devices work on the steps that are queued.
    """

    def __init__(
        self,
        data: Iterable[Any],
        state: TrainState,
        position: Position,
        *,
        batch_size_per_replica: int | None,
        steps: int | None,
        epochs: float | None,
        saving: bool,
        say: Callable[[str], None],
    ) -> None:
        self.last = steps
        self._mesh, self._saving, self._say = state.mesh, saving, say
        self._replicas = state.replicas // state.mesh.shape["data"] * len(local_blocks(state.mesh))
        self._all_replicas, self._step = state.replicas, position.step
        self._resume_at: dict[str, Any] | None = None
        self._asked = f"steps={steps}" if steps else f"epochs={epochs or 1}"
        self._passes = _count_passes(data, steps, epochs)
        if steps is not None and steps < position.step:
            raise _beyond(f"at step {position.step}", self._asked)

        rows, reason = None, "the first batch has"
        if batch_size_per_replica:
            rows = batch_size_per_replica * self._replicas
            reason = (
                f"batch_size_per_replica={batch_size_per_replica} and this process's "
                f"{self._replicas} replicas make"
            )
        self._cursor = Cursor(data, rows=rows, reason=reason)
        self._ahead: collections.deque[Mark] = collections.deque()
        self._taken: Mark | None = None
        self._first, self._ended, self._announced = True, False, False
        self._failed = False
        self._own_error: Exception | None = None

    def resume(self, saved: dict[str, Any], *, new_data: bool) -> bool:
        """Takes up a checkpoint's `place`. With `new_data`, returns False for other data."""
        cursor = self._cursor
        if new_data and len(saved["places"]) != jax.process_count():
            return False
        place = _own_place(saved)
        with watchdog.excused("comparing the data with the checkpoint's"):
            if new_data and not together(lambda: cursor.begins_like(place), all):
                return False
            if self._passes and place["epoch"] >= self._passes:
                raise _beyond(f"in epoch {place['epoch'] + 1}", self._asked)
            cursor.require_rows(saved["rows"])
            verdicts = [] if new_data else together(lambda: cursor.compare(place), list)
        if "other" in verdicts:
            raise UsageError(
                "The checkpoint was trained on other batches than the iterable now gives. If it "
                f"draws them at random, give it a seed. {OTHER_DATA}"
            )
        if "random" in verdicts and place["state"] is None:
            _warn_of_other_batches()
        cursor.opening = place.get("opening")
        self._resume_at = place
        return True

    def more(self) -> bool:
        """Whether another step follows. An error counts as one, and `take` raises it in turn."""
        return self._has(1) or self._failed

    def take(self) -> PyTree:
        if not self._ahead:
            together(self._raise_own_error, lambda _: None)
        self._taken = self._ahead.popleft()
        self._step += 1
        return global_batch(self._taken.batch, self._mesh)

    def ahead(self, count: int) -> Generator[PyTree, None, None] | None:
        if not self._has(count):
            return None
        return (global_batch(mark.batch, self._mesh) for mark in list(self._ahead)[:count])

    def place(self) -> dict[str, Any]:
        """Where every process stands after the batch last taken, whatever it has read since."""

        def own() -> dict[str, Any]:
            assert self._taken
            return self._cursor.place(self._taken, self._ahead[0] if self._ahead else None)

        return {"rows": self._cursor.rows, "places": together(own, list)}

    def conclude(self) -> None:
        """Tells how the data ended, once the last step is saved."""
        if self._step == self.last:
            return
        if self.last or (self._passes and self._cursor.epoch + 1 < self._passes):
            warn(f"The data ended after step {self._step}, short of {self._asked}.")
        else:
            self._say(f"The data ended after step {self._step}.")

    def close(self) -> None:
        if self._ahead and self._taken:
            self._cursor.give_back(self._taken)
        self._cursor.close()

    def _has(self, count: int) -> bool:
        while len(self._ahead) < count and self._unread() and not (self._failed or self._ended):
            self._read_ahead()
        return len(self._ahead) >= count

    def _unread(self) -> int:
        """How many more batches the run can use."""
        return (self.last or MOST_STEPS) - self._step - len(self._ahead)

    def _read_ahead(self) -> None:
        wanted = min(_BATCHES_BETWEEN_MEETINGS if jax.process_count() > 1 else 1, self._unread())
        marks: list[Mark] = []
        replayed, begun, self._own_error = True, 0, None
        try:
            replayed = self._seek()
            begun = self._cursor.batches
            with TraceAnnotation("fnpar/read"):
                while len(marks) < wanted and (mark := self._cursor.read()):
                    self._check(mark)
                    marks.append(mark)
        except Exception as error:  # The user's iterator failed; `take` raises it on all processes.
            self._own_error = error
        first, self._first = self._first, False
        parts = [
            describe_part(mark.batch, self._mesh, first=first and not i)
            for i, mark in enumerate(marks)
        ]
        own = {"parts": parts, "failed": self._own_error is not None, "replayed": replayed}
        reports = agreement.gather(own | {"short": self._cursor.short})

        for i, batch in enumerate(zip(*(report["parts"] for report in reports), strict=False)):
            check_parts(batch, first=first and not i)
        if not all(report["replayed"] for report in reports):
            _warn_of_other_batches()
        counts = [len(report["parts"]) for report in reports]
        count = min(counts)
        self._ahead.extend(marks[:count])
        if first and count:
            size = (self._cursor.rows or 0) // self._replicas * self._all_replicas
            self.shapes = batch_shapes(marks[0].batch, size)
        if count == wanted:
            return
        self._failed = any(r["failed"] and len(r["parts"]) == count for r in reports)
        if not self._failed:
            self._end_pass(begun + count, counts, max(report["short"] for report in reports))

    def _seek(self) -> bool:
        saved, self._resume_at = self._resume_at, None
        if saved is None:
            return True
        if saved["state"] is None:
            self._say(
                f"The iterator has no get_state; reading and skipping the {saved['batches']} "
                "batches that it had given."
            )
        with watchdog.excused("finding the place in the data"):
            return self._cursor.seek(saved)

    def _check(self, mark: Mark) -> None:
        rows, replicas = self._cursor.rows, self._replicas
        if rows and rows % replicas:
            below = max(rows // replicas, 1) * replicas
            raise UsageError(
                f"The iterator's batches have {rows} rows, which do not split over this "
                f"process's {replicas} replicas; use {below} or {below + replicas}."
            )
        if self._first and self._saving:
            encode(mark.state)  # What cannot be stored is refused now, and not at the first save.

    def _end_pass(self, batches: int, counts: list[int], short: int) -> None:
        rank = counts.index(min(counts))
        if not batches and not self._cursor.epoch:
            where = f" on rank {rank}" if len(counts) > 1 else ""
            raise UsageError(
                f"The data gives no batch{where}. If it is an iterator that has been used up, "
                "pass a new one."
            )
        uneven, rows = max(counts) > min(counts), self._cursor.rows or 0
        if uneven and not self._announced:
            self._say(
                f"Rank {rank}'s data ends after {batches} batches; what other ranks have beyond "
                "that is left out."
            )
        if short and not self._announced:
            tell = self._say if short < rows else warn
            tell(f"Leaving out the last {short} examples, which come in batches of under {rows}.")
        self._announced |= uneven or short > 0
        if not batches:  # An iterable that can be read only once, after all.
            self._cursor.epoch -= 1
        self._ended = not batches or self._cursor.epoch + 1 == self._passes
        if not self._ended:
            self._cursor.next_pass()

    def _raise_own_error(self) -> None:
        if self._own_error:
            raise self._own_error


def _count_passes(data: Iterable[Any], steps: int | None, epochs: float | None) -> int | None:
    """How often to go through `data`, or None for as often as `steps` takes."""
    if epochs is not None and epochs != int(epochs):
        raise UsageError(
            f"epochs is {epochs}, but the length of an iterable is not known; use a whole number, "
            "or steps."
        )
    if not isinstance(data, Iterator):
        return None if steps else int(epochs or 1)
    if epochs not in (None, 1):
        raise UsageError(
            f"epochs is {epochs}, but an iterator can be read only once. Pass the iterable that "
            "it came from, or one that repeats itself."
        )
    return 1


def _own_place(saved: dict[str, Any]) -> dict[str, Any]:
    if (before := len(saved["places"])) != jax.process_count():
        raise UsageError(
            f"The checkpoint holds the place of an iterator for each of its processes, {before} in "
            f"all, but this job has {jax.process_count()}. Resume with {before}, or start in a new "
            "folder. A run on arrays or a random-access source resumes on any number."
        )
    return saved["places"][jax.process_index()]


def _warn_of_other_batches() -> None:
    warn(
        "The iterator did not repeat the batches from before the checkpoint, so this run will "
        "differ from an uninterrupted one. Pass a new iterator with the same seed."
    )


def _beyond(where: str, asked: str) -> UsageError:
    return UsageError(
        f"The run is already {where}, beyond {asked}; ask for at least that, or start in a new "
        "folder."
    )
