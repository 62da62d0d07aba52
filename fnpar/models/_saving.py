"""A language model as the config.json and the tensors that `transformers` loads."""

from __future__ import annotations

from typing import Any

import numpy as np
from flax import nnx

from fnpar._errors import UsageError
from fnpar.models import _gpt2, _gpt2_config, _llama
from fnpar.models._pretrained import Source, tensors_of
from fnpar.models._transformer import Transformer
from fnpar.models._tuning import merge_adapters


def require_savable(model: nnx.Module) -> None:
    if type(model) not in (_llama.Llama, Transformer):
        raise UsageError(
            f"transformers has no counterpart of the model, a {type(model).__name__}. Only llama, "
            "gpt2 and transformer can be written for it; leave --format out."
        )


def for_transformers(model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors, in which any adapters are merged."""
    require_savable(model)
    model = merge_adapters(model)
    if isinstance(model, _llama.Llama):
        return _llama.to_config(model.architecture), dict(tensors_of(model, _llama.link))
    vocabulary, width = model.tokens.shape
    sizes = {"vocabulary": vocabulary, "width": width, "context": model.context}
    sizes |= {"layers": len(model.blocks), "heads": model.blocks[0].heads}
    return _gpt2_config.to_config(sizes, model.dropout), dict(tensors_of(model, _gpt2.link))


def from_transformers(source: Source) -> nnx.Module:
    """The model of whichever type its config.json names."""
    kind = source.config("generation").choice("model_type", "llama", "mistral", "qwen2", "gpt2")
    if kind == "gpt2":
        return _gpt2.gpt2(weights=source.name, dropout=0.0)
    return _llama.llama(weights=source.name)
