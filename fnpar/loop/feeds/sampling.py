"""The order of examples: one seeded permutation after another, read from a position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np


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
        while len(left) < batch_size:
            epoch += 1
            left = np.concatenate([left, _permutation(examples, seed, epoch)])
        yield left[:batch_size]
        left = left[batch_size:]


def _permutation(examples: int, seed: Sequence[int], epoch: int) -> np.ndarray:
    # NumPy promises the legacy generator's stream for ever, but not Generator's: a run must
    # resume with the same order after an upgrade.
    return np.random.RandomState([*seed, epoch]).permutation(examples)
