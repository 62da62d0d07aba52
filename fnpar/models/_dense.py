"""What the language models are built from: weights and activations annotated for a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from fnpar.step import restricted

AXIS, STAGE = "model", "stage"
BATCH = PartitionSpec.UNCONSTRAINED
DEVIATION = 0.02


def param(value: jax.Array, *spec: Any, stacked: bool = False) -> nnx.Param:
    """Annotated only: `TrainState.create` does the splitting, so a model needs no mesh.

    A `stacked` value has a leading axis of layers, which `spec` leaves out.
    """
    if stacked:
        return nnx.Param(value, out_sharding=(None, *spec), eager_sharding=False, stacked=True)
    return nnx.Param(value, out_sharding=spec, eager_sharding=False)


def split_as(x: jax.Array, *spec: Any) -> jax.Array:
    """Left alone, XLA splits activations like fully sharded weights instead of gathering those."""
    axes = jax.sharding.get_abstract_mesh().auto_axes
    if not axes:
        return x
    return jax.lax.with_sharding_constraint(x, restricted(PartitionSpec(*spec), axes))


def normal(rngs: nnx.Rngs, shape: Sequence[int], deviation: float = DEVIATION) -> jax.Array:
    return deviation * jax.random.normal(rngs.params(), shape, jnp.float32)


class Dense(nnx.Module):
    """From the kernel's first axis to its others, with `spec` as its annotation.

    A kernel with one axis more than `spec` is a stack of layers, which a scan calls one by one.
    """

    def __init__(self, kernel: jax.Array, *spec: str | None, bias: bool = True) -> None:
        stacked = kernel.ndim > len(spec)
        shape = kernel.shape[:stacked] + kernel.shape[stacked + 1 :]
        self.kernel = param(kernel, *spec, stacked=stacked)
        self.bias = (
            param(jnp.zeros(shape, kernel.dtype), *spec[1:], stacked=stacked) if bias else None
        )
        self.spec = spec

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.tensordot(x, split_as(self.kernel[...], *self.spec), 1)
        y = split_as(y, BATCH, None, *self.spec[1:])
        return y if self.bias is None else y + split_as(self.bias[...], *self.spec[1:])
