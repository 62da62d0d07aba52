"""A small regression problem, and the usual step for it."""

import jax
import jax.numpy as jnp
import numpy as np

import fnpar
from tests.replicas import mesh_of


def initial_params(dtype=np.float32):
    rng = np.random.default_rng(0)
    return {"w": rng.normal(size=(5, 3)).astype(dtype), "b": rng.normal(size=3).astype(dtype)}


def batch_at(step, size=24):
    rng = np.random.default_rng([1, step])
    return {
        "x": rng.normal(size=(size, 5)).astype(np.float32),
        "y": rng.normal(size=(size, 3)).astype(np.float32),
    }


def loss_fn(params, batch):
    return jnp.mean((batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2)


def gradient(params, batch):
    """Of `loss_fn`, by hand and in float64."""
    x = batch["x"].astype(np.float64)
    error = 2 * (x @ params["w"] + params["b"] - batch["y"]) / batch["y"].size
    return {"w": x.T @ error, "b": error.sum(0)}


def share(batch, replica, replicas):
    return {name: np.split(x, replicas)[replica] for name, x in batch.items()}


def create(strategy, devices=2, replicas=4, params=None, **options):
    params = initial_params() if params is None else params
    mesh = mesh_of(devices)
    return fnpar.TrainState.create(params, strategy, mesh=mesh, replicas=replicas, **options)


@fnpar.parallelize(donate=False)
def train_step(state, batch):
    """A batch may carry each replica's weight."""
    loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
    weight = batch["weight"][0] if "weight" in batch else None
    return state.apply_gradients(grads, weight=weight), {"loss": loss}


def poisoned(batch, replica, replicas, value=np.nan):
    batch = {name: x.copy() for name, x in batch.items()}
    share(batch, replica, replicas)["y"][0, 0] = value
    return batch
