"""Llama's layers, which are stacked and run by a scan or a pipeline."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from fnpar._errors import UsageError
from fnpar.models._attention import Cache, Implementation, attend, is_fusable
from fnpar.models._dense import AXIS, BATCH, DEVIATION, STAGE, Dense, normal, param, split_as
from fnpar.models._llama.architecture import Architecture
from fnpar.step import Schedule, pipeline

Turns = tuple[jax.Array, jax.Array]
"""The cosines and sines of the rotary angles, as `[length, 1, head_size / 2]`."""


class RMSNorm(nnx.Module):
    def __init__(self, shape: tuple[int, ...], epsilon: float) -> None:
        self.scale = param(jnp.ones(shape, jnp.float32), None, stacked=len(shape) > 1)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return split_as((wide * split_as(self.scale[...], None)).astype(x.dtype), BATCH, None, None)


class Blocks(nnx.Module):
    """All layers, along the leading axis of each weight. The methods are for one slice of it."""

    def __init__(self, sizes: Architecture, rngs: nnx.Rngs) -> None:
        layers, width, self.head_size = sizes.layers, sizes.width, sizes.head_size

        def widening(name: str, outputs: int) -> Dense:
            kernel = normal(rngs, (layers, width, outputs))
            return Dense(kernel, None, AXIS, bias=name in sizes.biased)

        def narrowing(name: str, inputs: int) -> Dense:
            kernel = normal(rngs, (layers, inputs, width), DEVIATION / math.sqrt(2 * layers))
            return Dense(kernel, AXIS, None, bias=name in sizes.biased)

        self.attention_norm = RMSNorm((layers, width), sizes.epsilon)
        self.query = widening("query", sizes.heads * sizes.head_size)
        self.key = widening("key", sizes.kv_heads * sizes.head_size)
        self.value = widening("value", sizes.kv_heads * sizes.head_size)
        self.attention_out = narrowing("attention_out", sizes.heads * sizes.head_size)
        self.mlp_norm = RMSNorm((layers, width), sizes.epsilon)
        self.gate = widening("gate", sizes.mlp_width)
        self.mlp_in = widening("mlp_in", sizes.mlp_width)
        self.mlp_out = narrowing("mlp_out", sizes.mlp_width)

    def before_attention(self, x: jax.Array, turns: Turns) -> tuple[jax.Array, ...]:
        """The queries, keys and values."""
        x = self.attention_norm(x)
        queries, keys, values = (
            y.reshape(*y.shape[:2], y.shape[2] // self.head_size, self.head_size).astype(x.dtype)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        return _rotated(queries, turns), _rotated(keys, turns), values

    def after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """The layer's output."""
        y = x + self.attention_out(lax.collapse(attended, 2))
        normalized = self.mlp_norm(y)
        y += self.mlp_out(jax.nn.silu(self.gate(normalized)) * self.mlp_in(normalized))
        return y.astype(x.dtype)


class Llama(nnx.Module):
    def __init__(
        self,
        sizes: Architecture,
        *,
        remat: bool,
        attention: Implementation,
        schedule: Schedule | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.architecture, self.remat, self.attention = sizes, remat, attention
        # Split by token, the logits need no exchange. Real vocabularies are padded to allow that.
        self.table_spec: tuple[Any, Any] = (None, AXIS) if sizes.vocabulary % 64 else (AXIS, None)
        if schedule and sizes.vocabulary % math.lcm(64, 16 * schedule.stages) == 0:
            self.table_spec = (STAGE, AXIS), None  # Or every stage would compute all logits.
        shape = (sizes.vocabulary, sizes.width)
        self.tokens = param(normal(rngs, shape), *self.table_spec)
        self.blocks = Blocks(sizes, rngs)
        self.schedule = schedule
        for weight in nnx.to_flat_state(nnx.state(self.blocks)).leaves if schedule else ():
            weight.set_metadata(out_sharding=(STAGE, *weight.out_sharding[1:]))
        self.norm = RMSNorm((sizes.width,), sizes.epsilon)
        self.output = None if sizes.tied else param(normal(rngs, shape), *self.table_spec)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self._embedded(tokens)
        layer = self.layer(x.shape[1])
        if self.schedule and isinstance(rows := x.shape[0], int) and rows:
            count = max(n for n in range(1, self.schedule.microbatches + 1) if rows % n == 0)
            x = pipeline(layer, self.blocks, x, count, STAGE, repeats=self.schedule.repeats)
        else:
            x, _ = lax.scan(lambda x, block: (layer(block, x), None), x, self.blocks)
        return self._logits(x)

    def layer(self, length: int) -> Callable[[Blocks, jax.Array], jax.Array]:
        """For rows of `length`: from one slice of `blocks` and its input to its output."""
        turns = self._turns(jnp.arange(length))
        mix = functools.partial(
            attend, window=self.architecture.window, implementation=self.attention
        )

        def apply(block: Blocks, x: jax.Array) -> jax.Array:
            return block.after_attention(x, mix(*block.before_attention(x, turns)))

        # In a scan, XLA cannot merge the second computation with the first.
        return jax.checkpoint(apply, prevent_cse=False) if self.remat else apply

    @property
    def context(self) -> int:
        return self.architecture.context

    def new_cache(self, rows: int, room: int) -> Cache:
        sizes = self.architecture
        shape = (sizes.layers, rows, room, sizes.kv_heads, sizes.head_size)
        return Cache.empty(shape, self.tokens.dtype)

    def extend(self, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """The logits after the last of `tokens`, which follow those in the cache."""
        turns = self._turns(cache.positions(tokens.shape[1]))

        def apply(
            carry: tuple[jax.Array, Cache], layer: tuple[jax.Array, Blocks]
        ) -> tuple[tuple[jax.Array, Cache], None]:
            (x, cache), (index, block) = carry, layer
            parts = block.before_attention(x, turns)
            attended, cache = cache.attend(index, *parts, window=self.architecture.window)
            return (block.after_attention(x, attended), cache), None

        layers = jnp.arange(self.architecture.layers), self.blocks
        (x, cache), _ = lax.scan(apply, (self._embedded(tokens), cache), layers)
        return self._logits(x[:, -1:])[:, 0], cache.advanced(tokens.shape[1])

    def _embedded(self, tokens: jax.Array) -> jax.Array:
        tokens = jnp.asarray(tokens)
        if not (jnp.issubdtype(tokens.dtype, jnp.integer) and tokens.ndim == 2):
            raise UsageError(
                f"llama takes rows of integer tokens, but got {tokens.dtype} examples of shape "
                f"{tokens.shape[1:]}."
            )
        table = split_as(self.tokens[...], *self.table_spec)
        return split_as(jnp.take(table, tokens.astype(jnp.int32), axis=0), BATCH, None, None)

    def _logits(self, x: jax.Array) -> jax.Array:
        table = (self.tokens if self.output is None else self.output)[...]
        table = split_as(table, *self.table_spec)
        return jnp.einsum("ntd,vd->ntv", self.norm(x), table, preferred_element_type=jnp.float32)

    def _turns(self, positions: jax.Array) -> Turns:
        angles = positions.astype(jnp.float32)[:, None, None] * self.architecture.frequencies()
        return jnp.cos(angles), jnp.sin(angles)


def _rotated(x: jax.Array, turns: Turns) -> jax.Array:
    """Value `i` of a head pairs with value `i + head_size / 2`, as in Hugging Face's files."""
    (cos, sin), (first, second) = turns, jnp.split(x, 2, axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def fuses_attention(model: nnx.Module, dtype: Any) -> bool:
    """Whether any of `model` would use cuDNN's attention on a recent GPU, computing in `dtype`."""
    return any(
        isinstance(x, Llama)
        and x.attention != "xla"
        and is_fusable(dtype, x.architecture.head_size)
        for _, x in nnx.iter_modules(model)
    )
