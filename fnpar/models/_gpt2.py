"""The transformer with the weights of a trained GPT-2."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from fnpar._errors import UsageError
from fnpar.models import _gpt2_config
from fnpar.models._pretrained import Source, Stored
from fnpar.models._transformer import transformer

_EMBEDDING, _OUTPUT = "wte.weight", "lm_head.weight"
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_THEIR_NAMES = {
    "tokens": _EMBEDDING,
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
    """
    source = Source(weights)
    path, config = source.config()
    sizes: dict[str, Any] = _gpt2_config.sizes(path, config)
    context, vocabulary = sizes.pop("context"), sizes.pop("vocabulary")
    if input_shape is not None and not (len(input_shape) == 1 and input_shape[0] <= context):
        raise UsageError(
            f"{source.name} takes rows of up to {context:,} tokens, but the examples have shape "
            f"{tuple(input_shape)}; use text with a context of {context:,} or less."
        )
    if classes not in (None, vocabulary):
        raise UsageError(
            f"{source.name} has a vocabulary of {vocabulary:,} tokens, but the data has "
            f"{classes:,} classes; encode the text with the model's own tokenizer (in a config, "
            "data.tokenizer)."
        )
    rate = _gpt2_config.dropout(path, config) if dropout is None else dropout
    rngs = nnx.Rngs(0) if rngs is None else rngs

    build = functools.partial(
        transformer, input_shape=(context,), classes=vocabulary, dropout=rate, remat=remat, **sizes
    )
    if load_weights:
        # Unlike `nnx.eval_shape`, this needs no mesh for the annotations.
        model = _filled(jax.eval_shape(lambda: build(rngs=nnx.Rngs(0))), source)
        if rate:
            model.stream = rngs["dropout"].fork()
    else:
        model = build(rngs=rngs)
    model.eval()
    return model


def _filled(shapes: nnx.Module, source: Source) -> Any:
    """A model like `shapes`, with the values of `source`, which must have just its tensors."""
    model = nnx.clone(shapes)
    params = {
        ".".join(_THEIR_NAMES.get(str(part), str(part)) for part in path): param
        for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))
    }
    stored = _by_name(source)
    # Of two tied tensors, a file may have either or both.
    output = stored.pop(_OUTPUT, None)
    if output:
        stored.setdefault(_EMBEDDING, output)
    for names, problem in (
        (params.keys() - stored.keys(), "lack {}, which its config.json calls for"),
        (stored.keys() - params.keys(), "have {}, for which its config.json has no place"),
    ):
        if names:
            listed = min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            raise UsageError(
                f"The weights of {source.name} {problem.format(listed)}; use the files of one "
                "GPT-2 language model."
            )
    for name, param in params.items():
        tensor, shape = stored[name], param.get_value().shape
        # Queries, keys and values lie side by side there, and have an axis of their own here.
        wanted = (*shape[:-2], math.prod(shape[-2:])) if ".c_attn." in name else shape
        if tensor.shape != wanted:
            raise UsageError(
                f"{tensor.name} in {tensor.path} has shape {tensor.shape}, but config.json calls "
                f"for {wanted}; use the config.json that came with the weights."
            )
        param.set_value(tensor.read().reshape(shape))
    if output and not np.array_equal(output.read(), params[_EMBEDDING].get_value()):
        raise UsageError(
            f"{output.name} in {output.path} differs from the token embedding, but fnpar's GPT-2 "
            "uses one matrix for both; use another model."
        )
    return model


def _by_name(source: Source) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for tensor in source.tensors():
        name = tensor.name.removeprefix("transformer.")
        if name in stored:
            raise UsageError(
                f"{name} is there twice, in {stored[name].path} and in {tensor.path}; save the "
                "model again, into an empty folder."
            )
        if not _CAUSAL_MASK.fullmatch(name):
            stored[name] = tensor
    return stored
