"""The example of a real model on three axes, against plain `jit` on one device."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fnpar
from tests import reference
from tests.step.programs.support import make_mesh
from tests.sweeps import slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "mixture_of_experts.py"))


@pytest.mark.parametrize(("rule", "replicas"), [("adasum", 2), *slow(("mean", 2), ("adasum", 4))])
def test_a_step_combines_the_gradients_of_plain_jit_layer_by_layer(rule, replicas):
    tokens = np.random.default_rng(0).integers(0, 256, (8, 7), np.int32)
    batch = {"inputs": tokens[:, :-1], "labels": tokens[:, 1:]}
    options = {"stacked": EXAMPLE["STACKED"], "trust": None} if rule == "adasum" else {}
    params = jax.device_get(jax.jit(EXAMPLE["init_params"])(jax.random.key(0)))
    state = fnpar.TrainState.create(
        params,
        getattr(fnpar.strategies, rule)(optax.sgd(1.0), **options),
        mesh=make_mesh(data=2, fsdp=2, tensor=2),
        replicas=replicas,
        param_specs=EXAMPLE["SPECS"],
    )
    state, metrics = EXAMPLE["train_step"](state, batch)

    with jax.set_mesh(make_mesh(data=1, fsdp=1, tensor=1)):
        plain = jax.jit(jax.value_and_grad(EXAMPLE["loss_fn"]))
        rows = np.arange(8).reshape(replicas, -1)
        results = [plain(params, {k: x[part] for k, x in batch.items()}) for part in rows]
    losses, grads = jax.tree.map(lambda *x: np.array(x, np.float64), *results)
    assert metrics["loss"] == pytest.approx(losses.mean(), rel=1e-5)

    moves = jax.tree.map(lambda old, new: old - np.asarray(new), params, state.params)
    pairs = [(moves["embedding"], grads["embedding"])]
    for name, stack in grads["layers"].items():
        pairs += zip(moves["layers"][name], stack.swapaxes(0, 1), strict=True)
    for move, own in pairs:
        own = own.reshape(replicas, -1)
        expected = reference.adasum(own) if rule == "adasum" else own.mean(0)
        assert reference.relative_error(move.ravel(), expected) < 1e-4
