"""Batch normalization over one replica's examples, or over those of all."""

from __future__ import annotations

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from fnpar import collectives
from fnpar._checks import check_choice
from fnpar._errors import UsageError
from fnpar.collectives import is_bound
from fnpar.step import REPLICA_AXES

Scope = Literal["synchronized", "per_replica"]


class BatchNorm(nnx.Module):
    """Batch normalization (Ioffe and Szegedy, 2015) of the last axis.

    Its variables are named as in `nnx.BatchNorm`, and `train()` and `eval()` switch it likewise.
    Statistics are float32 whatever the input, and the output has the input's type.

    Args:
        features: The length of the last axis.
        scope: With "synchronized", inside a step, the mean and the variance are over the examples
            of all replicas, at the cost of two small all-reduces in each direction. The replicas'
            gradients then average to that of the whole batch. With "per_replica", and outside a
            step, they are over the examples at hand.
        momentum: The share of the running statistics that each call keeps.
        epsilon: Added to the variance.
    """

    def __init__(
        self, features: int, *, scope: Scope, momentum: float = 0.9, epsilon: float = 1e-5
    ) -> None:
        check_choice("BatchNorm's scope", scope, *get_args(Scope))
        self.scale = nnx.Param(jnp.ones(features, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(features, jnp.float32))
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(features, jnp.float32))
        self.scope, self.momentum, self.epsilon = scope, momentum, epsilon
        self.use_running_average = False

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalizes `x`.

        Args:
            x: Examples along the first axis and features along the last.
            mask: For each example, whether it is real. Padding is left out of the statistics and
                comes back as zeros.
        """
        if mask is not None and mask.shape != x.shape[:1]:
            raise UsageError(
                f"mask has shape {mask.shape}; give one flag for each of {x.shape[0]} rows."
            )
        real = jnp.ones(x.shape[0], bool) if mask is None else mask.astype(bool)
        real = real.reshape(-1, *[1] * (x.ndim - 1))
        wide = jnp.where(real, x, 0).astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.use_running_average:
            mean, variance = self.mean[...], self.var[...]
        else:
            mean, count = self._average(wide, real)
            variance, _ = self._average(jnp.square(wide - mean), real)
            for running, new in ((self.mean, mean), (self.var, variance)):
                blended = self.momentum * running[...] + (1 - self.momentum) * new
                running[...] = lax.stop_gradient(jnp.where(count > 0, blended, running[...]))
        y = (wide - mean) * lax.rsqrt(variance + self.epsilon) * self.scale[...] + self.bias[...]
        return jnp.where(real, y, 0).astype(x.dtype)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` say, by `use_running_average`, which statistics to normalize with."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _average(self, x: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each feature's mean, and the number of examples behind it."""
        count = real.sum(dtype=x.dtype)
        rows = jnp.where(real, x, 0).reshape(x.shape[0], -1, x.shape[-1]).mean(1)
        mean = rows.sum(0) / jnp.maximum(count, 1)
        if self.scope == "synchronized" and all(map(is_bound, REPLICA_AXES)):
            mean = collectives.mean(mean, REPLICA_AXES, weight=count)
            count = collectives.sum(count, REPLICA_AXES)
        return mean, count
