"""A user's own data and models, which configs name as "tests.experiments.own:..."."""

import numpy as np
from flax import nnx

from fnpar.data import Dataset


def line(slope: float = 1.0):
    inputs = np.linspace(0, 4, 80, dtype=np.float32)[:, None]
    split = {"inputs": inputs, "labels": slope * inputs[:, 0]}
    return Dataset(train=split, validation=split, classes=None)


class Normalized(nnx.Module):
    def __init__(self, input_shape, classes, rngs, rate=0.0):
        self.norm = nnx.BatchNorm(input_shape[0], momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.linear = nnx.Linear(input_shape[0], classes, rngs=rngs)

    def __call__(self, inputs):
        return self.linear(self.dropout(self.norm(inputs)))


def nothing():
    return None
