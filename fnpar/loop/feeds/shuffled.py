"""Training on random-access data: one seeded permutation after another, from a position on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fnpar._trees import PyTree
from fnpar.loop.feeds.batches import count_examples, read_batches
from fnpar.loop.feeds.feed import Feed
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.sources import batch_shapes
from fnpar.step import TrainState


class ShuffledFeed(Feed):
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
        self.epoch_size = examples = count_examples(rows)
        size = batch_size_per_replica * state.replicas
        self.last = position.last_step(
            steps=steps, epochs=epochs, epoch_size=examples, batch_size=size
        )
        self.shapes = batch_shapes(rows, size)
        self._left = self.last - position.step
        seed = np.asarray(state.seed).tolist()
        order = shuffled_batches(examples, size, seed=seed, position=position.in_data)
        self._batches = read_batches(rows, itertools.islice(order, self._left), state.mesh)

    def more(self) -> bool:
        return self._left > 0

    def take(self) -> PyTree:
        self._left -= 1
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()


def shuffled_batches(
    examples: int, batch_size: int, *, seed: Sequence[int], position: int = 0
) -> Iterator[np.ndarray]:
    """Endless batches of example indices, starting after the first `position` of the stream.

    The stream depends on `examples` and `seed` alone, so it is the same for any devices and any
    batch size. A batch may straddle two epochs; no example is dropped.
    """
    epoch, offset = divmod(position, examples)
    left = _permutation(examples, seed, epoch)[offset:]
    while True:
        if (more := -((len(left) - batch_size) // examples)) > 0:
            epochs = range(epoch + 1, epoch + more + 1)
            left = np.concatenate([left, *(_permutation(examples, seed, x) for x in epochs)])
            epoch += more
        yield left[:batch_size]
        left = left[batch_size:]


def _permutation(examples: int, seed: Sequence[int], epoch: int) -> np.ndarray:
    # NumPy promises the legacy generator's stream for ever, but not Generator's: a run must
    # resume with the same order after an upgrade.
    return np.random.RandomState([*seed, epoch]).permutation(examples)
