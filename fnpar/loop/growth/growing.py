"""Sets how many steps make an update, as a schedule or a trial says."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import set_aside
from fnpar.cluster import watchdog
from fnpar.loop.feeds import Feed, Position, count_examples
from fnpar.loop.growth.options import BatchGrowth, scheduled_lengths
from fnpar.loop.growth.trials import Trials
from fnpar.loop.logs import DeferredMetrics, scalars
from fnpar.step import accumulating, exact, map_states, states_in
from fnpar.strategies import is_schedule

Step = Callable[[Any, PyTree], tuple[Any, PyTree]]

_MOST_UNREAD = 16  # Reading a step's metrics waits for the devices, so several are read at once.


class Growth:
    """All processes make the same calls on it. Without `options`, the batch stays as it is.

    Attributes:
        length: The steps that make an update.
        calls: Those since the last update. The states count for themselves, since a step may
            train one of them twice, or not at all.
    """

    def __init__(
        self,
        options: BatchGrowth | None,
        state: Any,
        position: Position,
        feed: Feed,
        *,
        learning_rate: optax.ScalarOrSchedule | None,
        saved: Mapping[str, Any] | None,
        same_batches: bool,
    ) -> None:
        """It looks only at the form of `state`, which may not have been restored yet."""
        self._options, self._position, self._trials = options, position, None
        self.length, self.calls, self._feed = 1, 0, feed
        self._measure()
        self._unread: list[PyTree] = []
        if options and options.up_to:
            period = max(one.strategy.period for one in states_in(state))
            rate, earlier = _rate_at(learning_rate, state), saved["trials"] if saved else None
            self._trials = Trials(options, position, rate, period, earlier)
        self._rows_before = saved["rows"] if saved and same_batches else None
        self._calls_before = saved["calls"] if saved else None

    def attach(self, state: Any, step: Step, deferred: DeferredMetrics | None) -> Any:
        """The state to train. `deferred` reduces the metrics of `step`, unless that does."""
        self._step, self._deferred = step, deferred
        if known := next((x.accumulator for x in states_in(state) if x.accumulator), None):
            self.length = int(known.length)
            self.calls = int(known.calls) if self._calls_before is None else self._calls_before
        return _with_length(state, self.length)

    def begin(self) -> None:
        """Once the feed has said that it has a batch, and so knows its size."""
        self._measure()
        if self._trials and self._rows_before != self.rows:
            self._trials.pending = None

    def check(self, metrics: PyTree) -> None:
        """Refuses the first step's metrics if trials could not compare them."""
        if self._trials:
            self._values([metrics])

    def to_json(self) -> dict[str, Any]:
        self._read()
        trials = self._trials and self._trials.to_json()
        return {"rows": self.rows, "calls": self.calls, "trials": trials}

    def after_step(self, metrics: PyTree) -> None:
        self.calls = 0 if self.calls + 1 >= self.length else self.calls + 1
        pending = self._trials and self._trials.pending
        if pending and pending.compares(self._position.step):
            self._unread.append(metrics)
            if len(self._unread) == _MOST_UNREAD:
                self._read()

    def resized(self, state: Any) -> Any:
        """Before a step: the state, with another length if the time for that has come."""
        if self.calls or not self._schedule or (length := self._wanted()) == self.length:
            return state
        self.length = length
        return _with_length(state, length)

    def tried(self, state: Any, stops: Callable[[], bool], paused: Any) -> tuple[Any, bool]:
        """Before a step: takes a trial if one is due, within the context that `paused` gives.

        Returns:
            The state as it was, and whether the trial was given up because the run `stops`.
        """
        if not self._trials or self.calls or not self.rows:
            return state, False
        if not (proposal := self._trials.proposal(self.length, self.rows)):
            return state, False
        length, steps = proposal
        if (batches := self._feed.ahead(steps)) is None:
            return state, False
        with watchdog.waiting():
            jax.block_until_ready(state)
        with paused(), contextlib.closing(batches):
            put_back = set_aside(state)
            state, values = self._trial(_with_length(state, length), batches, stops)
            state = put_back(state)
        if values is not None:
            self._trials.add(length, values, self.rows)
        return state, values is None

    def _trial(
        self, state: Any, batches: Iterator[PyTree], stops: Callable[[], bool]
    ) -> tuple[Any, list[float | None] | None]:
        values: list[float | None] = []
        unread = []
        for batch in batches:
            state, metrics = self._step(state, batch)
            if stops():
                return state, None
            unread.append(metrics)
            if len(unread) == _MOST_UNREAD:
                values, unread = values + self._values(unread), []
        return state, values + self._values(unread)

    def _measure(self) -> None:
        """An iterable has no size until it is read, nor if that failed, as `take` will say."""
        self.rows = 0 if self._feed.shapes is None else count_examples(self._feed.shapes)
        self._schedule = (
            scheduled_lengths(self._options, self.rows) if self._options and self.rows else []
        )

    def _wanted(self) -> int:
        assert self._options
        if not self._trials:
            return [n for seen, n in self._schedule if seen <= self._position.examples][-1]
        length, pending = self.length, self._trials.pending
        if pending and self._position.step >= pending.end:
            self._read()
            length = self._trials.verdict() or length
        return min(length, self._options.up_to or length)

    def _read(self) -> None:
        if self._trials and self._trials.pending:
            self._trials.pending.own += self._values(self._unread)
        self._unread = []

    def _values(self, steps: Sequence[PyTree]) -> list[float | None]:
        assert self._options
        name, values = self._options.metric, []
        for metrics in self._deferred.reduced(steps) if self._deferred else steps:
            with watchdog.waiting():
                found = scalars(exact(metrics))
            if name not in found:
                raise UsageError(
                    f"Trials of a larger batch compare {name!r}, but the numbers that the step "
                    f"returns are {list(found)}; return its loss, and name that as the metric."
                )
            values.append(found[name] if math.isfinite(found[name]) else None)
        return values


def _with_length(state: Any, length: int) -> Any:
    return map_states(lambda one: accumulating(one, length), state)


def _rate_at(given: optax.ScalarOrSchedule | None, state: Any) -> Callable[[int], float]:
    if callable(given):
        schedule = jax.jit(given)
        return lambda step: float(schedule(np.int32(step)))
    optimizers = [getattr(one.strategy_state, "optimizer", None) for one in states_in(state)]
    if given is None and any(map(is_schedule, jax.tree.leaves(optimizers, is_schedule))):
        raise UsageError(
            "The optimizer has a schedule, and trials of a larger batch must wait for the end of "
            "its warm-up. Give fit that schedule too, as learning_rate=."
        )
    return lambda step: 1.0
