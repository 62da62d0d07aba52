"""Packs the positions and values that a replica sends into 32-bit words."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.collectives import split_columns
from fnpar.rules._base import ratio


@dataclasses.dataclass(frozen=True)
class Format:
    """For `chunks` rows of `k` rising positions, from 0 to `size`, with a value at each.

    Positions take about `2 + log2(size / k)` bits in Elias and Fano's code: their low bits go as
    they are, and the i-th sets bit `i + high part` of a bitmap. Values are float32, or else a sign
    and a step, of `bits` together, with one more word for each chunk to say what the steps mean.
    """

    chunks: int
    size: int
    k: int
    bits: int | None

    @property
    def words(self) -> int:
        return sum(self._lengths)

    def encode(self, positions: jax.Array, values: jax.Array) -> jax.Array:
        marks = (positions >> self._low) + jnp.arange(self.k, dtype=jnp.int32)
        bitmap = jnp.zeros_like(positions, shape=(self.chunks, self._span))
        bitmap = bitmap.at[self._rows, marks].set(1, unique_indices=True)
        rest = _quantize(values, self.bits) if self.bits else [_as_words(values)]
        pairs = zip([positions, bitmap, *rest], self._fields, strict=True)
        return jnp.concatenate([_pack(x, width) for x, (_, width) in pairs])

    def decode(self, words: jax.Array) -> tuple[jax.Array, jax.Array]:
        pairs = zip(split_columns(words, self._lengths), self._fields, strict=True)
        low, bitmap, *rest = (_unpack(x, width, (self.chunks, n)) for x, (n, width) in pairs)
        ones = jnp.cumsum(bitmap, 1, jnp.int32)
        high = jnp.zeros_like(ones, shape=low.shape)
        high = high.at[self._rows, jnp.where(bitmap, ones - 1, self.k)].set(
            jnp.arange(1, self._span + 1, dtype=jnp.int32) - ones, mode="drop", unique_indices=True
        )
        positions = high << self._low | low.astype(jnp.int32)
        values = _dequantize(*rest) if self.bits else _as_floats(*rest)
        return positions, jnp.where(positions < self.size, values, 0)

    def rounded(self, values: jax.Array) -> jax.Array:
        """What the values at positions below `size` are read back as."""
        return _dequantize(*_quantize(values, self.bits)) if self.bits else values

    @property
    def _low(self) -> int:
        return (self.size // self.k).bit_length() - 1

    @property
    def _span(self) -> int:
        return self.k + (self.size >> self._low)

    @property
    def _rows(self) -> jax.Array:
        return jnp.arange(self.chunks, dtype=jnp.int32)[:, None]

    @property
    def _fields(self) -> list[tuple[int, int]]:
        """How many numbers each field has for a chunk, and of how many bits."""
        values = [(self.k, self.bits), (1, 32)] if self.bits else [(self.k, 32)]
        return [(self.k, self._low), (self._span, 1), *values]

    @property
    def _lengths(self) -> list[int]:
        counts = ((self.chunks * n, width) for n, width in self._fields)
        return [n if width == 32 else -(-n // 32) * width for n, width in counts]


def _quantize(values: jax.Array, bits: int) -> list[jax.Array]:
    """Steps divide the range of a row's magnitudes evenly, and a fitted line gives their meaning.

    As a least-squares fit, the result is nearer to the values than zero is, so that error feedback
    stays stable. With two steps, each stands for the mean of its magnitudes.
    """
    x, is_used, count = jnp.abs(values), values != 0, 1 << (bits - 1)
    shares = ratio(is_used.astype(x.dtype), is_used.sum(1, x.dtype, keepdims=True))

    def mean(terms: jax.Array) -> jax.Array:
        return (shares * terms).sum(1, keepdims=True)

    most = x.max(1, keepdims=True)
    least = jnp.where(is_used, x, most).min(1, keepdims=True)
    steps = jnp.clip(jnp.floor(ratio(x - least, most - least) * count), 0, count - 1)
    centred = steps - mean(steps)
    slope = ratio(mean(centred * (x - mean(x))), mean(centred**2))
    line = _as_words(mean(x) - slope * mean(steps), 16) << 16 | _as_words(slope, 16)
    return [steps.astype(jnp.uint32) << 1 | (values < 0).astype(jnp.uint32), line]


def _dequantize(codes: jax.Array, line: jax.Array) -> jax.Array:
    steps = (codes >> 1).astype(jnp.float32)
    magnitudes = _as_floats(line >> 16 << 16) + _as_floats(line << 16) * steps
    return jnp.where(codes & 1, -magnitudes, magnitudes)


def _as_words(x: jax.Array, width: int = 32) -> jax.Array:
    narrow = x if width == 32 else x.astype(jnp.bfloat16)
    return lax.bitcast_convert_type(narrow, f"uint{width}").astype(jnp.uint32)


def _as_floats(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, jnp.float32)


def _pack(numbers: jax.Array, width: int) -> jax.Array:
    """Each run of 32 numbers becomes `width` words, of which word j has bit j of each."""
    flat = numbers.astype(jnp.uint32).reshape(-1)
    if width == 32:
        return flat
    runs = jnp.pad(flat, (0, -len(flat) % 32)).reshape(-1, 1, 32)
    return ((runs >> _places(width)[:, None] & 1) << _places(32)).sum(2, jnp.uint32).reshape(-1)


def _unpack(words: jax.Array, width: int, shape: tuple[int, int]) -> jax.Array:
    if width == 32:
        return words.reshape(shape)
    count = shape[0] * shape[1]
    runs = words.reshape(-(-count // 32), width, 1)
    flat = ((runs >> _places(32) & 1) << _places(width)[:, None]).sum(1, jnp.uint32).reshape(-1)
    return flat[:count].reshape(shape)


def _places(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.uint32)
