"""A sharded optimizer, against plain Optax on one device and against the same strategy whole."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import rules, strategies
from fnpar.step import exchange_cost
from tests import hlo
from tests.step.programs.test_meshes import EXPLICIT, make_mesh
from tests.strategies.optimizers import OPTIMIZERS, TAKE_VALUE
from tests.sweeps import slow

RANDOM = np.random.default_rng(0)
# On four devices: padded in its first and in its second dimension, even, and too short to split.
SHAPES = {"rows": (23, 6), "columns": (2, 15), "even": (8, 4), "short": (3,)}
PARAMS = {name: RANDOM.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
GRADS = [
    {name: RANDOM.normal(size=(8, *shape)).astype("f4") for name, shape in SHAPES.items()}
    for _ in range(4)
]
SPECS = {"rows": P(None, "t"), "columns": P("t"), "even": P("t"), "short": None}
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))
FACTORED = optax.adafactor(0.1, min_dim_size_to_factor=2)


@fnpar.parallelize
def step(state, grads, weights=None):
    own = jax.tree.map(lambda x: x.mean(0), grads)
    weight = None if weights is None else weights[lax.axis_index(fnpar.REPLICA_AXES)]
    return state.apply_gradients(own, weight=weight, value=1 + own["short"][0] ** 2), {}


def create(strategy, devices=4, params=PARAMS, make=fnpar.TrainState.create, **options):
    options = {"mesh": make_mesh(data=devices), "replicas": 4} | options
    return make(params, strategy, **options)


def trained(state, batches=GRADS, weights=None):
    for grads in batches:
        state, _ = step(state, grads, weights)
    return state


def by_optax(optimizer, batches=GRADS):
    @jax.jit
    def one(params, state, grads):
        mean = jax.tree.map(lambda x: x.mean(0), grads)
        value = 1 + jnp.square(grads["short"][:, 0].reshape(4, 2).mean(1)).mean()
        update = optax.with_extra_args_support(optimizer).update
        updates, state = update(mean, state, params, value=value)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, optimizer.init(PARAMS)
    for grads in batches:
        params, state = one(params, state, grads)
    return params, state


def assert_close(actual, wanted, atol=1e-5):
    close = functools.partial(np.testing.assert_allclose, atol=atol, rtol=1e-4)
    jax.tree.map(close, jax.device_get(actual), jax.device_get(wanted))


def given(name):
    """The optimizer, which is shown the loss only if it takes one."""
    optimizer = OPTIMIZERS[name]()
    plain = optax.GradientTransformation(optimizer.init, optimizer.update)
    return optimizer if name in TAKE_VALUE else plain


def held(tree):
    return [x.addressable_data(0).shape for x in jax.tree.leaves(tree) if x.ndim]


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(
            optax.chain(optax.clip_by_global_norm(0.5), optax.lamb(0.1), FACTORED), id="norms"
        ),
        pytest.param(FACTORED, id="factored", marks=pytest.mark.slow),
        *(pytest.param(given(name), id=name, marks=pytest.mark.slow) for name in OPTIMIZERS),
    ],
)
def test_any_optimizer_gives_what_plain_optax_does(optimizer):
    state = trained(create(strategies.mean(optimizer, shard_optimizer=True)))
    assert int(state.health.skipped) == 0
    assert_close(state.params, by_optax(optimizer)[0], atol=5e-5)


def test_a_bad_step_is_skipped_and_a_checkpoint_has_no_padding(tmp_path):
    sharded = strategies.mean(CLIPPED, shard_optimizer=True)
    bad = jax.tree.map(np.copy, GRADS[0])
    bad["rows"][5, 22, 0] = np.inf
    state = trained(create(sharded, 2), [GRADS[0], bad, GRADS[1]])
    assert (int(state.health.skipped), int(state.health.replica)) == (1, 2)
    assert held(state.strategy_state) == [(1, 15), (4, 4), (23, 3), (2,)] * 2
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        whole = checkpoints.restore(
            create(strategies.mean(CLIPPED), make=fnpar.TrainState.abstract)
        )
        again = checkpoints.restore(create(sharded, make=fnpar.TrainState.abstract))
    wanted = by_optax(CLIPPED, GRADS[:2])
    assert_close((whole.params, whole.strategy_state.optimizer), wanted)
    assert held(again.strategy_state) == [(2, 4), (2, 4), (6, 6), (3,)] * 2
    np.testing.assert_array_equal(
        optax.tree.get(again.strategy_state, "mu")["rows"],
        np.pad(optax.tree.get(whole.strategy_state, "mu")["rows"], ((0, 1), (0, 0))),
    )
    plain = ocp.PyTreeCheckpointer().restore(next(tmp_path.glob("*/state")))
    assert plain["strategy_state"]["optimizer"][1][0]["mu"]["short"].shape == (3,)


STACKED = {"rows": True, "columns": True, "even": False, "short": False}
NESTEROV = optax.sgd(0.7, 0.9, nesterov=True)
KINDS = {
    "mean": functools.partial(strategies.mean, CLIPPED),
    "muon": functools.partial(strategies.mean, optax.contrib.muon(0.1)),
    "sum": functools.partial(strategies.synchronous, optax.lamb(0.1), rules.sum()),
    "adasum_rule": functools.partial(
        strategies.synchronous, NESTEROV, rules.adasum(stacked=STACKED)
    ),
    "adascale": functools.partial(strategies.adascale, optax.sgd(0.1, 0.9)),
    "if_finite": functools.partial(strategies.mean, optax.apply_if_finite(optax.adam(0.1), 2)),
    "diloco": functools.partial(strategies.diloco, optax.adam(0.1), 2),
    "bmuf": functools.partial(strategies.bmuf, optax.sgd(0.1), 3),
    "adasum": functools.partial(
        strategies.adasum, optax.adam(0.1), 1, optax.sgd(1.0, 0.5), stacked=STACKED
    ),
    "adasum_period": functools.partial(strategies.adasum, optax.sgd(0.1), 2, NESTEROV),
    "schedule_free": functools.partial(strategies.mean, optax.contrib.schedule_free_adamw(0.1)),
}
LAYOUTS = {
    "one_each": lambda: {},
    "two_each": lambda: {"mesh": make_mesh(data=4), "replicas": 8},
    "one_device": lambda: {"devices": 1},
    "split": lambda: {"mesh": make_mesh(data=4, t=2), "param_specs": SPECS},
    "explicit": lambda: {"mesh": make_mesh(EXPLICIT, data=4)},
}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *slow(("diloco", "two_each")),
        *slow(*((kind, "one_each") for kind in KINDS)),
        *slow(("mean", "split"), ("muon", "split"), ("adasum", "split"), ("adasum", "two_each")),
        *slow(("adasum_period", "one_device"), ("schedule_free", "explicit")),
    ],
)
def test_every_strategy_trains_and_evaluates_as_it_does_whole(kind, layout):
    def run(**option):
        state = create(KINDS[kind](**option), insight="adasum" in kind, **LAYOUTS[layout]())
        weights = np.resize(np.float32([3, 0, 1, 2, 5]), state.replicas)
        batches = jax.tree.map(np.copy, GRADS[:3])
        batches[1]["even"][8 // state.replicas] = np.nan  # On the replica of weight 0.
        state = trained(state, batches, weights).for_evaluation()
        return state.params, state.health.skipped, state.insight

    assert_close(run(shard_optimizer=True), run())


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("mean", "one_each"),
        ("diloco", "one_each"),
        ("if_finite", "one_each"),
        *slow(*((x, "one_each") for x in ("muon", "sum", "adascale", "adasum", "adasum_period"))),
        *slow(("adasum_rule", "two_each"), ("mean", "two_each"), ("mean", "split")),
    ],
)
def test_it_holds_a_share_and_sends_no_more(kind, layout):
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], 1001 * x.shape[-1]), "f4"), PARAMS
    )
    whole, sharded = (
        create(
            KINDS[kind](shard_optimizer=x),
            4,
            shapes,
            fnpar.TrainState.abstract,
            **LAYOUTS[layout](),
        )
        for x in (False, True)
    )
    assert exchange_cost(sharded).bytes == pytest.approx(exchange_cost(whole).bytes, rel=0.005)

    def size(state):
        shared = getattr(state.strategy_state, "outer", state.strategy_state)
        return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(shared))

    assert size(sharded) == pytest.approx(size(whole) / 4, rel=0.005)


@pytest.mark.parametrize("kind", ["sum", *slow("adascale", "diloco", "adasum", "adasum_period")])
def test_small_leaves_of_one_shape_send_no_more_either(kind):
    shapes = dict.fromkeys(SHAPES, jax.ShapeDtypeStruct((8, 512), "f4"))
    whole, sharded = (
        exchange_cost(create(KINDS[kind](shard_optimizer=x), 4, shapes, fnpar.TrainState.abstract))
        for x in (False, True)
    )
    assert sharded.bytes == pytest.approx(whole.bytes, rel=0.02)  # Each layer has a few norms.


def test_the_gather_counts_where_the_optimizer_may_skip_its_step():
    shapes = dict.fromkeys(SHAPES, jax.ShapeDtypeStruct((8, 512), "f4"))
    strategy = strategies.mean(optax.MultiSteps(optax.sgd(0.1), 2), shard_optimizer=True)
    cost = exchange_cost(create(strategy, 4, shapes, fnpar.TrainState.abstract))
    assert cost.bytes == pytest.approx(2 * 3 / 4 * len(SHAPES) * 8 * 512 * 4, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one_each", "split"])
def test_the_compiled_step_scatters_and_gathers_once_and_between_syncs_not_at_all(layout):
    params = jax.tree.map(lambda x: np.zeros([16 * n for n in x.shape], "f4"), PARAMS)
    grads = jax.tree.map(lambda x: np.zeros((4, *x.shape), "f4"), params)

    def text(kind, **option):
        state = create(
            KINDS[kind](**option), 4, params, fnpar.TrainState.abstract, **LAYOUTS[layout]()
        )
        return step.lower(state, grads).compile().as_text()

    sent = hlo.bytes_sent(text("mean", shard_optimizer=True))
    assert sent == pytest.approx(hlo.bytes_sent(text("mean")), rel=0.01)
    always = hlo.collectives(hlo.outside_conditionals(text("diloco", shard_optimizer=True)))
    assert all(size < 100 and group != 4 for _, size, group in always)


def centered_loss(params, batch, _):
    """It communicates, so its gradient depends on the replicas' weights."""
    hidden = batch["x"] @ params["rows"] * params["short"][0]
    hidden -= lax.pmean(hidden.mean(0), fnpar.REPLICA_AXES)
    losses = jnp.tanh(hidden).sum(1) ** 2
    return (losses * batch["mask"]).sum() / jnp.maximum(batch["mask"].sum(), 1)


@pytest.mark.parametrize(
    ("layout", "is_counted"),
    [("one_each", True), *slow(("two_each", False), ("one_device", True), ("split", True))],
)
def test_a_sharded_gradient_is_added_up_in_slices(layout, is_counted):
    mask = (RANDOM.random(32) < 0.6) & (np.arange(32) < 24) | (not is_counted)
    batch = {"x": RANDOM.normal(size=(32, 23)).astype("f4") / 4, "mask": mask}

    @fnpar.parallelize(static_argnames="shard")
    def accumulate(state, batch, shard):
        count = (lambda part: part["mask"].sum()) if is_counted else None
        options = {"microbatches": 2, "count": count, "shard": shard}
        result = fnpar.gradients(centered_loss, state, batch, **options)
        return state.apply_gradients(result.grads, weight=result.weight), result.loss

    def run(shard):
        strategy = strategies.mean(optax.sgd(0.1, 0.9), shard_optimizer=shard)
        state, loss = accumulate(create(strategy, **LAYOUTS[layout]()), batch, shard)
        return state, (state.params, loss)

    state, result = run(True)
    assert_close(result, run(False)[1])
    if layout == "one_each":
        lines = accumulate.lower(state, batch, True).as_text().splitlines()
        loop = next(line for line in lines if "stablehlo.while" in line)
        assert "tensor<6x6xf32>" in loop
        assert sum("stablehlo.reduce_scatter" in line for line in lines) == 3


@pytest.mark.slow
def test_a_step_sees_whole_leaves_and_may_update_in_a_loop():
    @fnpar.parallelize
    def twice(state, grads):
        def one(state, own):
            return state.apply_gradients(own), None

        state, _ = lax.scan(one, state, grads)
        return state, optax.tree.get(state.strategy_state, "mu")["rows"]

    state, mu = twice(create(strategies.mean(CLIPPED, shard_optimizer=True)), GRADS[0])
    turns = [{name: x[i::2].repeat(2, 0) for name, x in GRADS[0].items()} for i in (0, 1)]
    params, wanted = by_optax(CLIPPED, turns)
    assert_close((state.params, mu), (params, optax.tree.get(wanted, "mu")["rows"]))


@pytest.mark.slow
def test_short_floats_travel_as_they_are():
    params, grads = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (PARAMS, GRADS[:1]))
    whole, sharded = (
        trained(create(strategies.mean(NESTEROV, shard_optimizer=x), params=params), grads)
        for x in (False, True)
    )
    assert_close(*jax.tree.map(np.float32, (sharded.params, whole.params)), atol=0.02)
    assert "xf32>" not in "".join(
        x for x in step.lower(sharded, grads[0]).as_text().splitlines() if "all_to_all" in x
    )


@pytest.mark.slow
def test_a_warm_start_new_weights_and_a_resize_keep_the_padding(tmp_path):
    def run(**option):
        state = fnpar.warm_start(create(KINDS["schedule_free"](**option)), tmp_path, optimizer=True)
        state = state.replace(params=jax.tree.map(lambda x: x + 1, state.params)).resized(8)
        return trained(state, GRADS[1:2]).for_evaluation().params

    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(trained(create(KINDS["schedule_free"](shard_optimizer=True)), GRADS[:1]))
    assert_close(run(shard_optimizer=True), run())


def test_what_cannot_be_sharded_is_refused():
    sgd = optax.sgd(0.1, 0.9)
    sharded = strategies.mean(sgd, shard_optimizer=True)

    def lower(strategy, **options):
        def accumulate(state, x):
            result = fnpar.gradients(
                lambda w, x, _: w["even"].sum() * x.sum(), state, x, shard=True
            )
            return state.apply_gradients(result.grads), {}

        state = create(strategy, make=fnpar.TrainState.abstract, **options)
        fnpar.parallelize(accumulate).lower(state, np.ones(4, "f4"))

    for call, message in {
        lambda: strategies.adasum(sgd, shard_optimizer=True): "there is no outer one",
        lambda: strategies.mean(sgd, shard_optimizer="yes"): "must be True or False",
        lambda: fnpar.distributed_optimizer(sharded, "i"): "needs fnpar.TrainState",
        lambda: lower(strategies.mean(sgd)): "keeps its optimizer whole",
        lambda: lower(strategies.adascale(sgd, shard_optimizer=True)): "needs each one's own",
        lambda: lower(sharded, insight=True): "insight=False",
    }.items():
        with pytest.raises(fnpar.UsageError, match=message):
            call()


@pytest.mark.parametrize("shape", [strategies.synchronous, strategies.local])
def test_a_rule_that_would_send_more_is_refused(shape):
    outer = {"outer": NESTEROV} if shape is strategies.local else {}
    for rule in (
        rules.one_bit(),
        rules.mean(wire="bfloat16"),
        rules.adasum(wire="int8"),
        rules.adasum(group_size=2),
        rules.two_level(rules.mean(), rules.adasum(), group_size=2),
        dataclasses.replace(rules.mean(), combine=lambda tree, state, **_: (tree, state)),
    ):
        with pytest.raises(fnpar.UsageError, match=r"would send more .* leave the option out"):
            shape(optax.sgd(0.1), rule, **outer, shard_optimizer=True)


@pytest.mark.slow
@pytest.mark.parametrize("shard_gradients", [False, True])
def test_beside_a_sparse_table_and_a_loss_scale_it_gathers_only_the_parameters(shard_gradients):
    table = fnpar.sparse.Table(rows=64, width=23, optimizer=fnpar.sparse.sgd(0.1), init=1.0)
    ids = RANDOM.integers(64, size=16).astype("i4")

    def loss(params, _, __, rows):
        return jnp.tanh(rows["t"] @ params["rows"] / 8).mean()

    @fnpar.parallelize(static_argnames="shard")
    def both(state, ids, shard):
        result = fnpar.gradients(loss, state, ids, microbatches=2, tables={"t": ids}, shard=shard)
        return state.apply_gradients(result.grads, tables=result.tables), {}

    def run(is_sharded):
        strategy = strategies.mean(NESTEROV, shard_optimizer=is_sharded)
        state = create(strategy, tables={"t": table}, precision=fnpar.Precision("float16"))
        text = both.lower(state, ids, is_sharded and shard_gradients).as_text()
        state, _ = both(state, ids, is_sharded and shard_gradients)
        return text, (state.params, state.tables["t"].to_numpy(), state.health.skipped)

    text, result = run(True)
    assert_close(result, run(False)[1])
    assert sum("all_gather" in x and "4x6x6xf32" in x for x in text.splitlines()) == 1
