"""Top-k in NumPy and float64, a tile at a time."""

import itertools

import jax.numpy as jnp
import numpy as np


def largest(x, k):
    """A mask of each row's k largest magnitudes; of equal ones, the first."""
    mask = np.zeros(x.shape, bool)
    np.put_along_axis(mask, np.argsort(-np.abs(x), kind="stable")[:, :k], True, axis=1)
    return mask


def rounded(values, bits):
    """A sign, and the point on a line fitted to the magnitudes, whose two numbers are bfloat16."""
    sizes, count = np.abs(values), 2 ** (bits - 1)
    steps = np.digitize(sizes, np.linspace(sizes.min(), sizes.max(), count + 1)[1:-1])
    line = np.polyfit(steps, sizes, 1) if np.ptp(steps) else np.array([0, sizes.mean()])
    return np.sign(values) * np.polyval(line.astype(jnp.bfloat16).astype(float), steps)


def sent(x, tile, k, bits=None):
    """What one replica sends of the leaf `x`."""
    result = np.zeros(x.shape)
    for corner in itertools.product(*map(range, [0] * x.ndim, x.shape, tile)):
        at = tuple(slice(start, start + side) for start, side in zip(corner, tile, strict=True))
        chosen = largest(x[at].reshape(1, -1), k).reshape(x[at].shape) & (x[at] != 0)
        if chosen.any():
            result[at][chosen] = rounded(x[at][chosen], bits) if bits else x[at][chosen]
    return result
