"""Meshes, and a step that trains one matrix on them."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(8, 8)).astype(np.float32) / 2
X = RANDOM.normal(size=(32, 8)).astype(np.float32)
CUBE = {"data": 2, "f": 2, "t": 2}
SQUARE = {"data": 2, "t": 2}
COLUMNS = P(None, "t")


def make_mesh(kind=AUTO, **sizes):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def name(value):
    if isinstance(value, dict):
        return "x".join(map(str, value.values()))
    return getattr(value, "__name__", getattr(value, "name", None))


def on_mesh(x, mesh, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))


def step_of(loss, mesh):
    @fnpar.parallelize
    def step(state, x):
        value, grads = jax.value_and_grad(loss)(state.params, x, mesh)
        return state.apply_gradients(grads), value

    return step
