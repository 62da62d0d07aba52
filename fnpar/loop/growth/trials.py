"""When a larger batch is tried, and what the trial says. `growing` takes its steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fnpar._checks import MOST_STEPS
from fnpar.cluster import agreement
from fnpar.loop.feeds import Position
from fnpar.loop.growth.options import BatchGrowth

_ONE_IN = 20  # The examples for each that trials may take.
_FEWEST_UPDATES, _MOST_STEPS = 6, 500
# By how much the examples over the rate must rise until the next trial. The largest batch that
# pays grows about as the square root of the first (Zhang et al., arXiv:2410.21676), and CNTK
# raises its batch by the square root of the factor by which the rate falls.
_AFTER_GROWTH, _AFTER_REFUSAL = 4.0, 1.5


@dataclasses.dataclass
class Pending:
    """A trial that has been taken, and waits for the run's own steps on the same batches."""

    length: int
    end: int
    tried: list[float | None]
    """The metric at the last steps before `end`; None where it was not finite."""
    own: list[float | None] = dataclasses.field(default_factory=list)

    def compares(self, step: int) -> bool:
        return self.end - len(self.tried) < step <= self.end

    def is_as_good(self, tolerance: float) -> bool:
        """A step in which no example counts has no metric in either."""
        pairs = [pair for pair in zip(self.tried, self.own, strict=True) if pair[1] is not None]
        if not pairs:
            return False
        tried, own = np.array(pairs, float).T
        gaps = tried - own
        # Two standard errors, from the median deviation so that a spike does not excuse itself.
        noise = 3 * np.median(np.abs(gaps - np.median(gaps))) / math.sqrt(len(gaps))
        return bool(gaps.mean() <= tolerance * abs(own.mean()) + noise)


class Trials:
    """It depends on the steps so far, and not on where the run is to end, which may change."""

    def __init__(
        self,
        options: BatchGrowth,
        position: Position,
        rate: Callable[[int], float],
        period: int,
        saved: dict[str, Any] | None,
    ) -> None:
        self._options, self._position, self._rate = options, position, rate
        self._updates = max(_FEWEST_UPDATES, period)
        # Nothing is known of what earlier steps have spent, unless a checkpoint says.
        self._spent = saved["spent"] if saved else position.examples // _ONE_IN
        self._due = self._after(max(position.step, _ONE_IN * 2 * self._updates), 0)
        self.pending: Pending | None = None
        if saved:
            self._due, self.pending = saved["due"], saved["pending"] and Pending(**saved["pending"])

    def to_json(self) -> dict[str, Any]:
        pending = self.pending and dataclasses.asdict(self.pending)
        return {"spent": self._spent, "due": self._due, "pending": pending}

    def proposal(self, length: int, rows: int) -> tuple[int, int] | None:
        """Between two batches of `length` steps: the length to try now, and for how many steps."""
        assert self._options.up_to
        longer = min(2 * length, self._options.up_to)
        if self.pending or longer <= length or self._position.step < self._due:
            return None
        fewest = math.ceil(self._updates * longer / length) * length
        allowed = (self._position.examples // _ONE_IN - self._spent) // rows
        steps = min(allowed, max(fewest, _MOST_STEPS))
        return (longer, steps - steps % length) if steps >= fewest else None

    def add(self, length: int, metrics: list[float | None], rows: int) -> None:
        """Takes in a trial from this step on."""
        self._spent += len(metrics) * rows
        end = self._position.step + len(metrics)
        self.pending = Pending(length, end, metrics[len(metrics) // 2 :])

    def verdict(self) -> int | None:
        """At the end of the pending trial: its length, if the run is to take that on."""
        pending, self.pending = self.pending, None
        assert pending
        # Each process may have measured something else.
        grows = agreement.broadcast(pending.is_as_good(self._options.tolerance))
        due = self._after(pending.end, _AFTER_GROWTH if grows else _AFTER_REFUSAL)
        self._due = agreement.broadcast(due)
        return pending.length if grows else None

    def _after(self, start: int, factor: float) -> int:
        """The first step, to within 1%, at which the steps over the rate have risen by `factor`.

        The rate must have stopped rising too, since what is stable now would say nothing of later.
        """
        step, before = start, self._rate(start)
        while 2 * step < MOST_STEPS:
            rate = self._rate(step)
            is_warm = rate >= max(self._rate(step + 1), self._rate(2 * step))
            if is_warm and step * before >= factor * start * rate:
                break
            step += step // 100 + 1
        return step
