"""Which examples are held out."""

from __future__ import annotations

import numpy as np

from fnpar._errors import UsageError


def check_fraction(fraction: float) -> None:
    if not 0 < fraction < 1:
        raise UsageError(f"validation_fraction is {fraction}, but must be between 0 and 1.")


def draws(places: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's outputs at those places. NumPy's generators may change between versions."""
    x = (places.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + np.uint64(seed)
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def split(count: int, fraction: float, seed: int, source: object) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and the rows to hold out, both ascending and neither empty.

    Row i takes draw number i, and the lowest draws are held out.
    """
    check_fraction(fraction)
    if not 0 <= seed < 2**64:
        raise UsageError(f"split_seed is {seed}, but must be 0 or more, and below 2**64.")
    if count < 2:
        raise UsageError(
            f"{source} has {count} example{'s' * (count != 1)}, but needs one to train on and one "
            "to hold out."
        )
    drawn = draws(np.arange(count), seed)
    size = min(max(int(count * fraction + 0.5), 1), count - 1)
    held = drawn < np.partition(drawn, size)[size]  # No two draws are equal.
    return np.flatnonzero(~held), np.flatnonzero(held)
