"""What a GPT-2's config.json says, and whether our transformer computes that."""

from __future__ import annotations

from typing import Any

from fnpar._errors import UsageError
from fnpar.models._pretrained import Settings, show
from fnpar.models._sizes import MAX_LAYERS

# Our name for each size, its key, the other key that `transformers` takes for it, and its limit.
_SIZES = (
    ("context", "n_positions", "max_position_embeddings", 2**24),
    ("vocabulary", "vocab_size", "vocab_size", 2**24),
    ("layers", "n_layer", "num_hidden_layers", MAX_LAYERS),
    ("width", "n_embd", "hidden_size", 2**20),
    ("heads", "n_head", "num_attention_heads", 2**20),
)
# The options that change the logits, with the values that are implemented. Each may be left out.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "n_inner": (None,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "tie_word_embeddings": (True,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
    "auto_map": (None,),  # The model's own code, which may compute anything.
}
_RATES = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
_KEYS = {*_IMPLEMENTED, *_RATES, *(key for row in _SIZES for key in row[1:3])}


def sizes(config: Settings) -> dict[str, int]:
    """The sizes of the `Transformer` that `config` describes."""
    config.require_spelling(_KEYS)
    config.choice("model_type", "gpt2")
    found = {}
    for name, key, alias, limit in _SIZES:
        value = found[name] = config.integer(
            key if key in config or alias not in config else alias, limit
        )
        if config.get(alias, value) != value:
            raise UsageError(
                f"{config.path} has {key} = {value} and {alias} = {show(config.get(alias))}, which "
                "name the same size; remove the wrong one."
            )
    if found["width"] % found["heads"]:
        raise UsageError(
            f"{config.path} has n_embd = {found['width']}, which does not split over n_head = "
            f"{found['heads']}; use the config.json that came with the weights."
        )
    for key, values in (_IMPLEMENTED | {"n_inner": (None, 4 * found["width"])}).items():
        config.choice(key, *values)
    return found


def dropout(config: Settings) -> float:
    """The rate that `config` gives to all three places."""
    rates = [config.get(key, 0.1) for key in _RATES]
    if any(
        type(rate) not in (int, float) or not 0 <= rate < 1 or rate != rates[0] for rate in rates
    ):
        raise UsageError(
            f"{config.path} has {', '.join(_RATES)} = {show(rates)}, but fnpar's GPT-2 has a "
            "single rate, at least 0 and less than 1; choose it with the argument dropout."
        )
    return rates[0]


def to_config(sizes: dict[str, int], rate: float) -> dict[str, Any]:
    """The inverse of `sizes` and `dropout`."""
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        **{key: sizes[name] for name, key, _, _ in _SIZES},
        **dict.fromkeys(_RATES, float(rate)),
    }
