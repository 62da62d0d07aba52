"""GPT-2's architecture, annotated for tensor parallelism as in Megatron-LM."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar.models._attention import Cache, require_room
from fnpar.models._dense import AXIS, BATCH, DEVIATION, Dense, normal, param, split_as
from fnpar.models._sizes import require_layers, require_tokens


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


def _normalized(norm: nnx.LayerNorm, x: jax.Array) -> jax.Array:
    whole = jax.tree.map(lambda weights: split_as(weights, None), norm)
    return split_as(whole(x), BATCH, None, None)


def _dropped(x: jax.Array, rate: float, key: jax.Array | None, site: int) -> jax.Array:
    if key is None:
        return x
    kept = jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)


class Block(nnx.Module):
    """Attention and then an MLP. Each splits its first matrix by column and its second by row."""

    def __init__(self, width: int, heads: int, layers: int, dropout: float, rngs: nnx.Rngs) -> None:
        residual = DEVIATION / math.sqrt(2 * layers)
        self.heads, self.dropout = heads, dropout
        self.attention_norm = _layer_norm(width, rngs)
        # An axis of their own keeps a head's queries, keys and values on one device.
        self.attention_in = Dense(normal(rngs, (width, 3, width)), None, None, AXIS)
        self.attention_out = Dense(normal(rngs, (width, width), residual), AXIS, None)
        self.mlp_norm = _layer_norm(width, rngs)
        self.mlp_in = Dense(normal(rngs, (width, 4 * width)), None, AXIS)
        self.mlp_out = Dense(normal(rngs, (4 * width, width), residual), AXIS, None)

    def __call__(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        queries, keys, values = self.before_attention(x)
        scores = jnp.einsum("nqhd,nkhd->nhqk", queries, keys, preferred_element_type=jnp.float32)
        scores /= math.sqrt(queries.shape[-1])
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
        weights = _dropped(weights.astype(values.dtype), self.dropout, key, 0)
        return self.after_attention(x, jnp.einsum("nhqk,nkhd->nqhd", weights, values), key)

    def before_attention(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """The queries, keys and values."""
        parts = self.attention_in(_normalized(self.attention_norm, x))
        return jnp.unstack(parts.reshape(*x.shape[:2], 3, self.heads, -1), axis=2)

    def after_attention(
        self, x: jax.Array, attended: jax.Array, key: jax.Array | None
    ) -> jax.Array:
        x += _dropped(self.attention_out(attended.reshape(x.shape)), self.dropout, key, 1)
        hidden = jax.nn.gelu(self.mlp_in(_normalized(self.mlp_norm, x)), approximate=True)
        return x + _dropped(self.mlp_out(hidden), self.dropout, key, 2)


class Transformer(nnx.Module):
    """`embeddings` are those of the tokens and of the positions."""

    def __init__(
        self, embeddings: Sequence[jax.Array], blocks: list[Block], remat: bool, rngs: nnx.Rngs
    ) -> None:
        # By width, because a vocabulary such as GPT-2's 50,257 divides by nothing useful.
        self.tokens, self.positions = (param(x, None, AXIS) for x in embeddings)
        self.blocks = nnx.List(blocks)
        self.norm = _layer_norm(self.tokens.shape[1], rngs)
        self.dropout, self.remat, self.deterministic = blocks[0].dropout, remat, False
        if self.dropout:
            self.stream = rngs["dropout"].fork()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table, positions = (split_as(x[...], None, AXIS) for x in (self.tokens, self.positions))
        if not (
            jnp.issubdtype(tokens.dtype, jnp.integer)
            and tokens.ndim == 2
            and tokens.shape[1] <= len(positions)
        ):
            raise UsageError(
                f"transformer takes rows of up to {len(positions)} integer tokens, but got "
                f"{tokens.dtype} examples of shape {tokens.shape[1:]}."
            )
        x = jnp.take(table, tokens.astype(jnp.int32), axis=0) + positions[: tokens.shape[1]]
        x = _dropped(split_as(x, BATCH, None, None), self.dropout, self._key(), 0)
        apply = jax.checkpoint(Block.__call__) if self.remat else Block.__call__
        for block in self.blocks:
            x = apply(block, x, self._key())
        x = _normalized(self.norm, x)
        return jnp.einsum("ntd,vd->ntv", x, table, preferred_element_type=jnp.float32)

    @property
    def context(self) -> int:
        return self.positions.shape[0]

    def new_cache(self, rows: int, room: int) -> Cache:
        require_room(self.context, room)
        heads = self.blocks[0].heads
        shape = (len(self.blocks), rows, room, heads, self.tokens.shape[1] // heads)
        return Cache.empty(shape, self.tokens.dtype)

    def extend(self, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """The logits after the last of `tokens`, which follow those in the cache."""
        table, places = self.tokens[...], cache.positions(tokens.shape[1])
        x = jnp.take(table, tokens, axis=0) + jnp.take(self.positions[...], places, axis=0)
        for index, block in enumerate(self.blocks):
            attended, cache = cache.attend(index, *block.before_attention(x))
            x = block.after_attention(x, attended, None)
        x = self.norm(x[:, -1])
        logits = jnp.einsum("nd,vd->nv", x, table, preferred_element_type=jnp.float32)
        return logits, cache.advanced(tokens.shape[1])

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _key(self) -> jax.Array | None:
        return self.stream() if self.dropout and not self.deterministic else None


def transformer(
    *,
    input_shape: Sequence[int],
    classes: int,
    rngs: nnx.Rngs,
    layers: int = 12,
    width: int = 768,
    heads: int = 12,
    dropout: float = 0.0,
    remat: bool = False,
) -> nnx.Module:
    """GPT-2 (Radford et al., 2019), from rows of tokens to the logits of each next token.

    Learned positions, layer normalization before each branch, GELU in its tanh form, and the token
    embedding as the output layer. The defaults are those of the smallest GPT-2. Every layer has its
    own leaves, annotated for a mesh axis "model": `nnx.get_partition_spec` gives `param_specs`.

    Args:
        input_shape: `(context,)`, the length of the longest row.
        classes: The size of the vocabulary.
        rngs: The source of the initial weights, and of dropout.
        layers: The number of blocks, up to 1,024.
        width: The size of each token's vector. The MLPs are four times as wide.
        heads: The number of attention heads, which must divide `width`.
        dropout: The rate on the embeddings, the attention weights and each branch's output.
        remat: Keep only each block's input for the backward pass, and compute the rest again.
    """
    require_tokens("transformer", input_shape)
    require_layers(layers)
    width, heads = positive_int("width", width), positive_int("heads", heads)
    if width % heads:
        raise UsageError(
            f"width {width} does not split over {heads} heads; use a width of "
            f"{width + -width % heads}, or a number of heads that divides it."
        )
    if not 0 <= dropout < 1:
        raise UsageError(f"dropout is {dropout}, but must be at least 0 and less than 1.")
    tokens = normal(rngs, (classes, width))
    positions = normal(rngs, (input_shape[0], width), DEVIATION / 2)
    blocks = [Block(width, heads, layers, dropout, rngs) for _ in range(layers)]
    return Transformer((tokens, positions), blocks, remat, rngs)
