"""Continuing a row of tokens with a language model."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from numpy.typing import ArrayLike

from fnpar._checks import is_number, positive_int, whole_number
from fnpar._errors import UsageError
from fnpar.models._attention import require_room


def generate(
    model: nnx.Module,
    prompt: ArrayLike,
    *,
    max_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: Collection[int] = (),
) -> Iterator[int]:
    """The tokens that follow `prompt`, one at a time, computed with a cache of keys and values.

    Args:
        model: A `llama`, `gpt2` or `transformer`, with or without adapters.
        prompt: One row of at least one token.
        max_tokens: The most tokens to give.
        temperature: 0 takes the likeliest token. Above that, tokens are drawn from the softmax of
            the logits divided by it.
        top_p: Draw among the fewest tokens whose probabilities add up to this or more.
        seed: Decides the draws.
        stop: Tokens that end the text. They are not given.
    """
    row = np.asarray(prompt)
    if row.ndim != 1 or not row.size or row.dtype.kind not in "iu" or row.min() < 0:
        raise UsageError(
            f"The prompt must be a row of one token or more, but is {row.dtype}{list(row.shape)}."
        )
    if not (is_number(temperature) and 0 <= temperature < math.inf):
        raise UsageError(f"The temperature is {temperature!r}, but must be a number from 0 up.")
    if not (is_number(top_p) and 0 < top_p <= 1):
        raise UsageError(f"top_p is {top_p!r}, but must be above 0 and at most 1.")
    if not hasattr(model, "new_cache"):
        raise UsageError(f"{type(model).__name__} has no cache; give a llama, gpt2 or transformer.")
    # The last token is never fed back.
    cache = model.new_cache(1, len(row) + positive_int("max_tokens", max_tokens) - 1)
    random = np.random.default_rng(whole_number("seed", seed))

    def continued(model: Any, tokens: np.ndarray, cache: Any) -> Iterator[int]:
        for _ in range(max_tokens):
            logits, cache = _extend(model, tokens[None].astype(np.int32), cache)
            logits = np.asarray(logits, np.float64)[0]
            if tokens.max() >= len(logits):
                raise UsageError(
                    f"The prompt has the token {tokens.max():,}, but the model knows only "
                    f"{len(logits):,}; use the model's own tokenizer."
                )
            if not np.isfinite(logits.max()):
                raise UsageError("The model's logits are not finite; use an earlier checkpoint.")
            token = draw(logits, temperature, top_p, random)
            if token in stop:
                return
            yield token
            tokens = np.array([token])

    return continued(jax.device_put(model), row, cache)


def draw(logits: np.ndarray, temperature: float, top_p: float, random: np.random.Generator) -> int:
    if not temperature:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        chances = np.exp((logits - logits.max()) / temperature)
    if top_p < 1:
        order = np.argsort(-chances, kind="stable")
        before = np.cumsum(chances[order]) - chances[order]
        chances[order[before >= top_p * chances.sum()]] = 0
    return int(random.choice(len(chances), p=chances / chances.sum()))


class Uncached(nnx.Module):
    """Lets `generate` run any causal model of `context` tokens, over the whole row each time."""

    def __init__(self, model: Any, context: int) -> None:
        self.model, self.context = model, context

    def new_cache(self, rows: int, room: int) -> tuple[jax.Array, jax.Array]:
        require_room(self.context, room)
        return jnp.zeros((rows, self.context), jnp.int32), jnp.int32(0)

    def extend(
        self, tokens: jax.Array, cache: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, Any]:
        row = lax.dynamic_update_slice(cache[0], tokens, (0, cache[1]))
        length = cache[1] + tokens.shape[1]
        return self.model(row)[:, length - 1], (row, length)


@functools.partial(jax.jit, donate_argnums=2)
def _extend(model: Any, tokens: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
    return model.extend(tokens, cache)
