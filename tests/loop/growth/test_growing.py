"""A batch that grows by a schedule, against NumPy and against a batch that was large all along."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import BatchGrowth, UsageError, rules, strategies
from tests.loop import toy
from tests.replicas import assert_close, assert_same_bits
from tests.sweeps import slow

X, Y = (toy.DATA[name].astype(np.float64) for name in "xy")
SCHEDULE = BatchGrowth(schedule=[(16, 16), (40, 24)])  # After 2 steps, and after 5, which is 6.
BATCHES = [[0], [1], [2, 3], [4, 5], [6, 7, 8], [9, 10, 11]]


def rate(count):
    return 0.05 - 0.002 * count


SGD = strategies.mean(optax.sgd(rate, momentum=0.9))


@fnpar.parallelize
def masked_step(state, batch):
    """Only odd ids count, so some replicas have no examples, and a gradient of NaN."""
    mask = batch["id"] % 2
    grads = jax.grad(lambda p: toy.squared_errors(p, batch) @ mask / mask.sum())(state.params)
    seen = {"seen": state.model_state["seen"] + 1}
    state = state.apply_gradients(grads, weight=mask.sum(), model_state=seen)
    return state, {"ids": fnpar.PerReplica(batch["id"])}


def fit(folder, replicas=4, **options):
    state = fnpar.TrainState.create(
        {"w": np.ones(3, np.float32)},
        SGD,
        mesh=toy.mesh_of(2),
        replicas=replicas,
        model_state={"seen": 0.0},
    )
    options = {"batch_growth": SCHEDULE, "learning_rate": rate, "steps": 13} | options
    return toy.fit(state, step=masked_step, directory=folder, **options)


def reference(ids, batches):
    """The weights, and the steps that a replica has counted on average."""
    w, velocity, seen = np.ones(3), 0, 0
    for steps in batches:
        rows = ids[steps][ids[steps] % 2 == 1]
        gradient = 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)
        velocity = 0.9 * velocity + len(steps) * gradient
        w = w - rate(steps[-1]) * velocity
        counts = (ids[steps] % 2).reshape(len(steps), 4, 2).sum(2)
        seen += np.average((counts > 0).sum(0), weights=counts.sum(0))
    return w, seen


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    return folder, fit(folder)


def test_a_schedule_gives_sgd_on_larger_batches_at_a_rate_for_each_example(calm):
    folder, state = calm
    ids = toy.ids_seen(folder)
    assert sorted(ids[:50]) == sorted(ids[50:100]) == list(range(50))
    w, seen = reference(ids.reshape(13, 8), BATCHES)
    np.testing.assert_allclose(state.params["w"], w, rtol=1e-5, atol=1e-6)
    assert state.model_state["seen"] == pytest.approx(seen)
    records = toy.records(folder)
    assert [x["batch_size"] for x in records] == [8] * 2 + [16] * 4 + [24] * 7
    assert [x["examples"] for x in records] == list(range(8, 105, 8))
    assert records[11]["learning_rate"] == pytest.approx(rate(11))
    events = toy.records(folder, "events.jsonl")[:3]
    assert [(x["event"], x["step"]) for x in events] == [("start", 0), ("growth", 2), ("growth", 6)]
    sent = [x["bytes_per_step"] for x in events]
    assert sent == [sent[0], round(sent[0] / 2), round(sent[0] / 3)]


def test_a_resume_within_or_between_batches_has_the_same_bits(calm, tmp_path):
    for steps in (2, 7):
        fit(tmp_path, steps=steps)
    assert_same_bits(fit(tmp_path, batch_growth=None), calm[1])
    assert toy.logged(tmp_path) == toy.logged(calm[0])


@pytest.mark.slow
def test_other_replicas_finish_the_batch(calm, tmp_path):
    fit(tmp_path, steps=7)
    with pytest.raises(UsageError, match=r"batch of 24, .* steps of 16 examples; use 16 or 32"):
        fit(tmp_path, replicas=8, resize=True)
    state = fit(tmp_path, replicas=2, batch_size_per_replica=4, resize=True)
    assert_close(state.params, calm[1].params)


def test_a_skipped_batch_leaves_no_statistics_behind():
    batches = [batch | {"id": np.ones(8, np.int32)} for batch in toy.Batches()]
    batches[3]["y"][0] = np.nan
    state = fit(None, data=iter(batches), steps=6)
    assert (state.health.skipped, state.model_state["seen"]) == (1, 4)


@pytest.mark.slow
def test_a_state_that_trains_twice_in_a_step_resumes_to_the_same_bits(tmp_path):
    @fnpar.parallelize
    def step(states, batch):
        critic = toy.replica_step(toy.replica_step(states["critic"], batch)[0], batch)[0]
        maker, metrics = toy.replica_step(states["maker"], batch)
        return {"critic": critic, "maker": maker}, metrics

    def trained(steps, folder=None):
        states = {"critic": toy.new_state(), "maker": toy.new_state(toy.LOCAL)}
        return toy.fit(states, step=step, steps=steps, directory=folder, batch_growth=SCHEDULE)

    trained(3, tmp_path)
    assert_same_bits(trained(13, tmp_path), trained(13))


def test_an_evaluation_without_an_update_since_the_last_tries_no_patience(tmp_path):
    options = {"evaluation": lambda state: {"loss": 1.0}, "eval_every": 1}
    state = fit(tmp_path, early_stopping=fnpar.EarlyStopping(patience=4), **options)
    assert state.step == BATCHES[4][-1] + 1


def full_step(state, batch, microbatches=1):
    def loss(params, batch, key):
        return toy.squared_errors(params, state.precision.cast(batch)).astype("float32").mean()

    found = fnpar.gradients(loss, state, batch, microbatches=microbatches)
    return state.apply_gradients(found.grads, value=found.loss), {}


def adamw(times):
    return optax.adamw(lambda n: times**0.5 * rate(times * (n + 1) - 1), weight_decay=times**0.5)


def sgd(times):
    return optax.sgd(0.01 * times, momentum=0.5)


STRATEGIES = {
    "adasum": lambda n: strategies.adasum(adamw(n)),
    "sharded": lambda n: strategies.mean(adamw(n), shard_optimizer=True),
    "diloco": lambda n: strategies.diloco(adamw(n), 2, shard_optimizer=True),
    "adascale": lambda n: strategies.adascale(sgd(n)),
    "one_bit": lambda n: strategies.synchronous(sgd(n), rules.one_bit(min_size=1)),
    "dgc": lambda n: strategies.dgc(0.01 * n, sparsity=0.5, min_size=1),
}


@pytest.mark.parametrize("name", ["adasum", *slow(*list(STRATEGIES)[1:])])
def test_two_steps_are_one_on_both_batches_with_the_settings_for_that(name):
    """The third of five updates is skipped, which also halves the loss scale."""

    def first(times):
        return fnpar.TrainState.create(
            {"w": np.ones(3, np.float32)},
            STRATEGIES[name](times),
            mesh=toy.mesh_of(2),
            replicas=4,
            precision=fnpar.Precision("float16", initial_scale=8.0),
            insight=name == "sharded",
            insight_every=1,
        )

    def joined(*parts):
        return np.concatenate([x.reshape(4, 1, *x.shape[1:]) for x in parts], 1).reshape(
            8, *parts[0].shape[1:]
        )

    batches = list(toy.Batches(4))[:10]
    batches[4]["y"][1] = np.inf
    if name == "diloco":  # Within a period a replica skips alone, at the next sync's cost.
        batches[4]["y"][:] = np.inf
    options = {"steps": 10, "batch_size_per_replica": None}
    step = fnpar.parallelize(full_step, static_argnames="microbatches")
    growth = BatchGrowth(schedule=[(0, 8)])
    grown = toy.fit(first(1), step=step, data=iter(batches), batch_growth=growth, **options)
    large = first(2)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        large, _ = step(large, jax.tree.map(joined, *pair), microbatches=2)
    large = large.synchronized()
    np.testing.assert_allclose(grown.params["w"], large.params["w"], atol=2e-4)
    assert_same_bits((grown.health, grown.loss_scale), (large.health, large.loss_scale))
    assert grown.health.skipped > 0
    if large.insight:
        assert_close(grown.insight.moments, large.insight.moments, 1e-3)


@pytest.mark.slow
def test_split_parameters_gather_in_shards_and_rows_are_updated_at_every_step():
    def step(state, batch):
        def loss(params, rows):
            return (batch["x"] @ params["w"]).sum() + rows.sum()

        ids = batch["id"]
        grads, rows = jax.grad(loss, (0, 1))(state.params, state.tables["t"].lookup(ids))
        return state.apply_gradients(grads, tables={"t": (ids, rows)}), {}

    def trained(**options):
        state = fnpar.TrainState.create(
            {"w": np.ones((3, 4), np.float32)},
            strategies.mean(optax.sgd(0.1)),
            mesh=fnpar.make_mesh(jax.devices()[:4], data=2, model=2),
            param_specs={"w": jax.P(None, "model")},
            tables={"t": fnpar.sparse.Table(rows=50, width=2, optimizer=fnpar.sparse.sgd(0.1))},
        )
        return toy.fit(state, step=fnpar.parallelize(step), steps=6, **options)

    grown, fixed = trained(batch_growth=BatchGrowth(schedule=[(0, 12)])), trained()
    assert grown.accumulator.own.value.grads["w"].sharding.spec == jax.P("data", None, "model")
    assert_close((grown.params, grown.tables), (fixed.params, fixed.tables))


def test_a_run_without_growth_holds_nothing_for_it(tmp_path):
    state = toy.fit(steps=1, directory=tmp_path)
    assert (state.accumulator, state.local_model_state) == (None, None)
    assert "batch_size" not in toy.records(tmp_path)[0]


def test_a_sharded_gradient_is_refused():
    def step(state, batch):
        def loss(params, batch, key):
            return toy.squared_errors(params, batch).mean()

        return state.apply_gradients(fnpar.gradients(loss, state, batch, shard=True).grads), {}

    state = toy.new_state(strategies.mean(optax.sgd(0.1), shard_optimizer=True))
    with pytest.raises(UsageError, match="shard=True has one for each microbatch"):
        toy.fit(state, step=fnpar.parallelize(step), steps=1, batch_growth=SCHEDULE)
    assert jnp.isfinite(state.params["w"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either up_to or schedule"),
        ({"up_to": 2, "schedule": [(1, 8)]}, "not both"),
        ({"up_to": 0}, "up_to=0 must be a whole number"),
        ({"up_to": 2.0}, "up_to=2.0 must be a whole number"),
        ({"schedule": [100, 8]}, "use pairs"),
        ({"schedule": []}, "use pairs"),
        ({"schedule": [(-1, 8)]}, "examples=-1"),
        ({"schedule": [(1, 0)]}, "size=0"),
        ({"schedule": [(9, 8), (9, 16)]}, "9 examples after 9"),
        ({"up_to": 2, "tolerance": float("nan")}, "tolerance is nan"),
        ({"up_to": 2, "metric": None}, "metric is None"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        BatchGrowth(**options)
    with pytest.raises(UsageError, match=r"pass a fnpar\.BatchGrowth"):
        toy.fit(steps=1, batch_growth=dataclasses.asdict(SCHEDULE))
