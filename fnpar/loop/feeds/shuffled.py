"""Training on random-access data: one seeded permutation after another, from a position on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from fnpar._trees import PyTree
from fnpar.loop.feeds.batches import count_examples, read_batches
from fnpar.loop.feeds.feed import Feed
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.sources import batch_shapes
from fnpar.step import TrainState

_MOST_LISTED = 1 << 20  # Part of the stored position's meaning.
_COMPUTED_AT_ONCE = 1 << 12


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
        self._left, self._taken, self._size = self.last - position.step, position.in_data, size
        self._rows, self._mesh = rows, state.mesh
        seed = np.asarray(state.seed).tolist()
        self._order = functools.partial(
            shuffled_batches, examples, size, seed=seed, listed=position.listed
        )
        self._batches = self.ahead(self._left)

    def more(self) -> bool:
        return self._left > 0

    def take(self) -> PyTree:
        self._left -= 1
        self._taken += self._size
        return next(self._batches)

    def ahead(self, count: int) -> Generator[PyTree, None, None]:
        """The order goes on beyond the run's end."""
        order = itertools.islice(self._order(position=self._taken), count)
        return read_batches(self._rows, order, self._mesh)

    def close(self) -> None:
        self._batches.close()


def shuffled_batches(
    examples: int, batch_size: int, *, seed: Sequence[int], position: int = 0, listed: bool = False
) -> Iterator[np.ndarray]:
    """Endless batches of example indices, starting after the first `position` of the stream.

    The stream depends on `examples` and `seed` alone, so it is the same for any devices and any
    batch size. A batch may straddle two epochs; no example is dropped. The order of many examples
    is computed as it is needed, unless it is to be `listed` like that of a few.
    """
    runs, left = _runs(examples, seed, position, listed), np.zeros(0, np.int64)
    while True:
        parts, count = [left], len(left)
        while count < batch_size:
            parts.append(next(runs))
            count += len(parts[-1])
        left = np.concatenate(parts) if len(parts) > 1 else left
        yield left[:batch_size]
        left = left[batch_size:]


def _runs(examples: int, seed: Sequence[int], position: int, listed: bool) -> Iterator[np.ndarray]:
    """The stream, in runs of any length."""
    first, offset = divmod(position, examples)
    for epoch in itertools.count(first):
        # NumPy promises the legacy generator's stream for ever, but not Generator's: a run must
        # resume with the same order after an upgrade.
        random = np.random.RandomState([*seed, epoch])
        if listed or examples <= _MOST_LISTED:
            yield random.permutation(examples)[offset:]
        else:
            keys = random.randint(2**63, size=6, dtype=np.uint64)
            for start in range(offset, examples, _COMPUTED_AT_ONCE):
                yield _permuted(
                    np.arange(start, min(start + _COMPUTED_AT_ONCE, examples)), examples, keys
                )
        offset = 0


def _permuted(places: np.ndarray, examples: int, keys: np.ndarray) -> np.ndarray:
    """What a permutation of `range(examples)` has at `places`.

    A Feistel network permutes the smallest square that holds the examples, with a round for each
    key. A result that lies beyond them is permuted again, until it is among them.
    """
    side = math.isqrt(examples - 1) + 1
    values, beyond = places.astype(np.uint64), np.arange(len(places))
    while len(beyond):
        row, column = np.divmod(values[beyond], side)
        for key in keys:
            mixed = (column + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
            row, column = column, (row + (mixed ^ mixed >> 27) % side) % side
        values[beyond] = row * side + column
        beyond = beyond[values[beyond] >= examples]
    return values.astype(np.int64)
