"""Where a run's records go: the terminal and `metrics.jsonl`, on process 0 alone."""

from __future__ import annotations

import jax
from etils import epath

from fnpar.training.progress import open_display
from fnpar.training.records import Backlog, MetricsFile, Record, readable


class Journal:
    """Passes records on as the devices finish them, without making the loop wait."""

    def __init__(self, directory: epath.Path | None, *, step: int, steps: int, show: bool) -> None:
        first = jax.process_index() == 0
        self._backlog = Backlog()
        self._file = None
        if first and directory is not None:
            self._file = MetricsFile(directory / "metrics.jsonl", resume_at=step)
        self._display = open_display(steps, step) if first and show else None
        if step == 0 and self._file and (lines := self._file.dropped_lines):
            self.say(f"No checkpoint of an earlier attempt's {lines} steps; starting from step 0.")

    def say(self, message: str) -> None:
        if self._display:
            self._display.say(message)

    def add(self, record: Record) -> None:
        """Every process calls this for every step, since gathering a metric takes all of them."""
        record = {name: readable(value) for name, value in record.items()}
        if self._file or self._display:
            self._backlog.add(record)
            self._pass_on(wait=False)

    def sync(self) -> None:
        """Waits for the records so far, and until they are safely stored."""
        self._pass_on(wait=True)
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if self._display:
            self._display.close()
        if self._file:
            self._file.close()

    def _pass_on(self, *, wait: bool) -> None:
        for record in self._backlog.take(wait=wait):
            if self._file:
                self._file.write(record)
            if self._display:
                self._display.show(record)
