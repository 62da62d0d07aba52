"""`stacked` in a step: each layer gets the update and the figure that it would get as a leaf."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from fnpar import rules, strategies
from tests import hlo, reference
from tests.insight.support import create, given_step, gradients
from tests.insight.test_orthogonality import expected
from tests.replicas import assert_close, assert_copies_agree
from tests.sweeps import slow

SGD = optax.sgd(1.0)
WEIGHTS = np.array([9, 2, 5, 1], np.float32)


def layered(seed, shapes):
    """The replicas agree far more in later layers."""
    grads = gradients(seed, 4, shapes, shared=0)
    return {name: (x.T + np.arange(x.shape[1], dtype="f4")[:, None]).T for name, x in grads.items()}


def mask_of(params):
    return {name: name != "embed" for name in params}


def assert_by_layer(state, grads, group_size=1, tolerance=1e-5):
    layers = {"embed": (state.params["embed"], grads["embed"])}
    for name in grads.keys() - {"embed"}:
        for index, ours in enumerate(np.asarray(state.params[name])):
            layers[f"{name}/{index}"] = ours, grads[name][:, index]
    for ours, rows in layers.values():
        assert_close(ours, -reference.weighted_adasum(rows, WEIGHTS, group_size), tolerance)
    figures = {name: expected(rows, WEIGHTS, group_size) for name, (_, rows) in layers.items()}
    assert state.insight.record()["orthogonality"] == pytest.approx(figures, rel=10 * tolerance)
    assert_copies_agree((state.params, state.insight))


@pytest.mark.parametrize("kernel", ["native", *slow("xla")])
def test_with_a_period_weights_and_groups(kernel):
    shapes = {"embed": (3, 7), "w": (3, 5, 4)}
    strategy = strategies.adasum(SGD, 2, group_size=2, kernel=kernel, stacked=mask_of, trust=None)
    state, steps = create(strategy, 1, shapes=shapes), [layered(seed, shapes) for seed in (0, 1)]
    for grads in steps:
        state, _ = given_step(state, (grads, WEIGHTS))
    assert_by_layer(state, jax.tree.map(np.add, *steps), 2)
    assert list(state.insight.orthogonality) == ["embed", "w/0", "w/1", "w/2"]
    assert state.abstract_resized(2).insight.names == state.insight.names


@pytest.mark.parametrize(
    ("kernel", "group_size"), [("native", 1), *slow(("xla", 1), ("native", 2))]
)
def test_on_split_leaves(kernel, group_size):
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "model"), devices=jax.devices()[:8])
    specs = {"embed": P("fsdp"), "both": P("fsdp", "model"), "layers": P(("fsdp", "model"))}
    specs["within"] = P(None, "model")
    shapes = dict.fromkeys(specs, (4, 6, 5))
    strategy = strategies.adasum(
        SGD, kernel=kernel, group_size=group_size, stacked=mask_of, trust=None
    )
    state, grads = create(strategy, shapes=shapes, mesh=mesh, param_specs=specs), layered(0, shapes)
    assert_by_layer(given_step(state, (grads, WEIGHTS))[0], grads, group_size)


@pytest.mark.slow
def test_a_large_split_stack_is_not_gathered():
    mesh = jax.make_mesh((4, 2), ("data", "model"), devices=jax.devices()[:8])
    shapes, specs = {"embed": (2, 3), "w": (6, 100, 101)}, {"embed": None, "w": P("model")}
    strategy = strategies.adasum(SGD, stacked=mask_of, trust=None)
    state, grads = create(strategy, shapes=shapes, mesh=mesh, param_specs=specs), layered(0, shapes)
    text = given_step.lower(state, (grads, WEIGHTS)).compile().as_text()
    assert max(size for _, size, devices in hlo.collectives(text) if devices == 2) < 16_384
    assert_by_layer(given_step(state, (grads, WEIGHTS))[0], grads)


@pytest.mark.parametrize(
    ("wire", "warmup_steps", "tolerance"),
    [("int8", 0, 3e-2), *slow(("int8", 1, 1e-5), ("bfloat16", 0, 2e-2), ("float16", 0, 2e-3))],
)
def test_in_a_narrower_format(wire, warmup_steps, tolerance):
    # The int8 format would cut the layers of "long" across its columns.
    shapes = {"embed": (3, 7), "long": (3, 2048, 1), "small": (2, 6), "w": (2, 20, 6)}
    rule = rules.adasum(wire=wire, min_size=20, warmup_steps=warmup_steps, stacked=mask_of)
    state, grads = create(strategies.synchronous(SGD, rule), shapes=shapes), layered(0, shapes)
    assert_by_layer(given_step(state, (grads, WEIGHTS))[0], grads, tolerance=tolerance)
