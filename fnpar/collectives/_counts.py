"""The replicas' weights on their way up Adasum's tree.

The kernels call them counts, since their weights are the factors of the rows in a result. Every
device knows all counts, so it works out those of the rows that it is dealt without asking.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError
from fnpar.collectives._schedule import Reduction, Stage

Counts = jax.Array | None
"""A float32 for each row, or None if all rows count alike."""


def as_counts(name: str, weights: Any, shape: tuple[int, ...]) -> jax.Array:
    counts = jnp.asarray(weights, jnp.float32)
    if counts.shape != shape:
        raise UsageError(
            f"{name} has shape {counts.shape}, but must have {shape}: one count of examples "
            "for each replica, such as mask.sum()."
        )
    return lax.stop_gradient(counts)


def member_factors(counts: jax.Array, group_size: int) -> jax.Array:
    """What to scale each replica by, so that a group's plain mean is its weighted mean.

    That is 0 for a replica without examples, and NaN for a count that is negative or not finite.
    """
    groups = counts.reshape(-1, group_size)
    means = groups.mean(1, keepdims=True)
    # A back end's quotient of two equal numbers need not be exactly 1.
    factors = jnp.where(groups == means, 1, groups / jnp.where(means > 0, means, 1)).reshape(-1)
    is_count = jnp.isfinite(counts) & (counts > 0)
    return jnp.where(counts == 0, 0, jnp.where(is_count, factors, jnp.nan))


def scale(x: jax.Array, factor: jax.Array) -> jax.Array:
    """`factor * x` in the dtype of `x`; exactly zero, NaNs too, for a factor of zero."""
    return jnp.where(factor == 0, 0, x * factor).astype(x.dtype)


def carried(counts: jax.Array, reduction: Reduction) -> jax.Array:
    """Along the last axis: a mean weighs as much as its rows together, an Adasum as the most."""
    *others, rows = counts.shape
    filled = jnp.pad(counts, [(0, 0)] * len(others) + [(0, -rows % reduction.rows)])
    runs = filled.reshape(*others, -1, reduction.rows)
    return runs.sum(-1) if reduction.kind == "mean" else runs.max(-1)


def by_stage(counts: jax.Array, stages: Sequence[Stage], device: jax.Array) -> list[Counts]:
    """The counts of the rows that `device` reduces in each stage, from those of all replicas."""
    teams = math.prod(stage.devices for stage in stages)
    found: list[Counts] = []
    for stage in stages:
        teams, device = teams // stage.devices, device // stage.devices
        counts = counts.reshape(teams, -1)
        found.append(counts[device])
        counts = functools.reduce(carried, stage.reductions, counts)
    return found
