"""A Llama as `transformers` describes it: the keys of config.json, and the names of the tensors."""

from __future__ import annotations

from typing import Any

from fnpar._errors import UsageError
from fnpar.models._llama.architecture import Architecture, Stretch
from fnpar.models._pretrained import Link, Settings, show
from fnpar.models._sizes import MAX_LAYERS

_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}
# Our name for each size, its key, and its limit.
_SIZES = (
    ("vocabulary", "vocab_size", 2**24),
    ("context", "max_position_embeddings", 2**24),
    ("layers", "num_hidden_layers", MAX_LAYERS),
    ("width", "hidden_size", 2**20),
    ("heads", "num_attention_heads", 2**20),
    ("mlp_width", "intermediate_size", 2**22),
)
# The options that change the logits, with the values that are implemented. Each may be left out.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0, None),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "quantization_config": (None,),
    "auto_map": (None,),  # The model's own code, which may compute anything.
}
# What `transformers` assumes for a key that is missing, where the types differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 2**15, "num_key_value_heads": 32, "sliding_window": 4096},
}
_OTHER_KEYS = """model_type num_key_value_heads head_dim tie_word_embeddings rms_norm_eps rope_theta
    rope_scaling rope_parameters attention_bias mlp_bias sliding_window use_sliding_window
    max_window_layers layer_types""".split()  # noqa: SIM905
_ATTENTION, _MLP = ("query", "key", "value", "attention_out"), ("gate", "mlp_in", "mlp_out")
_THEIR_NAMES = {
    "tokens": "model.embed_tokens.weight",
    "blocks": "model.layers.{}",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "mlp_in": "mlp.up_proj",
    "mlp_out": "mlp.down_proj",
    "norm": "model.norm",
    "output": "lm_head.weight",
    "kernel": "weight",
    "scale": "weight",
}


def link(path: tuple[Any, ...], shape: tuple[int, ...]) -> Link:
    name = ".".join(_THEIR_NAMES.get(part, part) for part in path)
    stacked, transposed = path[0] == "blocks", path[-1] == "kernel"
    each = shape[stacked:][:: -1 if transposed else 1]
    return Link(name, each, layers=shape[0] if stacked else None, transposed=transposed)


def from_config(config: Settings) -> Architecture:
    """What `transformers` would build. An option that we would not reproduce is refused."""
    config.require_spelling({*_IMPLEMENTED, *_OTHER_KEYS, *(key for _, key, _ in _SIZES)})
    kind = config.choice("model_type", *_CLASSES)
    config = config.with_defaults(_DEFAULTS[kind])
    for key, values in _IMPLEMENTED.items():
        config.choice(key, *values)
    sizes = {name: config.integer(key, limit) for name, key, limit in _SIZES}
    heads = sizes["heads"]
    kv_heads = config.integer("num_key_value_heads", heads, default=heads)
    head_size = config.integer("head_dim", 2**16, default=sizes["width"] // heads)
    if heads % kv_heads or head_size % 2:
        raise UsageError(
            f"{config.path} has {heads} attention heads of size {head_size} and {kv_heads} "
            "key-value heads, but the size must be even, and the last number must divide the "
            "first; use the config.json that came with the weights."
        )
    biased: tuple[str, ...] = _ATTENTION[:3] if kind == "qwen2" else ()
    if kind == "llama":
        biased += _ATTENTION * config.choice("attention_bias", False, True)
        biased += _MLP * config.choice("mlp_bias", False, True)
    rope = config.table("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return Architecture(
        **sizes,
        kv_heads=kv_heads,
        head_size=head_size,
        tied=config.choice("tie_word_embeddings", False, True),
        rope_theta=rope.number("rope_theta", default=config.number("rope_theta", default=1e4)),
        epsilon=config.number("rms_norm_eps", default=1e-6),
        stretch=_stretch(rope, config, sizes["context"]),
        window=_window(config, kind, sizes["layers"]),
        biased=biased,
        model_type=kind,
    )


def to_config(sizes: Architecture) -> dict[str, Any]:
    """With the keys that both version 4 and version 5 of `transformers` read."""
    config = {
        "architectures": [f"{_CLASSES[sizes.model_type]}ForCausalLM"],
        "model_type": sizes.model_type,
        **{key: getattr(sizes, name) for name, key, _ in _SIZES},
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.epsilon,
        "tie_word_embeddings": sizes.tied,
        "rope_theta": sizes.rope_theta,
    }
    if sizes.stretch:
        given = {key: value for key, value in sizes.stretch._asdict().items() if value is not None}
        config["rope_scaling"] = {"rope_type": "llama3" if len(given) > 1 else "linear", **given}
    if sizes.model_type == "llama":
        return config | {
            "attention_bias": "key" in sizes.biased,
            "mlp_bias": "gate" in sizes.biased,
        }
    if sizes.model_type == "qwen2":
        config |= {"use_sliding_window": bool(sizes.window), "max_window_layers": 0}
    return config | {"sliding_window": sizes.window}


def _stretch(rope: Settings, config: Settings, context: int) -> Stretch | None:
    rope.choice("partial_rotary_factor", 1, None)
    for key in ("full_attention", "sliding_attention"):  # Settings for each kind of layer.
        rope.choice(key, None)
    kind = rope.choice(
        "rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3"
    )
    if kind != "llama3":
        return Stretch(rope.number("factor")) if kind == "linear" else None
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise UsageError(
            f"{rope.path} has high_freq_factor = {high}, which must exceed low_freq_factor = "
            f"{low}; use the config.json that came with the weights."
        )
    key = "original_max_position_embeddings"
    original = config.integer(key, 2**24, default=rope.integer(key, 2**24, default=context))
    return Stretch(rope.number("factor"), low, high, original)


def _window(config: Settings, kind: str, layers: int) -> int | None:
    """How many tokens each one sees, if not all. A scan needs that to be alike in all layers."""
    allowed = kind == "mistral" or (kind == "qwen2" and config.get("use_sliding_window"))
    if not allowed or config.get("sliding_window") is None:
        config.choice("layer_types", None, ["full_attention"] * layers)
        return None
    key, full = "layer_types", 0
    if kind == "qwen2" and config.get(key) is None:
        key = "max_window_layers"
        full = config.integer(key, 2**24, default=28, least=0)
    kinds = ["full_attention" if i < full else "sliding_attention" for i in range(layers)]
    kinds = config.get("layer_types") or kinds
    if kinds not in (["full_attention"] * layers, ["sliding_attention"] * layers):
        raise UsageError(
            f"{config.path} has {key} = {show(config.get(key, full))}, which gives only some "
            "layers a sliding window, but those of fnpar's Llama are all alike; use another model."
        )
    return config.integer("sliding_window", 2**24) if "sliding_attention" in kinds else None
