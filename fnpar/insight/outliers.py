"""Which replicas' gradients are persistently unlike the others', in size or in direction."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar.insight.averages import Average
from fnpar.rules import ratio

FEWEST_REPLICAS = 3
"""Of two that differ, either could be the odd one."""

_DECAY = 0.95
_LEAST_MASS = 5.0  # Six measurements in a row.
# Sizes are natural logarithms. One wild gradient must not count for more than a few odd ones.
_LARGEST_SIZE_SCORE = 3.0
# A replica is named when a mean score exceeds the typical one by a margin that matters, for size
# and for direction, and by so many standard errors that chance does not explain it.
_MARGINS = (0.5, 0.2)
_STANDARD_ERRORS = 6.5
# Huge gradients can wreck a model in ten steps, and then all replicas' gradients look alike. So
# one of this size, which is also this many times the typical score, is followed up at once...
_ALARMING_SIZE, _ALARMING_FACTOR = 2.5, 6.0
# ...and a replica stays named for this many measurements after it last stood out.
_MEMORY = 64


class Scores(NamedTuple):
    averages: Average
    """By the scores and their squares, by size and direction, and by replica."""
    named: jax.Array
    """The measurements for which each replica stays named; -1 if it is not judged."""

    @classmethod
    def empty(cls, replicas: int) -> Scores:
        return cls(Average.empty(2, 2, replicas), jnp.full(replicas, -1, jnp.int32))


def judge(
    scores: Scores, weights: jax.Array, norms: jax.Array, cosines: jax.Array
) -> tuple[Scores, jax.Array]:
    """`scores` after one more measurement, and whether the next should follow at once.

    Args:
        weights: Each replica's count of examples.
        norms: Those of the gradients.
        cosines: Of each gradient with the sum of the others' unit vectors, in which the replica
            has no share of its own, and no large gradient drowns the rest.
    """
    active = weights > 0
    valid = active & (active.sum() >= FEWEST_REPLICAS)
    size, direction = _deviations(weights, norms, cosines)
    new = jnp.stack([jnp.minimum(jnp.abs(size), _LARGEST_SIZE_SCORE), direction])
    averages = scores.averages.after(jnp.stack([new, new**2]), valid, _DECAY)

    (means, squares), mass = averages.mean, averages.mass[0, 0]
    typical, variance = _median(jnp.stack([means, squares - means**2]), valid)
    error = jnp.sqrt(ratio(jnp.maximum(variance, 0), mass))
    limit = jnp.maximum(jnp.array(_MARGINS)[:, None], _STANDARD_ERRORS * error)
    judged = mass >= _LEAST_MASS
    stands_out = valid & judged & (means - typical > limit).any(0)
    fading = jnp.maximum(scores.named - 1, jnp.where(judged, 0, -1))
    named = jnp.where(stands_out, _MEMORY, fading).astype(jnp.int32)

    is_alarming = size > jnp.maximum(_ALARMING_SIZE, _ALARMING_FACTOR * typical[0])
    return Scores(averages, named), (valid & is_alarming & (named <= 0)).any()


def _deviations(
    weights: jax.Array, norms: jax.Array, cosines: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How much longer each gradient is than the median, and how much less aligned."""
    active = weights > 0
    sizes = jnp.log(jnp.clip(jnp.where(jnp.isnan(norms), jnp.inf, norms), 1e-30, 1e30))
    weight, size, cosine = _median(jnp.stack([weights, sizes, cosines]), active)
    # A mean over fewer examples is noisier: longer, and less aligned, by up to this factor.
    noisier = jnp.sqrt(jnp.where(active, ratio(weight, weights), 1))
    allowed = jnp.log(noisier)
    explained = jnp.clip(sizes - size, jnp.minimum(allowed, 0), jnp.maximum(allowed, 0))
    expected = jnp.minimum(cosine, cosine / jnp.maximum(noisier, 1))
    return sizes - size - explained, expected - cosines


def _median(values: jax.Array, among: jax.Array) -> jax.Array:
    """Along the last axis, which stays."""
    ordered, count = jnp.sort(jnp.where(among, values, jnp.inf)), among.sum()
    return ordered[..., jnp.stack([(count - 1) // 2, count // 2])].mean(-1, keepdims=True)
