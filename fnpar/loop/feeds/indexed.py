"""Where the loop gets its batches."""

from __future__ import annotations

import itertools
from typing import Any, Protocol

import numpy as np

from fnpar._trees import PyTree
from fnpar.loop.feeds.batches import count_examples, read_batches
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.sampling import shuffled_batches
from fnpar.step import TrainState


class Feed(Protocol):
    """The batches of a run, from its position on. All processes make the same calls."""

    @property
    def last(self) -> int | None:
        """The step at which the run is to end, if that is known."""

    @property
    def epoch_size(self) -> int | None:
        """The number of examples, unless they come from an iterable."""

    @property
    def batch_size(self) -> int:
        """The examples in a global batch, once one has been taken."""

    def more(self) -> bool:
        """Whether there is another batch to take."""

    def take(self) -> PyTree:
        """The next global batch."""

    def place(self) -> dict[str, Any] | None:
        """What a checkpoint needs, besides the position, to go on after the batch last taken."""

    def conclude(self) -> None:
        """Reports on the data, after its last batch."""

    def close(self) -> None:
        """Stops reading."""


class ShuffledFeed:
    """Random-access data, in the order that the state's seed gives."""

    def __init__(
        self,
        rows: PyTree,
        state: TrainState,
        position: Position,
        *,
        batch_size_per_replica: int,
        steps: int | None,
        epochs: float | None,
    ) -> None:
        self.epoch_size = count_examples(rows)
        self.batch_size = batch_size_per_replica * state.replicas
        self.last = position.last_step(
            steps=steps, epochs=epochs, epoch_size=self.epoch_size, batch_size=self.batch_size
        )
        self._left = self.last - position.step
        seed = np.asarray(state.seed).tolist()
        order = shuffled_batches(
            self.epoch_size, self.batch_size, seed=seed, position=position.examples
        )
        self._batches = read_batches(rows, itertools.islice(order, self._left), state.mesh)

    def more(self) -> bool:
        return self._left > 0

    def take(self) -> PyTree:
        self._left -= 1
        return next(self._batches)

    def place(self) -> None:
        return None

    def conclude(self) -> None:
        pass

    def close(self) -> None:
        self._batches.close()
