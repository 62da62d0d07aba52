"""Flax NNX models. Each factory takes an example's shape and the number of classes."""

from fnpar.models._batch_norm import BatchNorm
from fnpar.models._lenet import lenet
from fnpar.models._mlp import mlp
from fnpar.models._transformer import transformer

__all__ = ["BatchNorm", "lenet", "mlp", "transformer"]
