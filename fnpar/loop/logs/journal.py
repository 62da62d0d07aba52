"""Where a run's records go: the terminal and the run's folder, on process 0 alone."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import jax
from etils import epath

from fnpar.loop.logs.events import Event, log_event
from fnpar.loop.logs.fields import Announcer
from fnpar.loop.logs.progress import open_display
from fnpar.loop.logs.records import Backlog, MetricsFile, Record, readable
from fnpar.loop.logs.tensorboard import ScalarsFile
from fnpar.step import TrainState


class Journal:
    """Passes records on as the devices finish them, without making the loop wait."""

    def __init__(
        self,
        directory: epath.Path | None,
        *,
        step: int,
        steps: int | None,
        show: bool,
        tensorboard: bool = False,
    ) -> None:
        first = jax.process_index() == 0
        self._directory = directory
        self._backlog, self._announcer = Backlog(), Announcer()
        self._files: list[MetricsFile | ScalarsFile] = []
        lines = 0
        if first and directory is not None:
            metrics = MetricsFile(directory / "metrics.jsonl", resume_at=step)
            self._files.append(metrics)
            lines = metrics.dropped_lines
            if tensorboard:
                self._files.append(ScalarsFile(directory / "tensorboard"))
        self._display = open_display(steps, step) if first and show else None
        if step == 0 and lines:
            self.say(f"No checkpoint of an earlier attempt's {lines} steps; starting from step 0.")

    def say(self, message: str) -> None:
        if self._display:
            self._display.say(message)

    def event(self, event: Event, step: int, states: Sequence[TrainState]) -> None:
        if self._directory is not None:
            log_event(self._directory, event, step, states)

    def add(self, record: Record) -> None:
        """Every process calls this for every step, since gathering a metric takes all of them."""
        record = {name: readable(value) for name, value in record.items()}
        if self._files or self._display:
            self._backlog.add(record)
            self._pass_on(wait=False)

    def sync(self) -> None:
        """Waits for the records so far, and until they are safely stored."""
        self._pass_on(wait=True)
        for file in self._files:
            file.sync()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for file in self._files:
                stack.callback(file.close)
            if self._display:
                self._display.close()

    def _pass_on(self, *, wait: bool) -> None:
        for record in self._backlog.take(wait=wait):
            for file in self._files:
                file.write(record)
            if self._display:
                self._display.show(record)
                for message in self._announcer.messages(record):
                    self.say(message)
