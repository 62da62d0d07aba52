"""Table rows keep the gradient that they receive, also on a replica of weight 0."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fnpar
from tests.step.programs.support import make_mesh, name
from tests.step.programs.weights.support import MASK, W, Y, pmean
from tests.sweeps import slow

IDS = np.arange(32, dtype=np.int32) * 7 % 29
BATCH = IDS, Y, MASK


def mean_loss(w, rows, batch, axis="data"):
    """All rows feed the statistic, also those that are not labelled."""
    h = rows @ w[:4] + rows
    errors = jnp.square(h * jnp.tanh(pmean(h.mean(0), axis)) - batch[1]).sum(1)
    return (errors * batch[2]).sum() / batch[2].sum()


def directly(state, batch, change=lambda *grads: grads):
    rows = state.tables["t"].lookup(batch[0])
    grads, of_rows = change(*jax.grad(mean_loss, (0, 1))(state.params, rows, batch))
    return state.apply_gradients(grads, tables={"t": (batch[0], of_rows)}, weight=batch[2].sum())


def clipped_together(state, batch):
    """The parameters have the rows' shape, and no norm reaches the limit."""

    def clip(*grads):
        factor = jnp.fmin(1, 1e6 / optax.tree.norm(grads))
        return [x * factor * 4 / (4 + state.step) for x in grads]

    return directly(state, batch, clip)


def masked_and_clipped_in_a_branch(state, batch):
    """Odd rows are frozen, and nothing reaches a limit."""
    rows = state.tables["t"].lookup(batch[0])
    grads, of_rows = jax.grad(mean_loss, (0, 1))(state.params, rows, batch)
    of_rows = jnp.where(batch[0][:, None] % 2 == 0, of_rows.clip(-1e6, 1e6), 0)
    of_rows, _ = optax.clip_by_global_norm(1e6).update(of_rows, ())
    options = {"tables": {"t": (batch[0], of_rows)}, "weight": batch[2].sum()}
    return lax.cond(state.step == 0, lambda: state.apply_gradients(grads, **options), lambda: state)


def in_microbatches(state, batch):
    found = fnpar.gradients(
        lambda w, part, _, rows: mean_loss(w, rows["t"], part),
        state,
        batch,
        microbatches=2,
        count=lambda part: part[2].sum(),
        tables={"t": batch[0]},
    )
    return state.apply_gradients(found.grads, tables=found.tables, weight=found.weight)


def new_state(create=fnpar.TrainState.create):
    table = fnpar.sparse.Table(rows=29, width=4, optimizer=fnpar.sparse.sgd(1.0))
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    options = {"mesh": make_mesh(data=2), "replicas": 4, "tables": {"t": table}}
    return create(np.vstack([W, W]), strategy, **options)


@pytest.mark.parametrize(
    "method",
    [in_microbatches, masked_and_clipped_in_a_branch, *slow(directly, clipped_together)],
    ids=name,
)
def test_the_rows_get_the_whole_batchs_gradient(method):
    state = new_state()
    before = jax.tree.map(np.array, (state.params, state.tables["t"].lookup(np.arange(29))))
    parts = np.arange(32).reshape(4, 1 + (method is in_microbatches), -1).swapaxes(0, 1)

    def whole(w, table):
        each = (jax.tree.map(lambda x, part=part: x[part.ravel()], BATCH) for part in parts)
        return sum(mean_loss(w, table[x[0]], x, None) * x[2].sum() for x in each) / MASK.sum()

    state, _ = fnpar.parallelize(lambda *args: (method(*args), {}))(state, BATCH)
    after = state.params, state.tables["t"].lookup(np.arange(29))
    expected = jax.jit(jax.grad(whole, (0, 1)))(*before)
    assert np.abs(expected[1][IDS[8:16]]).min() > 1e-5
    if method is masked_and_clipped_in_a_branch:
        expected = expected[0], expected[1].at[1::2].set(0)
    for old, new, grads in zip(before, after, expected, strict=True):
        np.testing.assert_allclose(old - new, grads, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("change", [lax.tanh, lambda x: x / jnp.linalg.norm(x) * 5])
def test_what_cannot_be_followed_is_refused(change):
    def step(state, batch):
        return directly(state, batch, lambda grads, rows: (grads, change(rows))), {}

    with pytest.raises(fnpar.UsageError, match=r"weight 0.*only scale, mask or clip"):
        fnpar.parallelize(step).trace(new_state(fnpar.TrainState.abstract), BATCH)
