"""Where a run's records go: the terminal and the run's folder, on process 0 alone."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from fnpar._trees import PyTree
from fnpar.loop.logs import fields
from fnpar.loop.logs.deferral import DeferredMetrics, merged
from fnpar.loop.logs.events import CountTraffic, Event, log_event
from fnpar.loop.logs.files import LogFile
from fnpar.loop.logs.ownership import METRICS, keep_ended_log
from fnpar.loop.logs.progress import open_display
from fnpar.loop.logs.records import OWN_FIELDS, Record, check_names, jsonable, readable
from fnpar.loop.logs.tensorboard import ScalarsFile
from fnpar.step import TrainState, exact


class Journal:
    """Passes records on as the devices finish them, without making the loop wait.

    All processes make the same calls on it, since gathering a metric takes all of them.
    """

    def __init__(
        self,
        directory: epath.Path | None,
        *,
        step: int,
        steps: int | None,
        show: bool,
        tensorboard: bool = False,
        deferred: DeferredMetrics | None = None,
        traffic: CountTraffic | None = None,
    ) -> None:
        first = jax.process_index() == 0
        self._directory, self._deferred, self._announcer = directory, deferred, fields.Announcer()
        self._traffic = traffic
        self._waiting: collections.deque[Record] = collections.deque()  # For the devices.
        self._files: list[LogFile | ScalarsFile] = []
        self._finite: set[bool] = set()
        lines, kept = 0, None
        if first and directory is not None:
            kept = None if step else keep_ended_log(directory)
            self._files.append(metrics := LogFile(directory / METRICS, resume_at=step))
            lines = metrics.dropped_lines
            if tensorboard:
                self._files.append(ScalarsFile(directory / "tensorboard"))
        self._display = open_display(steps, step) if first and show else None
        if kept:
            self.say(f"No checkpoint of the earlier run is left; its log is now {kept}.")
        if step == 0 and lines:
            self.say(f"No checkpoint of an earlier attempt's {lines} steps; starting from step 0.")

    @property
    def has_no_mean(self) -> bool:
        """Whether the steps so far have reported means, and none of them was a number."""
        return self._finite == {False}

    def say(self, message: str) -> None:
        if self._display:
            self._display.say(message)

    def event(self, event: Event, step: int, states: Sequence[TrainState]) -> None:
        if self._directory is not None:
            log_event(self._directory, event, step, states, self._traffic)

    def check(self, metrics: PyTree) -> None:
        """Refuses a step's metrics if they could not be logged."""
        check_names(metrics.value.metrics if self._deferred else metrics)

    def add(
        self,
        record: Record,
        metrics: PyTree,
        states: Sequence[TrainState],
        *,
        last: bool,
        updated: bool = True,
    ) -> None:
        """Logs a step: the loop's own `record` of it, its metrics, and what the states tell."""
        found = fields.read_fields(states, record["step"], last=last)
        record = record | found | {"fnpar": record.get("fnpar", {}) | found.get("fnpar", {})}
        if self._deferred is None:
            return self._queue(merged(record, metrics))
        self._deferred.hold(record, metrics)
        if self._deferred.is_due(states, record["step"], updated=updated) or "eval" in record:
            self.release()

    def release(self) -> None:
        """Reduces the metrics that were waiting for a sync, which takes a collective."""
        for record in self._deferred.release() if self._deferred else ():
            self._queue(record)

    def sync(self) -> None:
        """Waits for the records so far, and until they are safely stored."""
        self.release()
        self._pass_on(wait=True)
        for file in self._files:
            file.sync()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for file in self._files:
                stack.callback(file.close)
            if self._display:
                self._display.close()

    def _queue(self, record: Record) -> None:
        record = {name: readable(value) for name, value in record.items()}
        if self._files or self._display:
            for leaf in _arrays(record):
                leaf.copy_to_host_async()
            self._waiting.append(record)
            self._pass_on(wait=False)

    def _pass_on(self, *, wait: bool) -> None:
        while self._waiting and (wait or all(x.is_ready() for x in _arrays(self._waiting[0]))):
            ready = {name: exact(value) for name, value in self._waiting.popleft().items()}
            record = jsonable(fields.unpacked(ready))
            own = (value for name, value in record.items() if name not in OWN_FIELDS)
            self._finite |= {x is not None for x in own if isinstance(x, float | None)}
            for name, value in record.pop("fnpar", {}).items():
                if value is not None:
                    record.setdefault(name, value)  # A metric of that name comes first.
            for file in self._files:
                file.write(record)
            if self._display:
                self._display.show(record)
                for message in self._announcer.messages(record):
                    self.say(message)


def _arrays(record: Record) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves([*record.values()]) if isinstance(leaf, jax.Array)]
