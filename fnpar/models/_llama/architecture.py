"""The settings that decide what a Llama computes."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np


class Stretch(NamedTuple):
    """Slower rotations for a longer context, under the names that config.json has for them.

    With `factor` alone, all are slowed by it. Llama 3 slows only those that turn fewer than
    `low_freq_factor` times over the original context, keeps those that turn more than
    `high_freq_factor` times, and blends in between.
    """

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: float | None = None


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    tied: bool
    rope_theta: float
    epsilon: float = 1e-5
    stretch: Stretch | None = None
    window: int | None = None
    biased: tuple[str, ...] = ()
    """The dense layers that have a bias."""
    model_type: str = "llama"

    def frequencies(self) -> np.ndarray:
        """The angle by which each pair of a head's values turns from one token to the next."""
        # Rounded as `transformers` does: a long context multiplies the last bit many times.
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
        speeds = 1 / np.power(self.rope_theta, exponents, dtype=np.float64).astype(np.float32)
        if self.stretch is None:
            return speeds
        factor, low, high, context = self.stretch
        if low is None or high is None or context is None:
            return speeds / factor
        kept = np.clip((speeds * (context / (2 * np.pi)) - low) / (high - low), 0, 1)
        return (1 - kept) * speeds / factor + kept * speeds
