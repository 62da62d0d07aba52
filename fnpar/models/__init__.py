"""Flax NNX models. Each factory takes an example's shape and the number of classes."""

from fnpar.models._lenet import lenet
from fnpar.models._mlp import mlp

__all__ = ["lenet", "mlp"]
