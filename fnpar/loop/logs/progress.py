"""How far a run is, on standard error: a bar on a terminal and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from fnpar.loop.logs.records import OWN_FIELDS, Record

_SECONDS_BETWEEN_LINES = 10.0


def format_metrics(values: Mapping[str, Any]) -> str:
    """The single numbers among `values`, as in `loss 0.1234  accuracy 0.97`."""
    words = []
    for name, value in values.items():
        if name in OWN_FIELDS:
            continue
        label = name if name.isprintable() else repr(name)
        if value is None:
            words.append(f"{label} not finite")
        elif isinstance(value, int):
            words.append(f"{label} {value}")
        elif isinstance(value, float):
            words.append(f"{label} {value:.4g}")
    return "  ".join(words)


class Lines:
    """Prints the first step, the last, each evaluation, and in between a step every ten seconds."""

    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._due = 0.0

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def show(self, record: Record) -> None:
        label = f"step {record['step']}" + (f"/{self._steps}" if self._steps else "")
        self._show_step(label, record)
        if "eval" in record:
            self.say(f"{label}  eval  {format_metrics(record['eval'])}")

    def close(self) -> None:
        pass

    def _show_step(self, label: str, record: Record) -> None:
        if time.monotonic() >= self._due or record["step"] == self._steps:
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(f"{label}  {format_metrics(record)}  ({record['seconds']:.1f} s)")


class Bar(Lines):
    """A live bar, with messages and evaluations printed above it."""

    def __init__(self, steps: int | None, done: int) -> None:
        from rich import console, progress  # Slow to import, and only a terminal needs it.

        super().__init__(steps)
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=30),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True, markup=False, emoji=False, highlight=False),
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=done)
        self._bar.start()

    def say(self, message: str) -> None:
        self._bar.console.print(message)

    def close(self) -> None:
        self._bar.stop()

    def _show_step(self, label: str, record: Record) -> None:
        self._bar.update(self._task, completed=record["step"], description=format_metrics(record))


def open_display(steps: int | None, done: int) -> Lines:
    return Bar(steps, done) if sys.stderr.isatty() and done != steps else Lines(steps)
