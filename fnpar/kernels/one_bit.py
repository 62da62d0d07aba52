"""CNTK's 1-bit quantizer with error feedback, on the columns of a matrix.

The message for `[rows, columns]` is `uint32[2 + ceil(rows / 32), columns]`: each column's two
float32 levels, low then high, and then its bits, with row `r` at bit `r % 32` of word `r // 32`.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.kernels.choice import KernelChoice


def quantize(
    x: jax.Array, residual: jax.Array, *, kernel: KernelChoice
) -> tuple[jax.Array, jax.Array]:
    """The message for float32 `x + residual`, and the new residual: what the message leaves out.

    A value of zero or more stands for the mean of such values in its column, and any other for the
    mean of the rest.
    """
    return _portable(x, residual)


def decode(message: jax.Array, rows: int) -> jax.Array:
    """The float32 `[..., rows, columns]` that messages stand for."""
    *leading, _, columns = message.shape
    low, high = (lax.bitcast_convert_type(message[..., i, None, :], jnp.float32) for i in (0, 1))
    bits = message[..., 2:, None, :] & _bit_values()
    return jnp.where(bits.reshape(*leading, -1, columns)[..., :rows, :] != 0, high, low)


@jax.jit
def _portable(x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x + residual
    rows, columns = x.shape
    upper = x >= 0
    count = upper.sum(0)
    high = jnp.where(upper, x, 0).sum(0) / jnp.maximum(count, 1)
    low = jnp.where(upper, 0, x).sum(0) / jnp.maximum(rows - count, 1)
    bits = jnp.pad(upper, ((0, -rows % 32), (0, 0))).reshape(-1, 32, columns)
    words = jnp.where(bits, _bit_values(), 0).sum(1, dtype=jnp.uint32)
    levels = lax.bitcast_convert_type(jnp.stack([low, high]).astype(jnp.float32), jnp.uint32)
    return jnp.concatenate([levels, words]), x - jnp.where(upper, high, low).astype(x.dtype)


def _bit_values() -> jax.Array:
    return (jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32))[:, None]
