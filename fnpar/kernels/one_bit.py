"""CNTK's 1-bit quantizer with error feedback, on the columns of a matrix.

The message for `[rows, columns]` is `uint32[2 + ceil(rows / 32), columns]`: each column's two
float32 levels, low then high, and then its bits, with row `r` at bit `r % 32` of word `r // 32`.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.kernels import library
from fnpar.kernels.choice import KernelChoice, require_known, resolve
from fnpar.kernels.operations import dispatch


def quantize(
    x: jax.Array, residual: jax.Array, *, kernel: KernelChoice
) -> tuple[jax.Array, jax.Array]:
    """The message for float32 `x + residual`, and the new residual: what the message leaves out.

    A value of zero or more stands for the mean of such values in its column, and any other for the
    mean of the rest. Axes before the last two number separate matrices. Only a CPU has a native
    kernel, which writes the new residual over the old; elsewhere every `kernel` is portable.
    """
    if x.ndim < 2 or x.shape != residual.shape or not x.dtype == residual.dtype == jnp.float32:
        raise ValueError(
            f"The values have type {x.dtype}{list(x.shape)} and the residual "
            f"{residual.dtype}{list(residual.shape)}; both must be the same "
            "float32[..., rows, columns]."
        )
    require_known(kernel)
    if jax.default_backend() == "cpu":
        resolve(kernel)  # Refuses "native" without the library.
    native = kernel != "xla" and not isinstance(library.load("cpu"), library.Unavailable)
    return dispatch(_custom_call, ("cpu",) if native else (), _portable, (), (x, residual))


def join(
    message: jax.Array, residual: jax.Array, rows: int, total: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """From what `quantize` made of some rows to what it would have made of them in whole columns.

    Those have `rows` values, beside any zeros that fill a part. `total` adds up over the parts.
    """
    here, own = residual.shape[-2], lax.bitcast_convert_type(message[..., :2, :], jnp.float32)
    words = message[..., 2:, :]
    upper = lax.population_count(words).sum(-2, keepdims=True, dtype=jnp.int32).astype(jnp.float32)
    sums = total(
        jnp.concatenate([own * jnp.concatenate([here - upper, upper], -2), here - upper], -2)
    )
    lower = sums[..., 2:, :]
    levels = sums[..., :2, :] / jnp.maximum(jnp.concatenate([lower, rows - lower], -2), 1)

    def with_levels(levels: jax.Array) -> jax.Array:
        return jnp.concatenate([lax.bitcast_convert_type(levels, jnp.uint32), words], -2)

    return with_levels(levels), residual + decode(with_levels(own - levels), here)


def decode(message: jax.Array, rows: int) -> jax.Array:
    """The float32 `[..., rows, columns]` that messages stand for."""
    *leading, words, columns = message.shape
    low, high = (lax.bitcast_convert_type(message[..., i, None, :], jnp.float32) for i in (0, 1))
    bits = message[..., 2:, None, :] & _bit_values()
    upper = bits.reshape(*leading, 32 * (words - 2), columns)[..., :rows, :] != 0
    return jnp.where(upper, high, low)


def _custom_call(platform: str, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    *leading, rows, columns = x.shape
    results = [
        jax.ShapeDtypeStruct((*leading, 2 + _words(rows), columns), jnp.uint32),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
    ]
    name = library.target(platform, "one_bit")
    call = jax.ffi.ffi_call(name, results, vmap_method="broadcast_all", input_output_aliases={1: 1})
    message, residual = call(x, residual)
    return message, residual


def _portable(x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x + residual
    *leading, rows, columns = x.shape
    upper = x >= 0
    bits = jnp.pad(upper, [*((0, 0) for _ in leading), (0, -rows % 32), (0, 0)])
    bits = bits.reshape(*leading, _words(rows), 32, columns)
    words = jnp.where(bits, _bit_values(), 0).sum(-2, dtype=jnp.uint32)
    count = lax.population_count(words).sum(-2, keepdims=True, dtype=jnp.int32)
    low, high = _mean(jnp.where(upper, 0, x), rows - count), _mean(jnp.where(upper, x, 0), count)
    levels = (lax.bitcast_convert_type(level, jnp.uint32) for level in (low, high))
    return jnp.concatenate([*levels, words], -2), x - jnp.where(upper, high, low)


def _mean(x: jax.Array, count: jax.Array) -> jax.Array:
    return x.sum(-2, keepdims=True) / jnp.maximum(count, 1).astype(x.dtype)


def _words(rows: int) -> int:
    return -(-rows // 32)


def _bit_values() -> jax.Array:
    return (jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32))[:, None]
