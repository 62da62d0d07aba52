"""Plain Orbax reads all that fnpar saves, and a run starts from what plain Orbax saved."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training import train_state
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fnpar
from tests.checkpoints import support
from tests.checkpoints.support import flip, largest, snapshot, state_at
from tests.cli.conftest import cli  # noqa: F401
from tests.replicas import assert_close, assert_same_bits, mesh_of

ADAM = optax.adam(optax.linear_schedule(0.1, 0, 10))
PARAMS = {"dense": {"kernel": np.ones((3, 40), np.float32), "bias": np.ones(40, np.float32)}}
ZEROS = jax.tree.map(np.zeros_like, PARAMS)


def gradient(params):
    return jax.tree.map(lambda x: x * jnp.arange(x.shape[-1]), params)


@jax.jit
def plain_step(state):
    return state.apply_gradients(grads=gradient(state.params))


def save(folder, tree):
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(folder, tree)
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The folder of a Flax program with steps 2 and 3, and its state after one more."""
    folder = tmp_path_factory.mktemp("old")
    state = plain_step(train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=ADAM))
    with ocp.CheckpointManager(folder) as manager:
        for step in (2, 3):
            manager.save(step, args=ocp.args.StandardSave(state := plain_step(state)))
    return folder, state


def test_moments_that_are_not_finite_are_refused(tmp_path):
    adam, schedule = ADAM.init(PARAMS)
    damaged = adam._replace(nu=jax.tree.map(lambda x: x + np.inf, adam.nu)), schedule
    folder = save(tmp_path / "old", {"params": PARAMS, "opt_state": damaged})
    state = fnpar.TrainState.create(ZEROS, fnpar.strategies.mean(ADAM), mesh=mesh_of(2))
    with pytest.raises(fnpar.UsageError, match=r"an infinity at .*nu.*without `optimizer`"):
        fnpar.warm_start(state, folder, optimizer=True)


def test_plain_orbax_reads_the_whole_state_under_its_names(folder):
    with ocp.CheckpointManager(folder) as manager:
        items = dict.fromkeys(("params", "state"), ocp.args.StandardRestore())
        read = manager.restore(3, args=ocp.args.Composite(**items))
    state = state_at(3)
    assert read.state.keys() == {"step", "seed", "health", "strategy_state"}
    adam = read.state["strategy_state"]["optimizer"][0]
    assert_same_bits(adam["nu"], state.per_replica["strategy_state"].optimizer[0].nu)
    assert_same_bits((read.params, read.state["step"]), (state.params, state.step))
    assert len(jax.tree.leaves(dict(read))) == len(jax.tree.leaves(state))


@pytest.mark.parametrize(
    "strategy",
    [
        fnpar.strategies.mean(optax.chain(optax.clip(1e9), ADAM)),
        fnpar.strategies.local_sgd(ADAM, 2),
    ],
    ids=["shared", "for each replica"],
)
def test_a_migrated_run_takes_the_step_that_the_old_one_would_have(old, strategy):
    (folder, saved), before = old, snapshot(old[0])
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    specs = {"dense": {"kernel": P(None, "model"), "bias": P()}}
    given = fnpar.TrainState.create(ZEROS, strategy, mesh=mesh, replicas=4, param_specs=specs)
    state = fnpar.warm_start(given, folder, optimizer=True, step=True, donate=True)
    assert given.params["dense"]["kernel"].is_deleted()
    assert state.params["dense"]["kernel"].sharding.spec == P(None, "model")
    assert_same_bits(state.params, saved.params)

    step = fnpar.parallelize(lambda state, _: (state.apply_gradients(gradient(state.params)), {}))
    state = fnpar.fit(step, state, np.zeros(4), batch_size_per_replica=1, steps=4, progress=False)
    assert_close(state.params, plain_step(saved).params)
    assert snapshot(folder) == before


def create(params=ZEROS, optimizer=ADAM, **options):
    strategy = fnpar.strategies.mean(optimizer)
    return fnpar.TrainState.create(params, strategy, mesh=mesh_of(1), **options)


@pytest.fixture(scope="module")
def new():
    return create()


def test_the_parameters_alone_and_the_step_without_the_optimizer(old, new):
    folder, saved = old
    for path in (folder, folder / "3", folder / "3" / "default"):
        assert_same_bits(fnpar.Checkpointer(path).restore_params(PARAMS), saved.params)
    earlier = fnpar.Checkpointer(folder).restore_params(PARAMS, step=2)
    assert_same_bits(fnpar.warm_start(new, folder / "2").params, earlier)

    state = fnpar.warm_start(new, folder, step=7)
    adam, schedule = state.strategy_state.optimizer
    assert (state.step, schedule.count, adam.count, adam.mu["dense"]["bias"].any()) == (7, 7, 0, 0)
    assert (new.step, new.replace(step=100).step) == (0, 100)
    assert new.replace(step=100).step.sharding == new.step.sharding


def test_an_optimizer_that_remembers_its_start_starts_at_the_new_parameters(old):
    state = fnpar.warm_start(create(optimizer=optax.contrib.madgrad(0.1)), old[0])
    assert_same_bits(
        state.strategy_state, create(old[1].params, optax.contrib.madgrad(0.1)).strategy_state
    )


def test_an_nnx_model_with_statistics_in_another_type_among_several_items(tmp_path):
    def model(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(2, 3, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    saved = model(1)
    saved.layers[0].kernel.set_value(saved.layers[0].kernel[...].astype(jnp.bfloat16))
    saved.layers[1].mean[...] += 5
    items = {"model": ocp.args.StandardSave(nnx.state(saved)), "notes": ocp.args.JsonSave({})}
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(12, args=ocp.args.Composite(**items))
    params, statistics = nnx.state(model(0), nnx.Param, nnx.BatchStat)
    state = fnpar.warm_start(create(params, model_state=statistics), tmp_path, step=True)
    kernel = state.params["layers"][0]["kernel"][...]
    assert_same_bits(kernel, saved.layers[0].kernel[...].astype(jnp.float32))
    assert (state.step, *state.model_state["layers"][1]["mean"][...]) == (12, 5, 5, 5)


def test_of_two_trees_that_fit_one_must_be_named(tmp_path, new):
    folder = save(tmp_path / "two", {"online": ZEROS, "ema": PARAMS, "done": 5, "rate": 0.5})
    with pytest.raises(fnpar.UsageError, match=r"several trees.*ema, online"):
        fnpar.warm_start(new, folder)
    state = fnpar.warm_start(new, folder, params="ema", step="done")
    assert_same_bits((state.params, state.step), (PARAMS, np.int32(5)))
    with pytest.raises(fnpar.UsageError, match="no number named 'step'"):
        fnpar.warm_start(new, folder, params="ema", step=True)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        (PARAMS | {"head": np.ones(2)}, {}, "head: saved, none here"),
        ({"dense": {"kernel": np.ones((3, 40))}}, {}, r"\['bias'\]: not in the checkpoint"),
        ({"dense": {"kernel": np.ones(3), "bias": np.ones(40)}}, {}, r"kernel: float64\[3\] saved"),
        ({"other": np.ones(3)}, {}, "nothing with the keys.*It holds other"),
        (PARAMS, {"optimizer": True}, "nothing with the keys of the state's optimizer"),
        (
            {"params": PARAMS, "opt_state": optax.sgd(1, 0.9).init(PARAMS)},
            {"optimizer": True},
            r"(?s)does not fit the state's optimizer.*\.mu",
        ),
        (PARAMS, {"step": 2**31}, "at most 2,147,483,647 steps"),
        (None, {}, "no Orbax checkpoint"),
    ],
)
def test_what_does_not_fit_is_named_and_costs_no_state(tmp_path, new, tree, options, message):
    folder = save(tmp_path / "saved", tree) if tree else tmp_path
    with pytest.raises(fnpar.UsageError, match=message):
        fnpar.warm_start(new, folder, donate=True, **options)
    assert_same_bits(new.params, ZEROS)


def test_another_run_of_fnpar_is_verified(folder):
    given = create(support.PARAMS)
    state = fnpar.warm_start(given, folder, step=True)
    assert_same_bits((state.params, state.step), (state_at(3).params, np.int32(3)))
    flip(largest(folder / "3" / "params"))
    with pytest.raises(fnpar.UsageError, match="3 is damaged"):
        fnpar.warm_start(given, folder)
    aside = (folder / "3").rename(folder / "damaged-3")
    flip(file := largest(aside / "params"))
    file.write_bytes(file.read_bytes() + b" ")  # Which Orbax does not notice.
    for path in (aside, aside / "params"):
        with pytest.raises(fnpar.UsageError, match="damaged-3 is damaged: params/"):
            fnpar.warm_start(given, path)


class Classifier(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(10)(x.reshape(len(x), -1))


def classifier():
    return Classifier()


def test_a_config_goes_on_from_a_linen_program(cli):  # noqa: F811
    params = {"Dense_0": {"kernel": np.zeros((64, 10), "f"), "bias": np.arange(10, dtype="f")}}
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1, 0.9))
    trace = optax.TraceState(jax.tree.map(lambda x: np.full_like(x, 1e6), params))
    save(Path("old").absolute(), state.replace(step=40, opt_state=(trace, optax.EmptyState())))
    Path("own.toml").write_text(f"""
        data = {{ name = "digits", batch_size_per_replica = 4 }}
        model = {{ name = "{__name__}:classifier" }}
        optimizer = {{ name = "sgd", learning_rate = 1e-6, momentum = 0.9, clip_norm = 1 }}
        strategy = {{ name = "mean" }}
        run = {{ steps = 41, insight = false }}
        warm_start = {{ path = "old", optimizer = true, step = true }}
    """)
    code, _, errors = cli("train", "own.toml", "--out", "run")
    assert code == 0, errors
    (line,) = Path("run/metrics.jsonl").read_text().splitlines()
    assert json.loads(line)["step"] == 41
    with ocp.StandardCheckpointer() as orbax:
        read = orbax.restore(Path("run/checkpoints/41/params").absolute())
    assert_close(read["params"]["Dense_0"]["bias"]["value"], np.arange(10) - 0.9)
