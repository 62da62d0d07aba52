"""A Llama from its sizes, or from a trained model's files."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, get_args

from flax import nnx

from fnpar._checks import check_choice, is_number, positive_int
from fnpar._errors import UsageError
from fnpar.models._attention import Implementation
from fnpar.models._llama import files
from fnpar.models._llama.architecture import Architecture
from fnpar.models._llama.network import Llama
from fnpar.models._pretrained import Source, filled
from fnpar.models._sizes import require_layers, require_tokens
from fnpar.step import Schedule

_PADDING = 1024  # Vocabularies are rounded up beyond their tokenizers': Qwen2's by 399.


def llama(
    *,
    weights: str | os.PathLike[str] | None = None,
    input_shape: Sequence[int] | None = None,
    classes: int | None = None,
    rngs: nnx.Rngs | None = None,
    layers: int | None = None,
    width: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    mlp_width: int | None = None,
    tied: bool | None = None,
    rope_theta: float | None = None,
    remat: bool = False,
    attention: Implementation = "auto",
    pipeline_stages: int = 1,
    pipeline_microbatches: int | None = None,
    pipeline_repeats: int = 1,
    load_weights: bool = True,
    defer_weights: bool = False,
) -> nnx.Module:
    """Llama (Touvron et al., 2023), from rows of tokens to the logits of each next token.

    It has rotary positions, RMSNorm, SwiGLU and grouped queries. Give either `weights`, or
    `classes` and any sizes. The layers are stacked along the first axis of each weight in `blocks`,
    and marked so that Adasum takes them one by one. The weights are annotated for a mesh axis
    "model": `nnx.get_partition_spec` gives `param_specs`.

    Pretrained weights are float32 NumPy arrays, so load them outside `jax.jit`. Their config.json
    may have the type llama, mistral or qwen2, biases, one sliding window for all layers, and linear
    or Llama 3's rope scaling. Any other option that changes the logits is refused.

    Args:
        weights: A folder with config.json and safetensors files, or else a Hugging Face name such
            as "HuggingFaceTB/SmolLM2-135M-Instruct". Pickles are never opened.
        input_shape: The data's `(context,)`, which must not exceed a pretrained model's.
        classes: The size of the vocabulary. A pretrained model's must be that, or padded beyond it.
        rngs: The source of the initial weights.
        layers: The number of blocks, up to 1,024; 12 by default.
        width: The size of each token's vector; 768 by default.
        heads: The number of attention heads; 12 by default. Each has an even share of `width`.
        kv_heads: The heads of keys and values, a divisor of `heads`; by default, as many.
        mlp_width: The size of the hidden layers; by default, 8/3 of `width`, rounded up to 64s.
        tied: Whether the token embedding is also the output layer, as it is by default.
        rope_theta: The base of the rotary positions; 10,000 by default.
        remat: Keep only each block's input for the backward pass, and compute the rest again.
        attention: "auto" takes NVIDIA's fused attention, which stores no scores, where cuDNN has
            it: in bfloat16 and float16 on Ampere and later GPUs, for heads of up to 128 values.
            "xla" never does. "cudnn" is "auto", but an error where an NVIDIA GPU would fall back.
        pipeline_stages: Above 1, the layers run in `fnpar.pipeline`, and are annotated for a mesh
            axis "stage" of this size. In a config, `[mesh]` gives this and the next two.
        pipeline_microbatches: The most into which a batch is cut; by default, four for each stage.
        pipeline_repeats: Above 1, the circular schedule with so many laps.
        load_weights: If false, only config.json is read, and the weights are random.
        defer_weights: Leave the weights in their files until `TrainState.create`, which reads each
            device's shards alone. The model cannot be called before that.
    """
    sizes: dict[str, Any] = {"layers": layers, "width": width, "heads": heads, "tied": tied}
    sizes |= {"kv_heads": kv_heads, "mlp_width": mlp_width, "rope_theta": rope_theta}
    sizes = {name: value for name, value in sizes.items() if value is not None}
    check_choice("attention", attention, *get_args(Implementation))
    if input_shape is not None:
        require_tokens("llama", input_shape)
    source = None if weights is None else Source(weights)
    if source is None:
        architecture = _sized(classes, input_shape[0] if input_shape else 2048, **sizes)
    elif sizes:
        raise UsageError(
            f"{source.name} has its sizes in its config.json; remove {', '.join(sizes)}, or "
            "remove weights to start from random ones."
        )
    else:
        architecture = files.from_config(source.config("Llama"))
        vocabulary = architecture.vocabulary
        source.require_context(architecture.context, input_shape)
        source.require_vocabulary(vocabulary, classes, padding=min(_PADDING, vocabulary // 4))

    schedule = None
    if (stages := positive_int("pipeline_stages", pipeline_stages)) > 1:
        count = 4 * stages if pipeline_microbatches is None else pipeline_microbatches
        repeats = positive_int("pipeline_repeats", pipeline_repeats)
        schedule = Schedule(stages, positive_int("pipeline_microbatches", count), repeats)
        schedule.require_layers(architecture.layers)

    build = functools.partial(
        Llama, architecture, remat=remat, attention=attention, schedule=schedule
    )
    if source is None or not load_weights:
        return build(rngs=nnx.Rngs(0) if rngs is None else rngs)
    buffers = r".*rotary_emb\.inv_freq"
    return filled(build, source, files.link, prefix="model.", buffers=buffers, defer=defer_weights)


def _sized(
    classes: int | None,
    context: int,
    *,
    layers: int = 12,
    width: int = 768,
    heads: int = 12,
    kv_heads: int | None = None,
    mlp_width: int | None = None,
    tied: bool = True,
    rope_theta: float = 1e4,
) -> Architecture:
    if classes is None:
        raise UsageError("llama needs either weights, or classes for the size of its vocabulary.")
    width, heads = positive_int("width", width), positive_int("heads", heads)
    kv_heads = heads if kv_heads is None else positive_int("kv_heads", kv_heads)
    require_layers(layers)
    if width % (2 * heads):
        raise UsageError(
            f"width {width} does not split over {heads} heads of an even size; use a width of "
            f"{width + -width % (2 * heads)}, or another number of heads."
        )
    if heads % kv_heads:
        divisors = [n for n in range(1, heads + 1) if heads % n == 0]
        raise UsageError(f"kv_heads is {kv_heads}, but must divide {heads} heads: use {divisors}.")
    if not (is_number(rope_theta) and 1 < rope_theta < math.inf):
        raise UsageError(f"rope_theta is {rope_theta!r}, but must be a number above 1.")
    return Architecture(
        vocabulary=positive_int("classes", classes),
        context=context,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=width // heads,
        mlp_width=positive_int(
            "mlp_width", 64 * -(-width // 24) if mlp_width is None else mlp_width
        ),
        tied=tied,
        rope_theta=float(rope_theta),
    )
