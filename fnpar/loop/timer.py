"""Saving by the clock."""

from __future__ import annotations

import time

from fnpar.cluster import agreement

_SECONDS_BETWEEN_POLLS = 1.0


class SharedTimer:
    """A timer that rings at the same step on every process.

    Clocks differ, so only process 0's counts. With each answer it names the step at which to
    ask again, about a second later, which keeps the other steps free of messages.
    """

    def __init__(self, seconds: float, step: int) -> None:
        self._seconds = seconds
        self._next_poll = step + 1
        self._last_poll = (step, time.monotonic())
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def rings(self, step: int) -> bool:
        """Whether the time is up. All processes ask after every step."""
        if step < self._next_poll:
            return False
        due, self._next_poll = agreement.broadcast(self._poll(step))
        return due

    def _poll(self, step: int) -> tuple[bool, int]:
        now, (last_step, then) = time.monotonic(), self._last_poll
        self._last_poll = (step, now)
        due = now >= self._deadline
        wait = min(self._seconds if due else self._deadline - now, _SECONDS_BETWEEN_POLLS)
        steps = int(wait * (step - last_step) / max(now - then, 1e-9))
        # The first steps are queued faster than they run, so the stride only grows gradually.
        return due, step + min(max(steps, 1), 2 * (step - last_step))
