"""A pipeline against a plain loop over the same layers."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.step import Schedule
from tests import hlo
from tests.step.programs.test_meshes import AUTO, EXPLICIT, make_mesh
from tests.sweeps import slow

RANDOM = np.random.default_rng(0)
LAYERS, WIDTH = 12, 16
PARAMS = {
    "stack": RANDOM.normal(size=(LAYERS, WIDTH, WIDTH)).astype(np.float32) / 4,
    "shared": RANDOM.normal(size=WIDTH).astype(np.float32),
}
X = RANDOM.normal(size=(24, WIDTH)).astype(np.float32)
SPECS = {"stack": P("stage"), "shared": P()}


def layer(shared, w, carried):
    """It gives NaN on zeros, reads a mask, and closes over a parameter."""
    x, mask = carried
    unit = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    return x + jnp.tanh(unit @ w * shared) * mask[:, None], mask


def looped(layer, stack, x, **_):
    return lax.scan(lambda x, w: (layer(w, x), None), x, stack)[0]


def loss(params, x, run=looped, **options):
    is_typed = jax.typeof(x).sharding.mesh.explicit_axes
    own = functools.partial(layer, PARAMS["shared"] if is_typed else params["shared"])
    y, _ = run(own, params["stack"], (x, x[:, 0] > -0.5), **options)
    return jnp.mean(jnp.square(y - 1) * x)


@functools.cache
def expected():
    return jax.jit(jax.value_and_grad(loss, (0, 1)))(PARAMS, X)


def assert_close(actual, wanted, atol=2e-6):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=atol, rtol=1e-5), actual, wanted
    )


def placed(mesh):
    params = {
        name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in PARAMS.items()
    }
    return params, jax.device_put(X, NamedSharding(mesh, P("data")))


@pytest.mark.parametrize(
    ("kind", "in_context", "stages", "options"),
    [
        (AUTO, False, 4, {"microbatches": 6}),
        *slow(
            (EXPLICIT, True, 2, {"microbatches": 3, "repeats": 2, "remat": True}),
            (AUTO, True, 3, {"microbatches": 2, "repeats": 2}),
            (AUTO, True, 2, {"microbatches": 4, "repeats": 6}),
            (AUTO, True, 6, {"microbatches": 12, "repeats": 2}),
            (AUTO, True, 2, {"microbatches": 1, "remat": jax.checkpoint_policies.dots_saveable}),
            (EXPLICIT, False, 4, {"microbatches": 4, "repeats": 3}),
            (EXPLICIT, True, 1, {"microbatches": 4, "repeats": 5}),
        ),
    ],
)
def test_under_plain_jit_it_is_the_loop_and_gathers_nothing(kind, in_context, stages, options):
    mesh = make_mesh(kind, data=2, stage=stages)
    piped = functools.partial(loss, run=fnpar.pipeline, **options)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        compiled = jax.jit(jax.value_and_grad(piped, (0, 1))).lower(*placed(mesh)).compile()
        value, (grads, by_x) = compiled(*placed(mesh))
    wanted, (wanted_grads, wanted_by_x) = expected()
    if kind == EXPLICIT:  # There a layer can close over constants only.
        grads["shared"] = wanted_grads["shared"]
    assert_close((value, grads, by_x), (wanted, wanted_grads, wanted_by_x))
    if stages > 1:
        text = compiled.as_text()
        assert {name for name, *_ in hlo.collectives(text)} == {"all-reduce", "collective-permute"}
        assert f"[{LAYERS},{WIDTH},{WIDTH}]" not in text.replace("\n", " ").split("ENTRY")[1]


@pytest.mark.parametrize(
    ("sizes", "replicas", "repeats"),
    [
        ({"data": 2, "stage": 2, "fsdp": 2}, 4, 3),
        *slow(
            ({"data": 1, "stage": 2, "fsdp": 4}, 2, 2), ({"data": 2, "stage": 4, "fsdp": 1}, 2, 1)
        ),
    ],
    ids=str,
)
def test_in_a_step_it_has_the_gradient_of_the_loop_and_skips_what_is_not_finite(
    sizes, replicas, repeats
):
    def piped(params, x, _):
        return loss(params, x, fnpar.pipeline, microbatches=3, repeats=repeats, remat=True)

    @fnpar.parallelize
    def step(state, x):
        result = fnpar.gradients(piped, state, x, microbatches=2)
        return state.apply_gradients(result.grads), result.loss

    state = fnpar.TrainState.create(
        PARAMS,
        fnpar.strategies.mean(optax.sgd(1.0)),
        mesh=make_mesh(**sizes),
        replicas=replicas,
        param_specs=fnpar.fully_sharded("fsdp", SPECS),
    )
    state, _ = step(state, X * (np.arange(len(X)) != 5)[:, None])
    assert int(state.health.skipped) == 1
    state, value = step(state, X)
    moved = jax.tree.map(np.subtract, PARAMS, jax.device_get(state.params))
    assert_close((value, moved), (expected()[0], expected()[1][0]))


@pytest.mark.parametrize(
    ("replicas", "repeats", "counts"),
    [(2, 1, [3, 1]), *slow((2, 2, [0, 2]), (4, 2, [3, 0, 1, 2]))],
    ids=str,
)
def test_layers_may_communicate_between_replicas_of_unequal_weights(replicas, repeats, counts):
    def centered(w, x):
        hidden = x / jnp.linalg.norm(x, axis=1, keepdims=True) @ w
        return x + jnp.tanh(hidden - lax.pmean(hidden.mean(0), fnpar.REPLICA_AXES))

    def total(stack):
        """All replicas at once. Each microbatch has statistics of its own."""

        def one(x, w):
            hidden = x / jnp.linalg.norm(x, axis=3, keepdims=True) @ w
            return x + jnp.tanh(hidden - hidden.mean((0, 1), keepdims=True)), None

        y = lax.scan(one, X.reshape(replicas, -1, 2, WIDTH), stack)[0]
        return jnp.average(jnp.square(y).mean((1, 2, 3)), weights=np.float32(counts))

    @fnpar.parallelize
    def step(state, batch):
        def own(stack):
            return jnp.square(fnpar.pipeline(centered, stack, batch[0], 2, repeats=repeats)).mean()

        return state.apply_gradients(jax.grad(own)(state.params), weight=batch[1][0]), {}

    stack, strategy = PARAMS["stack"][:4], fnpar.strategies.mean(optax.sgd(1.0))
    options = {"mesh": make_mesh(data=2, stage=2), "replicas": replicas, "param_specs": P("stage")}
    state = fnpar.TrainState.create(stack, strategy, **options)
    state, _ = step(state, (X, np.float32(counts)))
    assert_close(stack - np.asarray(state.params), jax.jit(jax.grad(total))(stack))


def test_without_the_axis_any_batch_runs_and_exports():
    def forward(x):
        return fnpar.pipeline(lambda w, x: jnp.tanh(x @ w), PARAMS["stack"], x, repeats=2)

    wanted = functools.reduce(lambda x, w: np.tanh(x @ w), PARAMS["stack"], X.astype(float))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {WIDTH}"), np.float32)
    assert_close(forward(X), wanted)
    assert_close(forward(X[:3]), wanted[:3])
    assert_close(jax.export.export(jax.jit(forward))(shape).call(X[:5]), wanted[:5])


@pytest.mark.parametrize(("stages", "repeats"), [(2, 2), *slow((1, 1), (4, 1))])
def test_keys_depend_on_the_layer_and_the_microbatch_alone(stages, repeats):
    key, own = jax.random.key(3), jax.random.split(jax.random.key(4), 6)

    def noting(number, carried, key):
        return carried[0].at[:, number].set(jax.random.bits(key)), carried[1]

    x = np.zeros((6, 4), np.uint32), own
    with jax.set_mesh(make_mesh(stage=stages)):
        drawn, kept = fnpar.pipeline(noting, np.arange(4), x, 3, repeats=repeats, key=key)
    for row, number in itertools.product(range(6), range(4)):
        folded = jax.random.fold_in(jax.random.fold_in(key, number), row % 3)
        assert np.asarray(drawn)[row, number] == jax.random.bits(folded)
    np.testing.assert_array_equal(jax.random.key_data(kept), jax.random.key_data(own))


@pytest.mark.slow
def test_stacked_streams_of_nnx_differ_by_microbatch_replica_and_step():
    stack = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 4)
    )
    graph, streams = nnx.split(stack)

    def drop(own, x):
        return nnx.merge(graph, own, copy=True)(x)

    @fnpar.parallelize
    def step(state, x):
        y = fnpar.pipeline(drop, state.extras, x, 2, repeats=2)
        return state.apply_gradients(state.params), fnpar.PerReplica(y)

    strategy, mesh = fnpar.strategies.mean(optax.sgd(1.0)), make_mesh(data=2, stage=2)
    state, rows = fnpar.TrainState.create(X, strategy, mesh=mesh, extras=streams), set()
    for _ in range(2):
        state, y = step(state, np.ones((4, 512), np.float32))
        rows |= {row.tobytes() for row in np.asarray(y).reshape(4, -1)}
    assert len(rows) == 8


def test_short_floats_add_up_in_float32():
    """In bfloat16, a sum of ones stops at 256."""

    def total(stack, shared):
        x = jnp.zeros(512, jnp.bfloat16)
        return fnpar.pipeline(lambda w, x: x + w + shared, stack, x, 512).sum()

    with jax.set_mesh(make_mesh(data=2, stage=2)):
        zeros = jnp.zeros(2, jnp.bfloat16)
        stack, shared = jax.jit(jax.grad(total, (0, 1)))(zeros, zeros[0])
    assert (stack.tolist(), shared.tolist()) == ([512, 512], 1024)


@pytest.mark.parametrize("repeats", [1, 2])
def test_no_tick_keeps_a_copy_of_weights_and_remat_keeps_only_inputs(repeats):
    def dense(w, x):
        return jnp.sin(jnp.sin(x @ w.astype(x.dtype).T))

    def kept(layer, **options):
        """By the forward pass, in values."""
        run = functools.partial(fnpar.pipeline, layer, microbatches=8, repeats=repeats, **options)
        shapes = jax.ShapeDtypeStruct((4, 512, 512), "f2"), jax.ShapeDtypeStruct((8, 512), "f4")
        with jax.set_mesh(make_mesh(stage=2)):
            backward = jax.eval_shape(lambda *x: jax.vjp(run, *x)[1], *shapes)
        return sum(x.size for x in jax.tree.leaves(backward)) - 4 * 512 * 512

    inputs = Schedule(2, 8, repeats).ticks * 4 // repeats * 512
    assert inputs <= kept(dense, remat=True) < 2 * inputs
    assert inputs <= kept(jax.checkpoint(dense)) < 2 * inputs
    assert 2 * inputs < kept(dense) < 4 * inputs


@pytest.mark.slow
def test_second_derivatives_are_those_of_the_loop():
    def curvature(run):
        def total(stack):
            return run(lambda w, x: jnp.tanh(x @ w), stack, X, microbatches=4, repeats=2).mean()

        return jax.jit(lambda w: jax.jvp(jax.grad(total), (w,), (w,))[1])(PARAMS["stack"])

    wanted = curvature(looped)
    with jax.set_mesh(make_mesh(stage=2)):
        assert_close(curvature(fnpar.pipeline), wanted)


def test_every_schedule_takes_each_microbatch_through_the_runs_in_order():
    for stages, count, repeats in itertools.product((2, 3, 4, 6), (1, 4, 7, 12), (1, 2, 3, 4)):
        schedule = Schedule(stages, count, repeats)
        ticks = np.arange(schedule.ticks + 5)[:, None]
        real, microbatch, run = np.broadcast_arrays(*schedule.turn(ticks, np.arange(stages)))
        assert real[-6].any()
        assert not real[-5:].any()
        for number in range(count):
            when, where = np.nonzero(real & (microbatch == number))
            assert run[when, where].tolist() == list(range(stages * repeats))
            assert set(np.diff(when)) == {1}
        if repeats == 1 or count % stages == 0:
            assert schedule.idle_share == pytest.approx(
                (stages - 1) / (repeats * count + stages - 1)
            )
        slots = np.array([schedule.slot(n) for n in range(stages * repeats)])
        for own in (*slots.reshape(stages, repeats), *slots.reshape(repeats, stages).T):
            assert sorted(own) == list(range(repeats))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"microbatches": 5}, r"24 examples, .* 5 microbatches; use one of \[1, 2, 3, 4, 6"),
        ({"repeats": 4}, r"12 layers do not split into stages x repeats = 2 x 4"),
        ({"microbatches": 0}, "microbatches"),
        ({"remat": "all"}, "remat='all' must be"),
        ({"stacked_params": PARAMS}, r"\['shared'\] has shape \(16,\) and .*close over"),
        ({"x": (X, 1.0)}, r"x\[1\] has shape \(\)"),
        ({"layer": lambda w, x: x[:, :2]}, "after a layer"),
        ({"layer": lambda w, x: x.astype("float16")}, "after a layer"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    arguments = {"layer": lambda w, x: x @ w, "stacked_params": PARAMS["stack"], "x": X} | changes
    with (
        jax.set_mesh(make_mesh(stage=2)),
        pytest.raises((fnpar.UsageError, TypeError), match=message),
    ):
        fnpar.pipeline(**arguments)


@pytest.mark.slow
def test_a_step_that_is_written_for_explicit_axes_runs_one():
    def dense(w, x):
        return jnp.tanh(x @ w)

    @fnpar.parallelize
    def step(state, x):
        def total(stack):
            return fnpar.pipeline(dense, stack, jax.reshard(x, P(None, "model")), 2).mean()

        return state.apply_gradients(jax.grad(total)(state.params)), {}

    stack, mesh = PARAMS["stack"], make_mesh(EXPLICIT, data=2, stage=2, model=2)
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create(stack, strategy, mesh=mesh, param_specs=P("stage", "model"))
    wanted = jax.grad(lambda w: looped(dense, w, X).mean())(stack)
    assert_close(stack - np.asarray(step(state, X)[0].params), wanted)


def test_closing_over_an_array_on_explicit_axes_is_explained():
    def closing(params, x):
        return fnpar.pipeline(lambda w, x: x @ w * params["shared"], params["stack"], x, 2)

    with pytest.raises(fnpar.UsageError, match="cannot close over an array on a mesh"):
        jax.jit(closing).trace(*placed(make_mesh(EXPLICIT, data=2, stage=2)))
