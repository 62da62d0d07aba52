"""Flax NNX models. Each factory takes an example's shape and the number of classes.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.models._batch_norm import BatchNorm
from fnpar.models._gpt2 import gpt2
from fnpar.models._lenet import lenet
from fnpar.models._linen import FromLinen
from fnpar.models._mlp import mlp
from fnpar.models._resnet import resnet18, resnet50
from fnpar.models._transformer import transformer

__all__ = ["BatchNorm", "gpt2", "lenet", "mlp", "resnet18", "resnet50", "transformer"]
