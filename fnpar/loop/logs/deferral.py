"""Keeps metrics on their replicas between syncs, so that logging adds no collective there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax

from fnpar._trees import PerReplica, PyTree
from fnpar.cluster import watchdog
from fnpar.loop.logs.records import Record, readable
from fnpar.step import Layout, TrainState, Unreduced, reduce_steps

# The reduction compiles for a fixed number of steps, and the time for that grows with it.
_LONGEST_CHUNK = 128
_CHUNK_OF_GROWTH = 16  # A batch that grows has no one length, so the log may lag by about this.


class DeferredMetrics:
    """The records of the steps since the last sync. All processes make the same calls on it."""

    def __init__(self, states: Sequence[TrainState], *, grows: bool = False) -> None:
        periods = [state.strategy.period for state in states]
        self._pacer, self._period = periods.index(min(periods)), min(periods)
        self._chunk = min(max(self._period, _CHUNK_OF_GROWTH if grows else 1), _LONGEST_CHUNK)
        self._layout: Layout = states[self._pacer].layout
        self._held: list[tuple[Record, PerReplica[Unreduced]]] = []
        self._updates, self._updates_to_sync = 0, 1

    def hold(self, record: Record, metrics: PerReplica[Unreduced]) -> None:
        self._held.append((record, metrics))

    def is_due(self, states: Sequence[TrainState], step: int, *, updated: bool) -> bool:
        """Whether the step just taken was a sync. To be asked after every step.

        Warm-ups, skipped syncs and adaptive periods all move the syncs, so only the devices know.
        Asking them means waiting, and is done only at a step that should have been one.
        """
        if not updated or self._period == 1:
            return updated and len(self._held) >= self._chunk
        self._updates += 1
        self._updates_to_sync -= 1
        if self._updates_to_sync > 0:
            return False
        state = states[self._pacer]
        phase, period = step % self._period, self._period
        if state.strategy.progress:
            progress = state.strategy.progress(state.strategy_state)
            with watchdog.waiting():
                phase, period = int(progress.phase), int(progress.period)
        self._updates_to_sync = period - phase
        # A sync that keeps being skipped is retried at every step, and the log must not wait.
        return phase == 0 or self._updates >= 2 * self._period

    def release(self) -> Iterator[Record]:
        """The records that were held, with their metrics reduced."""
        held, self._held, self._updates = self._held, [], 0
        return map(merged, [x for x, _ in held], self.reduced([x for _, x in held]))

    def reduced(self, steps: Sequence[PerReplica[Unreduced]]) -> Iterator[PyTree]:
        length = self._chunk
        for start in range(0, len(steps), length):
            chunk = list(steps[start : start + length])
            with self._layout.context(), watchdog.waiting():
                reduced = reduce_steps([*chunk, *chunk[-1:] * (length - len(chunk))], self._layout)
            yield from map(_fetched, reduced[: len(chunk)])


def merged(record: Record, metrics: PyTree) -> Record:
    """`record` with the step's metrics, which go before its evaluation."""
    last = {"eval": record["eval"]} if "eval" in record else {}
    return {**{k: v for k, v in record.items() if k not in last}, **(metrics or {}), **last}


def _fetched(metrics: PyTree) -> PyTree:
    """Waits, since a long queue of collectives can deadlock the CPU back end."""
    with watchdog.waiting():
        return jax.device_get(readable(metrics))
