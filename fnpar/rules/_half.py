"""Sixteen bits a value, by rounding. Too little is lost for a residual to be worth its memory."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.collectives import Axes, Counts, Part, split_columns
from fnpar.rules._compressed import Compressor, Exchanged, Leaves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Half(Compressor):
    dtype: str

    def init(self, part: Part) -> None:
        return None

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        scales = [1.0] * len(leaves) if self.dtype == "bfloat16" else _into_range(leaves, axes)
        narrow = [(x * scale).astype(self.dtype) for x, scale in zip(leaves, scales, strict=True)]
        pairs = zip(self.reduce(narrow, axes, counts), scales, strict=True)
        return [x.astype(jnp.float32) / scale for x, scale in pairs], states


def _into_range(leaves: Leaves, axes: Axes) -> list[Any]:
    """A power of two for each layer, agreed by all, that fits the replicas' sum into float16."""

    def of_layers(x: jax.Array, part: Part) -> jax.Array:
        largest = jnp.abs(x).max(tuple(range(part.stacked, x.ndim)), keepdims=True)
        return lax.pmax(largest, part.within) if part.within else largest

    own = list(map(of_layers, leaves, axes.parts))
    largest = axes.devices.max(axes.local_rows(jnp.concatenate(own, None)).max(0))
    exponents = 14 - (axes.size - 1).bit_length() - jnp.frexp(largest)[1]
    scales = jnp.ldexp(jnp.float32(1), jnp.clip(exponents, -126, 126))
    pairs = zip(split_columns(scales, [x.size for x in own]), own, strict=True)
    return [scale.reshape(x.shape) for scale, x in pairs]
