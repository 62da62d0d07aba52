"""A model with bags and several features trains as it does with a dense embedding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import sparse
from tests.sparse.reference import MEAN, WIDTH, state_of
from tests.sparse.test_updates import mesh_of

RANDOM = np.random.default_rng(4)
START = RANDOM.normal(size=(50, WIDTH)).astype(np.float32)
TABLE = sparse.Table(rows=50, width=WIDTH, optimizer=sparse.sgd(0.1), init=START)
BATCH = {
    "user": RANDOM.integers(0, 50, 32),
    "seen": np.where(RANDOM.random((32, 4)) < 0.6, RANDOM.integers(0, 50, (32, 4)), -1),
    "real": np.arange(32) % 8 < np.repeat([8, 3, 0, 6], 8),
}
BATCH["seen"][0] = -1


def errors(w, user, mean, total):
    return ((user * mean + total) @ w - 1) ** 2


def dense_loss(w, table, batch, real):
    is_id = batch["seen"] >= 0
    total = (table[batch["seen"]] * is_id[..., None]).sum(1)
    mean = total / np.maximum(is_id.sum(1, keepdims=True), 1)
    return (errors(w, table[batch["user"]], mean, total) * real).sum() / real.sum()


CASES = [
    (2, "float16", True, 1, {}),
    pytest.param(1, None, False, 4, {}, marks=pytest.mark.slow),
    pytest.param(4, "bfloat16", False, 2, {}, marks=pytest.mark.slow),
    pytest.param(2, None, True, 8, {"fsdp": 4}, marks=pytest.mark.slow),
    pytest.param(2, None, True, 4, {"fsdp": 2, "explicit": True}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("parts", "compute", "masked", "devices", "axes"), CASES, ids=str)
def test_a_step_is_that_of_a_dense_embedding(parts, compute, masked, devices, axes):
    def loss_fn(params, batch, key, rows):
        assert rows["t"]["user"].dtype == (compute or "float32")
        each = errors(params["w"], **rows["t"]).astype(jnp.float32)
        return (each * batch["real"]).sum() / batch["real"].sum() if masked else each.mean()

    @fnpar.parallelize
    def step(state, batch):
        ids = {
            "user": batch["user"],
            "mean": sparse.bags(batch["seen"], padding=-1, combine="mean"),
            "total": sparse.bags(batch["seen"], mask=batch["seen"] >= 0),
        }
        count = (lambda part: part["real"].sum()) if masked else None
        found = fnpar.gradients(
            loss_fn, state, batch, microbatches=parts, count=count, tables={"t": ids}
        )
        state = state.apply_gradients(found.grads, tables=found.tables, weight=found.weight)
        return state, {"loss": found.loss}

    real = BATCH["real"] if masked else np.ones(32)
    loss, grads = jax.jit(jax.value_and_grad(lambda *x: dense_loss(*x, BATCH, real), (0, 1)))(
        np.ones(WIDTH, np.float32), START
    )
    options = {"precision": compute and fnpar.Precision(compute, initial_scale=64.0)}
    options["param_specs"] = fnpar.fully_sharded("fsdp") if axes else None
    with jax.set_mesh(mesh := mesh_of(devices, **axes)):
        state, metrics = step(state_of(TABLE, mesh=mesh, replicas=4, **options), BATCH)
    tolerance = {"float16": 5e-3, "bfloat16": 4e-2, None: 1e-5}[compute]
    assert metrics["loss"] == pytest.approx(float(loss), rel=tolerance)
    moves = 1 - state.params["w"], START - state.tables["t"].to_numpy()[1]
    for move, grad in zip(moves, grads, strict=True):
        np.testing.assert_allclose(move, 0.1 * grad, atol=0.1 * tolerance * np.abs(grad).max())


@pytest.mark.slow
def test_two_states_keep_their_own_tables():
    @fnpar.parallelize
    def step(states, ids):
        teacher, student = states
        target = teacher.tables["t"].lookup(ids)
        change = ids, student.tables["t"].lookup(ids) - target
        return (teacher, student.apply_gradients(student.params, tables={"t": change})), {}

    blank = sparse.Table(
        rows=60, width=WIDTH, optimizer=sparse.sgd(optax.constant_schedule(8)), init=0
    )
    (_, student), _ = step((state_of(TABLE), state_of(blank)), np.arange(48))
    np.testing.assert_allclose(student.tables["t"].lookup(range(48)), START[:48], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 2])
def test_a_statistic_of_all_replicas_sends_rows_their_weighted_gradient(parts):
    """A microbatch's rows have the parameter's shape, but those of an idle replica stay its own."""
    ids, real = (
        np.arange(4 * parts * 3),
        np.repeat([[1, 1, 1], [1, 0, 0], [0] * 3, [1, 1, 0]], parts, 0),
    )
    real = real.ravel()

    def losses(w, rows, centre):
        return (jnp.tanh(rows @ w - centre) ** 2).sum(-1)

    def loss_fn(w, batch, key, rows):
        centre = jax.lax.psum((rows["t"] @ w).sum(0), "data") / 12
        return (losses(w, rows["t"], centre) * batch[1]).sum() / jnp.maximum(batch[1].sum(), 1)

    @fnpar.parallelize
    def step(state, batch):
        options = {"microbatches": parts, "count": lambda part: part[1].sum()}
        found = fnpar.gradients(loss_fn, state, batch, **options, tables={"t": batch[0]})
        return state.apply_gradients(found.grads, tables=found.tables, weight=found.weight), {}

    def whole(w, table):
        rows = table[ids].reshape(4, parts, 3, WIDTH)
        each = losses(w, rows, (rows @ w).mean((0, 2), keepdims=True))
        return each.ravel() @ real / real.sum()

    start = {"mesh": mesh_of(2), "replicas": 4, "tables": {"t": TABLE}}
    state, _ = step(fnpar.TrainState.create(START[-3:], MEAN, **start), (ids, real))
    of_w, of_rows = map(np.array, jax.grad(whole, (0, 1))(START[-3:], START))
    np.testing.assert_allclose(state.params, START[-3:] - 0.1 * of_w, atol=1e-6)
    np.testing.assert_allclose(state.tables["t"].to_numpy()[1], START - 0.1 * of_rows, atol=1e-6)
