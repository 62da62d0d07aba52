"""Rules that send a few bits a value, and the formats of their messages."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.collectives import Mask
from fnpar.kernels import KernelChoice
from fnpar.kernels import one_bit as one_bit_kernel
from fnpar.rules._base import Rule
from fnpar.rules._columns import Columns
from fnpar.rules._compressed import Reduction
from fnpar.rules._stages import Quantizer


def one_bit(
    *,
    combine: Reduction = "mean",
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Rule:
    """CNTK's 1-bit SGD (Seide et al., 2014): a sign for each value, two floats for each column.

    A column holds one output unit's values: a leaf's last axis numbers them. Each replica sends
    its columns, with its residual added, to the replicas that own them. An owner combines them,
    quantizes again with a residual of its own, and sends the result to all. With columns of R
    values, that is `4 R / (8 + 4 ceil(R / 32))` times fewer bytes than an all-reduce: 30 at 1,024.
    A device with very many replicas combines their values first, and a leaf with far fewer columns
    than there are replicas is sent as it is. So it never sends more than float32 would.
    Devices that split a column agree on its two floats, and each sends them with its own signs.
    Shards of very few rows or columns travel in float32. With "adasum" that takes two exchanges,
    and a split is refused if the other leaves do not make up for them.

    Args:
        combine: How the decoded contributions are combined: by their "mean" or by "adasum".
        min_size: Leaves with fewer values are sent as they are.
        warmup_steps: This many exchanges at the start send everything as it is.
        kernel: As for `fnpar.collectives.adasum`.
        stacked: As for `fnpar.collectives.adasum`. Each layer has its own columns.
    """
    options = {"min_size": min_size, "warmup_steps": warmup_steps}
    return OneBit(combine=combine, kernel=kernel, stacked=stacked, **options).rule(
        "one_bit", uses_kernel=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneBit(Quantizer):
    def encode(
        self, x: jax.Array, residual: jax.Array, columns: Columns
    ) -> tuple[jax.Array, jax.Array]:
        message, residual = one_bit_kernel.quantize(x, residual, kernel=self.kernel)
        if not columns.sharers:
            return message, residual
        total = functools.partial(lax.psum, axis_name=columns.sharers)
        return one_bit_kernel.join(message, residual, columns.rows, total)

    def decode(self, message: jax.Array, rows: int) -> jax.Array:
        return one_bit_kernel.decode(message, rows)

    def largest(self, message: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(message[..., :2, :], jnp.float32)

    def words(self, rows: int) -> int:
        return 2 + -(-rows // 32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EightBit(Quantizer):
    """A row of scales, each a column's largest magnitude over 127, then four values a word."""

    def encode(
        self, x: jax.Array, residual: jax.Array, columns: Columns
    ) -> tuple[jax.Array, jax.Array]:
        x = x + residual
        # By their bits, since a back end's largest float may pass over a NaN.
        largest = lax.bitcast_convert_type(jnp.abs(x), jnp.int32).max(1, keepdims=True)
        largest = lax.pmax(largest, columns.sharers) if columns.sharers else largest
        scale = lax.bitcast_convert_type(largest, jnp.float32) / 127
        codes = jnp.clip(jnp.round(x / jnp.where(scale > 0, scale, 1)), -127, 127)
        unsigned = jnp.pad((codes + 128).astype(jnp.uint32), ((0, 0), (0, -x.shape[1] % 4), (0, 0)))
        a, b, c, d = jnp.split(unsigned, 4, 1)
        words = a | b << 8 | c << 16 | d << 24
        message = jnp.concatenate([lax.bitcast_convert_type(scale, jnp.uint32), words], 1)
        return message, x - codes * scale

    def decode(self, message: jax.Array, rows: int) -> jax.Array:
        scale = lax.bitcast_convert_type(message[..., :1, :], jnp.float32)
        unsigned = jnp.concatenate([message[..., 1:, :] >> n & 255 for n in (0, 8, 16, 24)], -2)
        return (unsigned[..., :rows, :].astype(jnp.float32) - 128) * scale

    def largest(self, message: jax.Array) -> jax.Array:
        return 127 * lax.bitcast_convert_type(message[..., :1, :], jnp.float32)

    def words(self, rows: int) -> int:
        return 1 + -(-rows // 4)
