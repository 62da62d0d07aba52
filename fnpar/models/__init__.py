"""Flax NNX models. Each factory takes an example's shape and the number of classes.

The functions whose first argument is a `model` are no factories: they adapt one, or run it.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.models._batch_norm import BatchNorm
from fnpar.models._dlrm import dlrm
from fnpar.models._embeddings import with_embeddings
from fnpar.models._generation import Uncached, generate
from fnpar.models._gpt2 import gpt2
from fnpar.models._lenet import lenet
from fnpar.models._linen import FromLinen
from fnpar.models._llama import fuses_attention, llama
from fnpar.models._mlp import mlp
from fnpar.models._pretrained import Source
from fnpar.models._resnet import resnet18, resnet50
from fnpar.models._saving import for_transformers, from_transformers, require_savable
from fnpar.models._transformer import transformer
from fnpar.models._tuning import Frozen, add_adapters, freeze, merge_adapters

__all__ = [
    "BatchNorm",
    "Frozen",
    "add_adapters",
    "dlrm",
    "freeze",
    "generate",
    "gpt2",
    "lenet",
    "llama",
    "merge_adapters",
    "mlp",
    "resnet18",
    "resnet50",
    "transformer",
]
