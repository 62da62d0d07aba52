"""`strategies.adasum` against training runs recorded from Horovod."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from tests.problem import create
from tests.reference import HOROVOD
from tests.replicas import assert_close, assert_copies_agree

NAMES = ("w1", "b1", "w2", "b2")
SLOTS = {"momentum_buffer": "trace", "exp_avg": "mu", "exp_avg_sq": "nu"}


def optimizer_for(hyper):
    if "momentum" in hyper:
        return optax.sgd(hyper["lr"], hyper["momentum"])
    return optax.adam(hyper["lr"], hyper["beta1"], hyper["beta2"], hyper["eps"])


def loss_fn(params, x, y):
    return jnp.mean(
        (jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"] - y) ** 2
    )


@fnpar.parallelize
def train_step(state, batch):
    """Adds the gradients of the batches along the second axis, as Horovod does."""
    x, y = (leaf[0] for leaf in batch)
    losses, grads = jax.vmap(jax.value_and_grad(loss_fn), (None, 0, 0))(state.params, x, y)
    return state.apply_gradients(jax.tree.map(lambda g: g.sum(0), grads)), fnpar.PerReplica(losses)


@pytest.mark.parametrize(
    ("world", "devices", "run", "kernel"),
    [
        *((4, d, run, "native") for d in (1, 2, 4) for run in ("sgd_momentum", "adam_big_eps")),
        (4, 2, "sgd_momentum_bpps2", "native"),
        (4, 4, "adam_big_eps", "xla"),
        (2, 2, "adam", "native"),
        (2, 1, "sgd_momentum", "xla"),
    ],
)
def test_recorded_run(world, devices, run, kernel):
    with np.load(HOROVOD / f"train_w{world}.npz") as file:
        recorded = dict(file)
    hyper = json.loads(str(recorded[f"{run}/hyper"]))
    passes = hyper.get("backward_passes_per_step", 1)
    strategy = fnpar.strategies.adasum(optimizer_for(hyper), trust=None, kernel=kernel)
    state = create(strategy, devices, world, {name: recorded[f"init/{name}"] for name in NAMES})

    for step, expected in enumerate(recorded[f"{run}/params_by_step"]):
        batches = slice(step * passes, (step + 1) * passes)
        state, losses = train_step(state, [recorded[k][batches].swapaxes(0, 1) for k in "xy"])
        flat = np.concatenate([np.ravel(state.params[name]) for name in NAMES])
        np.testing.assert_allclose(flat, expected, rtol=0, atol=1e-5)
        assert_close(losses.T, recorded[f"{run}/loss"][batches], 1e-4)

    assert_copies_agree(state)
    optimizers = state.per_replica["strategy_state"].optimizer
    for key in (key for key in recorded if key.startswith(f"{run}/state/")):
        slot = optax.tree.get(optimizers, SLOTS[key.rpartition("/")[2]])
        rows = np.concatenate([np.reshape(slot[name], (world, -1)) for name in NAMES], axis=1)
        assert_close(rows, recorded[key], 1e-4)
