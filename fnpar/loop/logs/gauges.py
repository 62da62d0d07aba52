"""The learning rate and the tokens a second, read without making the loop wait."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnpar.step import TrainState

_WINDOW = 20  # The speed is that of so many steps.


class LearningRate:
    """That of a state's latest update: by `given`, or as `optax.inject_hyperparams` keeps it."""

    def __init__(self, given: optax.ScalarOrSchedule | None, state: TrainState) -> None:
        self._constant = None if given is None or callable(given) else float(given)
        self._schedule = given if callable(given) else None
        self._compute = jax.jit(self._rate)
        nodes = jax.tree.leaves_with_path(state.strategy_state, _is_schedule)
        places = (
            index
            for index, (path, node) in enumerate(nodes)
            if (_is_schedule(node) if self._schedule else _is_rate(path))
            and ".optimizer" in jax.tree_util.keystr(path)  # And not an outer one.
        )
        self._place = next(places, None)

    def read(self, state: TrainState) -> float | jax.Array | None:
        if self._constant is not None or (self._place is None and not self._schedule):
            return self._constant
        parts: Any = state.step, state.health.skipped
        if self._place is not None:
            parts = jax.tree.leaves(state.strategy_state, _is_schedule)[self._place]
        return self._compute(*(x.addressable_data(0) for x in jax.tree.leaves(parts)))

    def _rate(self, found: jax.Array, skipped: jax.Array | int = 0) -> jax.Array:
        first = found.ravel()[0]  # Of the replicas on this device.
        rate = self._schedule(jnp.maximum(first - skipped - 1, 0)) if self._schedule else first
        return jnp.array(rate, jnp.float32)


class Speed:
    """Tokens a second over all replicas, by when the latest steps finished."""

    def __init__(self, tokens_per_example: int | None) -> None:
        self._tokens_per_example = tokens_per_example
        self._queued: collections.deque[tuple[Any, int]] = collections.deque()
        self._finished: collections.deque[tuple[float, int]] = collections.deque(maxlen=_WINDOW)
        self._paused = 0.0

    def read(self, state: TrainState, examples: int) -> int | None:
        """After each step, with the examples so far. None until two steps have finished."""
        if self._tokens_per_example is None:
            return None
        step: Any = state.step.addressable_data(0)
        if not self._finished:  # The clock starts when the first step ends.
            step.block_until_ready()
        # The next step donates the state.
        self._queued.append((None if step.is_ready() else jnp.copy(step), examples))
        done = None
        while self._queued and ((marker := self._queued[0][0]) is None or marker.is_ready()):
            done = self._queued.popleft()[1]
        if done is not None:
            self._finished.append((time.perf_counter() - self._paused, done))
        (start, before), (end, after) = self._finished[0], self._finished[-1]
        return (
            round((after - before) * self._tokens_per_example / (end - start))
            if end > start
            else None
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work beside training, while no step is queued."""
        start = time.perf_counter()
        yield
        self._paused += time.perf_counter() - start


def _is_schedule(node: Any) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def _is_rate(path: tuple[Any, ...]) -> bool:
    return jax.tree_util.keystr(path).endswith(".hyperparams['learning_rate']")
