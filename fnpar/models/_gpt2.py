"""The transformer with the weights of a trained GPT-2."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

from flax import nnx

from fnpar.models import _gpt2_config
from fnpar.models._pretrained import Link, Source, filled
from fnpar.models._transformer import transformer

_PREFIX, _CAUSAL_MASK = "transformer.", r"h\.\d+\.attn\.(masked_)?bias"
_THEIR_NAMES = {
    "tokens": "wte.weight",
    "positions": "wpe.weight",
    "blocks": "h",
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
    "norm": "ln_f",
    "kernel": "weight",
    "scale": "weight",
}


def gpt2(
    *,
    weights: str | os.PathLike[str],
    input_shape: Sequence[int] | None = None,
    classes: int | None = None,
    rngs: nnx.Rngs | None = None,
    dropout: float | None = None,
    remat: bool = False,
    load_weights: bool = True,
    defer_weights: bool = False,
) -> nnx.Module:
    """A `transformer` with pretrained weights, from rows of tokens to each next token's logits.

    The model is in evaluation mode; `train()` turns dropout on. Its weights are float32 NumPy
    arrays, so that `TrainState.create` sends each device only its shards. Call this outside
    `jax.jit`, which would make them constants of the program.

    The model may have up to 1,024 layers, and its JSON files up to 1 MiB. If its config has
    dropout rates that differ, you must give `dropout`.

    Args:
        weights: A folder with config.json and safetensors files, or else a Hugging Face name such
            as "distilbert/distilgpt2". Pickles are never opened.
        input_shape: The data's `(context,)`, which is checked against the model's. All the
            positions are kept, however short the rows.
        classes: The size of the data's vocabulary, which is checked against the model's.
        rngs: The source of dropout.
        dropout: The rate while training; by default, that of config.json.
        remat: Keep only each block's input for the backward pass, and compute the rest again.
        load_weights: If false, only config.json is read, and the weights are random.
        defer_weights: Leave the weights in their files until `TrainState.create`, which reads each
            device's shards alone. The model cannot be called before that.
    """
    source = Source(weights)
    config = source.config("GPT-2")
    sizes: dict[str, Any] = _gpt2_config.sizes(config)
    context, vocabulary = sizes.pop("context"), sizes.pop("vocabulary")
    source.require_context(context, input_shape)
    source.require_vocabulary(vocabulary, classes)
    rate = _gpt2_config.dropout(config) if dropout is None else dropout
    rngs = nnx.Rngs(0) if rngs is None else rngs

    build = functools.partial(
        transformer, input_shape=(context,), classes=vocabulary, dropout=rate, remat=remat, **sizes
    )
    if load_weights:
        model = filled(
            build, source, link, prefix=_PREFIX, buffers=_CAUSAL_MASK, defer=defer_weights
        )
        if rate:
            model.stream = rngs["dropout"].fork()
    else:
        model = build(rngs=rngs)
    model.eval()
    return model


def link(path: tuple[Any, ...], shape: tuple[int, ...]) -> Link:
    name = _PREFIX + ".".join(_THEIR_NAMES.get(str(part), str(part)) for part in path)
    # Queries, keys and values lie side by side there, and have an axis of their own here.
    return Link(name, (*shape[:-2], math.prod(shape[-2:])) if ".c_attn." in name else shape)
