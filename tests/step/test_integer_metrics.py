"""The sum of an integer metric is the true one, and only a sum that may wrap is waited for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnpar
from fnpar.step import parallel
from tests.loop import toy


@fnpar.parallelize(donate=False)
def report(state, batch):
    return state, jax.tree.map(lambda x: x[0], batch)


@pytest.fixture(scope="module")
def state():
    return fnpar.TrainState.create(1.0, toy.MEAN, mesh=toy.mesh_of(2), replicas=6)


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=6, max_size=6))
def test_sums_are_exact(state, values):
    batch = {"signed": np.int32(values), "unsigned": np.int32(values).view(np.uint32)}
    for name, total in report(state, batch)[1].items():
        expected, kind = sum(batch[name].tolist()), np.iinfo(batch[name].dtype)
        assert int(total) == expected
        assert isinstance(total, jax.Array) == (kind.min <= expected <= kind.max)


@pytest.mark.parametrize("replicas", [1, 2])
def test_sums_over_microbatches_are_exact(replicas):
    @fnpar.parallelize
    def step(state, x):
        def loss(params, x, _):
            return params, {"signed": -x[0], "unsigned": x[0].astype(jnp.uint32)}

        return state, fnpar.gradients(loss, state, x, microbatches=4, has_aux=True).aux

    state = fnpar.TrainState.create(1.0, toy.MEAN, mesh=toy.mesh_of(1), replicas=replicas)
    values = 2**31 - 1 - np.arange(4 * replicas, dtype=np.int32) * 70_001
    total = sum(values.tolist())
    assert jax.tree.map(int, step(state, values)[1]) == {"signed": -total, "unsigned": total}


def test_a_step_computes_with_the_true_sum_over_microbatches():
    @jax.jit
    def sums(state, x):
        def loss(params, x, _):
            return params, {"given": x[0], "limit": 2**29}

        return fnpar.gradients(loss, state, x, microbatches=4, has_aux=True).aux

    @fnpar.parallelize
    def step(state, x):
        given, limit = sums(state, x).values()
        others = {"guarded": jnp.maximum(given, 1), "more": 3 * given + limit, "limit": limit}
        return state, {"mean": given / 4, "positive": given > 0, "size": abs(-given), **others}

    state = fnpar.TrainState.create(1.0, toy.MEAN, mesh=toy.mesh_of(1), replicas=1)
    for value in 2**29 + 12_345, 5:
        state, found = step(state, np.full(4, value, np.int32))
        assert found.pop("mean") == np.float32(value)
        total = 4 * value
        expected = {"positive": 1, "size": total, "guarded": total, "more": 3 * total + 2**31}
        assert jax.tree.map(int, found) == expected | {"limit": 2**31}


def test_under_an_outer_jit_a_sum_stops_at_the_limit(state):
    batch = np.tile(np.int32([2**30, -(2**30), 7, -7]), (6, 1))
    assert jax.jit(report)(state, batch)[1].tolist() == [2**31 - 1, -(2**31), 42, -42]


def test_counts_are_not_waited_for(state, monkeypatch):
    def step(state, x):
        def loss(params, x, _):
            return params, {"right": (x > 0).sum(), "all": x.size}

        counts = fnpar.gradients(loss, state, x, microbatches=2, has_aux=True).aux
        return state, {**counts, "any": x.any(), "flops": x.size * 10**8, "total": x.sum()}

    monkeypatch.setattr(parallel, "exact", lambda metrics: metrics)
    metrics = fnpar.parallelize(step, donate=False)(state, np.ones((12, 4), np.int32))[1]
    assert {name for name, x in metrics.items() if isinstance(x, jax.Array)} == {
        "right",
        "all",
        "any",
    }


@pytest.mark.parametrize("period", [1, 2])
def test_the_log_has_the_true_sum(period, tmp_path):
    @fnpar.parallelize
    def step(state, batch):
        state, metrics = toy.replica_step(state, batch)
        return state, {"loss": metrics["loss"], "flops": jnp.int32(2 * 10**9)}

    strategy = fnpar.strategies.local_sgd(optax.sgd(0.01), period=period)
    toy.fit(toy.new_state(strategy), step=step, steps=2, directory=tmp_path)
    assert [record["flops"] for record in toy.records(tmp_path)] == [8 * 10**9] * 2
