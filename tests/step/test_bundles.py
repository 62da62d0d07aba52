"""Many small leaves enter and leave a step's `shard_map` as a few arrays."""

import re

import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar.step import bundles
from tests.replicas import mesh_of

STRATEGY = fnpar.strategies.local(optax.sgd(1.0, momentum=0.5), fnpar.rules.mean())


@fnpar.parallelize
def step(state, grads):
    return state.apply_gradients([x[0] for x in grads]), {}


@pytest.fixture(autouse=True)
def three_are_many(monkeypatch):
    monkeypatch.setattr(bundles, "_MANY_LEAVES", 3)


@pytest.mark.every_jax
@pytest.mark.parametrize(("replicas", "is_explicit"), [(4, False), (2, True)])
def test_each_leaf_and_each_replica_gets_its_own_values_back(replicas, is_explicit):
    rng, shapes = np.random.default_rng(0), [(2, 3), (5,), (), (0, 2)] * 3 + [(5,), (3, 2)]
    params = [np.float32(rng.normal(size=shape)) for shape in shapes]
    grads = [np.float32(rng.normal(size=(replicas, *shape))) for shape in shapes]
    mesh = jax.make_mesh((2,), ("data",)) if is_explicit else mesh_of(2)
    state = fnpar.TrainState.create(params, STRATEGY, mesh=mesh, replicas=replicas)
    for _ in range(2):
        state, _ = step(state, grads)
    traces = jax.tree.leaves(state.strategy_state.optimizer)
    for end, trace, start, grad in zip(state.params, traces, params, grads, strict=True):
        np.testing.assert_allclose(trace, 1.5 * grad, rtol=1e-6)
        np.testing.assert_allclose(end, start - 2.5 * grad.mean(0), atol=1e-5)


def test_the_operands_do_not_grow_with_the_leaves():
    own = fnpar.parallelize(lambda state, _: (state.apply_gradients(state.params), {}))

    def operands(leaves):
        params = [jax.ShapeDtypeStruct((4,), "float32")] * leaves
        state = fnpar.TrainState.abstract(params, STRATEGY, mesh=mesh_of(2))
        text = own.lower(state, np.zeros(2)).as_text()
        return re.search(r"manual_computation\((.*?)\)", text)[1].count("%")

    assert operands(3) == operands(9)


@pytest.mark.every_jax
def test_the_compiled_step_holds_no_bundle_and_works_in_place():
    @fnpar.parallelize
    def own(state, _):
        params = [x if i % 3 else x / 2 for i, x in enumerate(state.params)]  # Most are frozen.
        return state.replace(params=params), {}

    params = [jax.ShapeDtypeStruct((101,), "float32")] * 150
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.abstract(params, strategy, mesh=mesh_of(2))
    lowered = own.lower(state, np.zeros(2))
    assert "tensor<15150xf32>" in lowered.as_text()
    compiled = lowered.compile()
    assert set(re.findall(r"f32\[(\d+)\]", compiled.as_text())) == {"101"}
    assert compiled.memory_analysis().alias_size_in_bytes >= 4 * 15150
