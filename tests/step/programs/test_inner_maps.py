"""A step's own `shard_map` over "data" means what it means under `jit`, or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import fnpar
from tests.step.programs.support import (
    COLUMNS,
    SQUARE,
    W,
    X,
    make_mesh,
    step_of,
)
from tests.sweeps import slow


def balance(w, x, mesh):
    """Not linear in a device's rows, so they must be those that plain `jit` gives it."""

    def loss(w, x):
        shares = jax.nn.softmax(x @ w)
        chosen = jax.nn.one_hot(shares.argmax(-1), 8).mean(0)
        return lax.pmean(shares.mean(0) @ chosen, "data")

    return jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())(w, x)


def unchecked_norm(w, x, mesh):
    """A mean over all replicas that goes on into the rows, beside one that is returned."""

    def layer(w, x):
        hidden = np.tri(len(x), dtype=np.float32) @ jnp.tanh(x @ w) / np.float32([len(x)])
        return hidden - lax.pmean(hidden.mean(0), "data"), lax.pmean(hidden.std(), "data")

    def block(x, _):
        options = {"in_specs": (P(), P("data")), "out_specs": (P("data"), P()), "check_vma": False}
        return jax.shard_map(layer, mesh=mesh, **options)(w, x)

    rows, spreads = lax.scan(block, x, length=2)
    return (rows * x).mean() + spreads.sum()


@pytest.mark.parametrize(
    ("loss", "names_mesh", "devices"),
    [
        (balance, True, 4),
        (unchecked_norm, True, 2),
        (balance, False, 2),
        *slow((unchecked_norm, False, 4), (unchecked_norm, True, 4), (balance, True, 2)),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_an_inner_shard_map_gets_the_rows_that_it_gets_under_jit(loss, names_mesh, devices):
    mesh, strategy = make_mesh(data=devices), fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create(W, strategy, mesh=mesh, replicas=4)
    state, value = step_of(loss, mesh if names_mesh else None)(state, X)
    plain = functools.partial(loss, mesh=make_mesh(data=4))
    expected, grads = jax.jit(jax.value_and_grad(plain))(W, X)
    assert value == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(W - np.asarray(state.params), grads, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "outputs", "message"),
    [
        (lambda x: lax.psum(x, "data"), P(), "write fnpar.REPLICA_AXES in its place"),
        (lambda x: x * lax.all_gather(x, "data").sum(0), P("data"), "jax.lax.all_gather at"),
        (lambda x: x.mean()[None], P("data"), "without mesh="),
    ],
)
def test_an_inner_shard_map_that_would_differ_from_jit_is_refused(body, outputs, message):
    def loss(w, x, mesh):
        return jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=outputs)(x @ w).mean()

    mesh = make_mesh(data=2)
    state = fnpar.TrainState.abstract(W, fnpar.strategies.mean(optax.sgd(1.0)), mesh=mesh)
    with pytest.raises(fnpar.UsageError, match=message):
        step_of(loss, mesh).trace(state, X)


def test_a_checked_shard_map_that_reaches_the_replicas_is_told_what_to_write():
    def loss(w, x, check):
        def total(h):
            return lax.psum(lax.psum(h.sum(), "t"), fnpar.REPLICA_AXES)

        options = {"in_specs": COLUMNS, "out_specs": P(), "axis_names": {"t"}, "check_vma": check}
        return jax.shard_map(total, **options)(x @ w)

    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.abstract(W, strategy, mesh=make_mesh(**SQUARE))
    step_of(loss, False).trace(state, X)
    with pytest.raises(fnpar.UsageError, match="check_vma=False"):
        step_of(loss, True).trace(state, X)
