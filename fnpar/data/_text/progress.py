"""How far the preparation of a corpus is, on standard error."""

from __future__ import annotations

import logging
import sys
import time

from fnpar.cluster import watchdog

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """One line that is rewritten on a terminal, and elsewhere a line every ten seconds.

    Unless the work is announced, it is silent for its first interval, and wherever the logger
    `fnpar.data` shows no warnings, as on all ranks but the first.

    Attributes:
        done: The bytes that have been read, of `total`.
    """

    def __init__(self, task: str, total: int) -> None:
        self._task, self._total, self.done = task, total, 0
        self._live, self._shown = sys.stderr.isatty(), False
        self._interval = 0.5 if self._live else _SECONDS_BETWEEN_LINES
        self._start = time.monotonic()
        self._due = self._start + self._interval

    def advance(self, size: int) -> None:
        self.done += size
        watchdog.count_work()
        wanted = self._shown or logging.getLogger("fnpar.data").isEnabledFor(logging.WARNING)
        if wanted and time.monotonic() >= self._due:
            self._show()

    def announce(self) -> None:
        """Shows the work from its start, however short it is."""
        if not self._shown:
            self._show()

    def _show(self, ending: str = "") -> None:
        self._shown, self._due = True, time.monotonic() + self._interval
        size = f"{self._total / 1e6:,.1f} MB" if self._total > 1e5 else f"{self._total:,} bytes"
        line = (
            f"{self._task}: {min(self.done / max(self._total, 1), 1):.0%} of "
            f"{size} ({time.monotonic() - self._start:.0f} s){ending}"
        )
        print(line, end="\r" if self._live and not ending else "\n", file=sys.stderr, flush=True)

    def close(self, remark: str) -> None:
        if self._shown:
            self._show(f". {remark}".rstrip())
