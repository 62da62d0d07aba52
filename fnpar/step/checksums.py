"""A checksum of an array, computed on the devices that hold it."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def checksum(leaf: jax.Array, *, second: bool = False) -> jax.Array:
    """32 bits that change with any bit of `leaf`, or 32 others. A sharded leaf is not gathered."""
    values = without_key_type(leaf)
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        values = jnp.stack([values.real, values.imag])
    if values.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(values.dtype), 32)
        values = lax.bitcast_convert_type(values, jnp.dtype(getattr(jnp, f"uint{bits}")))
    words = values.astype(jnp.uint32)
    if second:
        words = (words ^ (words >> 15)) * np.uint32(0x9E3779B1)
    for axis in range(words.ndim):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) * 0x01000193 % 2**32)
        words += lax.broadcasted_iota(jnp.uint32, words.shape, axis) * stride
    # MurmurHash3's finalizer: one to one, so a changed word always changes the sum, and mixing
    # well enough that two changes do not cancel.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words.sum(dtype=jnp.uint32)


def without_key_type(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
