"""Unequal weights, non-finite values and row numbers out of range. Most share one compiled step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import sparse, strategies
from tests.sparse import reference
from tests.sparse.reference import (
    BATCH,
    REPLICAS,
    ROWS,
    WIDTH,
    Dictionary,
    arrays,
    batch_of,
    given_step,
    require_equal,
    state_of,
)

OWN = BATCH // REPLICAS


@pytest.fixture
def state():
    return state_of(ROWS)


@pytest.fixture
def batch():
    random = np.random.default_rng(1)
    return batch_of(random.integers(0, 300, BATCH), random)


def test_replicas_count_by_their_weights_and_one_of_weight_0_is_ignored(state, batch):
    weights = np.float32([3, 1, 0, 8, 1, 1, 2, 4])
    batch["weight"] = np.repeat(weights, OWN)
    expected, real = Dictionary(state.tables["t"], reference.adagrad), batch["weight"] > 0
    expected.update(batch["ids"][real], (batch["grads"] * batch["weight"][:, None] / 20)[real], 0.1)
    batch["grads"][~real] = np.nan
    state, _ = given_step(state, batch)
    expected.require_like(state.tables["t"])
    assert state.health.skipped == 0


@pytest.mark.parametrize(
    ("where", "value"), [("grads", np.nan), ("grads", 1e30), ("dense", np.inf)]
)
def test_a_bad_gradient_of_either_kind_skips_both_updates(state, batch, where, value):
    before = arrays((state.params, state.tables))
    batch[where][5 * OWN, 1] = value
    state, _ = given_step(state, batch)
    require_equal((state.params, state.tables), before)
    assert (state.health.skipped, state.health.replica) == (1, 5)


@pytest.mark.parametrize("stray", [-1, ROWS.rows, 2**31 - 1])
def test_a_row_number_out_of_range_is_an_error_that_loses_nothing(state, batch, stray):
    before, good = arrays((state.params, state.tables)), batch["ids"].copy()
    batch["ids"][-3] = stray
    with pytest.raises(
        sparse.OutOfRange, match=f"'t' has the rows 0 to 5,002.* {stray:,}"
    ) as found:
        given_step(state, batch)
    state = found.value.state
    require_equal((state.params, state.tables), before)
    assert given_step(state, batch | {"ids": good})[0].tables["t"].updates == 1
    with pytest.raises(sparse.OutOfRange, match=f"{2**32 + 1:,}"):
        state_of(ROWS).tables["t"].lookup(np.array([2**32 + 1]))


def test_fit_raises_for_its_last_batch_and_saves_nothing(state, batch, tmp_path):
    batch["ids"][0] = -7
    with pytest.raises(sparse.OutOfRange, match="-7"):
        fnpar.fit(given_step, state, iter([batch]), directory=tmp_path, progress=False)
    assert fnpar.Checkpointer(tmp_path / "checkpoints").steps() == []


def test_evaluate_looks_up_and_raises_from_inside_a_loop(state):
    def measure(state, batch):
        return {"sum": jax.lax.map(state.tables["t"].lookup, batch.T).sum((0, 2))}

    ids = np.random.default_rng(2).integers(0, ROWS.rows, (37, 2))
    expected = Dictionary(state.tables["t"], None).read(ids).sum((1, 2)).mean()
    assert fnpar.evaluate(measure, state, ids)["sum"] == pytest.approx(expected, abs=1e-7)
    ids[30, 1] = 9999
    with pytest.raises(sparse.OutOfRange, match="9,999"):
        fnpar.evaluate(measure, state, ids)


def test_no_door_narrows_64_bit_ids(state, batch):
    batch["ids"][4] += 2**32
    doors = [
        lambda: given_step(state, batch),
        lambda: fnpar.global_batch(batch, state.mesh),
        lambda: fnpar.fit(given_step, state, batch, steps=1, batch_size_per_replica=OWN),
        lambda: fnpar.fit(given_step, state, iter([batch])),
        lambda: fnpar.evaluate(lambda _, batch: {"id": batch["ids"]}, state, batch),
    ]
    for door in doors:
        with pytest.raises(fnpar.UsageError, match=r"\['ids'\] holds 42949.*sparse.keys"):
            door()


def pair(state, ids):
    return ids, state.tables["t"].lookup(ids)


def apply(state, tables):
    return state.apply_gradients(state.params, tables=tables)


MISTAKES = {
    "would not be trained": lambda s, ids: apply(s, None),
    r"\['t'\], but has \['u'\]": lambda s, ids: apply(s, {"u": pair(s, ids)}),
    r"must be \(ids, gradients\)": lambda s, ids: apply(s, {"t": pair(s, ids)[1]}),
    r"has shape \(1, 3\), but these ids read \(2, 3\)": lambda s, ids: apply(
        s, {"t": (ids, pair(s, ids)[1][:1])}
    ),
    "of type float32": lambda s, ids: pair(s, ids * 1.0),
    "as large as all of it": lambda s, ids: jax.grad(
        lambda table: table.lookup(ids).sum(), allow_int=True
    )(s.tables["t"]),
    "a branch that only some take": lambda s, ids: jax.lax.cond(
        ids[0] > 0, lambda: pair(s, ids)[1], lambda: jnp.zeros((2, WIDTH))
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_step_is_named(message):
    step = fnpar.parallelize(lambda state, ids: (state, {"x": MISTAKES[message](state, ids)[0]}))
    with pytest.raises(fnpar.UsageError, match=message):
        step.trace(state_of(ROWS, 1, replicas=2, make=fnpar.TrainState.abstract), np.zeros(4, int))


def test_a_table_must_come_with_the_steps_state(state, batch):
    closing = fnpar.parallelize(lambda own, ids: (own, {"x": state.tables["t"].lookup(ids)}))
    with pytest.raises(fnpar.UsageError, match="not one of the state"):
        closing.trace(state, batch["ids"])
    with pytest.raises(fnpar.UsageError, match="every device would get whole"):
        fnpar.parallelize(lambda own, *_: (own, {})).trace(state, batch, state.tables)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["grad", "remat", "vmap", "while", "cond", "jit"])
def test_a_lookup_works_and_is_checked_anywhere_in_a_step(state, place):
    @fnpar.parallelize(donate=False)
    def step(state, ids):
        def total(scale, ids):
            return scale * state.tables["t"].lookup(ids).sum()

        def add(carry):
            return carry[0] + 1, carry[1] + total(1.0, ids[carry[0]])

        ways = {
            "grad": lambda: jax.grad(total)(1.0, ids),
            "remat": lambda: jax.grad(jax.checkpoint(total))(1.0, ids),
            "vmap": lambda: jax.vmap(total, (None, 0))(1.0, ids).sum(),
            "while": lambda: jax.lax.while_loop(lambda x: x[0] < len(ids), add, (0, 0.0))[1],
            "cond": lambda: jax.lax.cond(state.step == 0, total, lambda *_: 0.0, 1.0, ids),
            "jit": lambda: jax.jit(total)(1.0, ids),
        }
        return state, {"sum": ways[place]()}

    ids = np.arange(3 * REPLICAS)
    expected = Dictionary(state.tables["t"], None).read(ids).sum() / REPLICAS
    assert step(state, ids)[1]["sum"] == pytest.approx(expected, abs=1e-7)
    with pytest.raises(sparse.OutOfRange, match="-1"):
        step(state, ids - 1)


SGD = optax.sgd(0.1)
STRATEGIES = {
    "adasum": lambda: strategies.adasum(SGD),
    "local_sgd": lambda: strategies.local_sgd(SGD, period=3),
    "adasum with a period": lambda: strategies.adasum(SGD, period=2),
    "one_bit_sgd": lambda: strategies.one_bit_sgd(SGD),
    "diloco": lambda: strategies.diloco(SGD, period=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_rows_get_the_mean_at_every_step_under_any_strategy(batch, name):
    """Between syncs a faulty replica alone skips its step, of both kinds."""
    state = state_of(ROWS, strategy=STRATEGIES[name](), insight=name == "adasum")
    expected = Dictionary(state.tables["t"], reference.adagrad)
    faulty = batch | {"grads": batch["grads"].copy()}
    faulty["grads"][0] = np.nan
    state, _ = given_step(state, faulty)
    if state.strategy.period > 1:
        expected.update(batch["ids"][OWN:], batch["grads"][OWN:] / (REPLICAS - 1), 0.1)
        moved = np.asarray(state.per_replica["params"]["w"] != 1).all(1)
        assert moved.tolist() == [False] + [True] * (REPLICAS - 1)
    for _ in range(3):
        state, _ = given_step(state, batch)
        expected.update(batch["ids"], batch["grads"] / REPLICAS, 0.1)
    expected.require_like(state.tables["t"])
    assert state.health.skipped == 1
    for other in (
        state.for_evaluation(),
        state.resized(4),
        state.replace(params={"w": np.ones(3)}),
    ):
        assert other.tables["t"].stored.values is state.tables["t"].stored.values


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean", "adasum", "local_sgd"])
def test_a_state_may_have_nothing_but_tables(batch, name, tmp_path):
    @fnpar.parallelize
    def step(state, batch):
        return state.apply_gradients({}, tables={"t": (batch["ids"], batch["grads"])}), {}

    strategy, mesh = (
        STRATEGIES.get(name, lambda: reference.MEAN)(),
        fnpar.make_mesh(jax.devices()[:2]),
    )
    state = fnpar.TrainState.create({}, strategy, mesh=mesh, replicas=REPLICAS, tables={"t": ROWS})
    expected = Dictionary(state.tables["t"], reference.adagrad)
    for _ in range(2):
        expected.update(batch["ids"], batch["grads"] / REPLICAS, 0.1)
    faulty = batch | {"grads": batch["grads"] * np.where(np.arange(BATCH), 1, np.nan)[:, None]}
    state = fnpar.fit(step, state, iter([batch, batch, faulty]), directory=tmp_path, progress=False)
    with fnpar.Checkpointer(tmp_path / "checkpoints") as checkpoints:
        state = checkpoints.restore(state)
    expected.require_like(state.tables["t"])
    assert (state.health.skipped, state.health.replica) == (1, 0)
