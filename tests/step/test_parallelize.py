import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType

import fnpar
from tests import hlo
from tests.problem import batch_at, create, gradient, initial_params, loss_fn, share, train_step
from tests.replicas import assert_close, assert_copies_agree, mesh_of, put

MEAN = fnpar.strategies.mean(optax.sgd(0.1))
ADASUM = fnpar.strategies.adasum(optax.adam(0.05))
DEVICES = pytest.mark.parametrize("devices", [1, 2, 4])


@DEVICES
def test_each_replica_sees_its_slice_its_gradient_and_the_others(devices):
    @fnpar.parallelize
    def step(state, batch):
        own = {
            "x": batch["x"],
            "grads": jax.grad(loss_fn)(state.params, batch),
            "index": lax.axis_index(fnpar.REPLICA_AXES),
        }
        return state, (fnpar.PerReplica(own), lax.pmean(batch["x"].mean(), fnpar.REPLICA_AXES))

    batch = batch_at(0)
    _, (own, mean) = step(create(MEAN, devices), batch)
    assert own["index"].tolist() == [0, 1, 2, 3]
    assert_close(own["x"], batch["x"].reshape(4, 6, 5))
    grads = [gradient(initial_params(), share(batch, r, 4)) for r in range(4)]
    assert_close(own["grads"], jax.tree.map(lambda *x: np.stack(x), *grads))
    assert_close(mean, batch["x"].mean())


@DEVICES
def test_a_gradient_through_a_collective_is_that_of_the_whole_batch(devices):
    """As in synchronized BatchNorm."""

    def loss(params, batch, center):
        hidden = jnp.tanh(batch["x"] @ params["w"] + params["b"])
        return jnp.mean((hidden - center(hidden.mean(0)) - batch["y"]) ** 2)

    @fnpar.parallelize
    def step(state, batch):
        def center(x):
            return fnpar.collectives.mean(x, fnpar.REPLICA_AXES)

        return state.apply_gradients(jax.grad(loss)(state.params, batch, center)), {}

    state, _ = step(create(MEAN, devices), batch_at(0))
    grads = jax.grad(loss)(initial_params(), batch_at(0), lambda x: x)
    assert_close(state.params, jax.tree.map(lambda p, g: p - 0.1 * g, initial_params(), grads))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_weighted_mean_inside_the_loss_gives_the_real_examples_gradient(devices):
    def loss(params, batch, center):
        hidden, mask = jnp.tanh(batch["x"] @ params["w"] + params["b"]), batch["mask"][:, None]
        count = jnp.maximum(mask.sum(), 1)
        errors = (hidden - center((hidden * mask).sum(0) / count, mask.sum()) - batch["y"]) ** 2
        return (errors * mask).sum() / count

    @fnpar.parallelize
    def step(state, batch):
        def center(x, count):
            return fnpar.collectives.mean(x, fnpar.REPLICA_AXES, weight=count)

        grads = jax.grad(loss)(state.params, batch, center)
        everyone = fnpar.collectives.all_gather(batch["mask"].sum(), fnpar.REPLICA_AXES)
        return state.apply_gradients(grads, weight=batch["mask"].sum()), fnpar.PerReplica(everyone)

    batch = batch_at(0) | {"mask": (np.arange(6) < np.array([[6], [1], [0], [3]])).ravel()}
    state, counts = step(create(MEAN, devices), batch)
    grads = jax.grad(loss)(initial_params(), batch, lambda x, count: x)
    assert_close(state.params, jax.tree.map(lambda p, g: p - 0.1 * g, initial_params(), grads))
    assert counts.tolist() == [[6, 1, 0, 3]] * 4


def test_under_an_outer_scan_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])
    state = fnpar.TrainState.create(initial_params(), MEAN, mesh=mesh)
    batches = jax.tree.map(lambda *x: np.stack(x), batch_at(0), batch_at(1))
    scanned, _ = jax.jit(lambda *args: lax.scan(train_step, *args))(state, batches)
    assert_close(
        scanned.params, train_step(train_step(state, batch_at(0))[0], batch_at(1))[0].params
    )


def test_metrics():
    @fnpar.parallelize
    def step(state, batch):
        weight, value = batch[0]
        metrics = {
            "mean": value,
            "vector": value * jnp.arange(2),
            "n": jnp.int8(100),
            "any": value > 1,
        }
        return state.apply_gradients(state.params, weight=weight), metrics

    _, metrics = step(create(MEAN), np.float32([[1, 1], [3, 5], [0, np.nan], [4, 2]]))
    expected = {"mean": 3.0, "vector": [0.0, 3.0], "n": 300, "any": 2}
    assert jax.tree.map(lambda x: x.tolist(), metrics) == expected


def test_stacked_metrics_need_no_collective():
    step = fnpar.parallelize(lambda state, x: (state, fnpar.PerReplica(x.sum())))
    assert not hlo.collectives(step.lower(create(MEAN), np.ones(8)).compile().as_text())


def test_other_arguments_are_replicated_or_static():
    traces = []

    @fnpar.parallelize(static_argnames="mode")
    def step(state, batch, offset, mode="add", *, scale=1):
        traces.append(mode)
        return state, {"value": (offset.sum() if mode == "add" else offset.prod()) * scale}

    state, offset = create(MEAN), np.float32([2, 5])
    calls = [((), {}), (("mul",), {}), (("mul",), {}), ((), {"mode": "add", "scale": 3})]
    values = []
    for args, kwargs in calls:
        state, metrics = step(state, None, offset, *args, **kwargs)
        values.append(metrics["value"])
    assert (values, traces) == ([7, 10, 10, 21], ["add", "mul", "add"])


@pytest.mark.parametrize("replicas", [2, 4])
def test_one_compilation_whatever_the_arrays_come_as(replicas, caplog):
    traces = []

    @fnpar.parallelize
    def counted(state, batch):
        traces.append(None)
        state, metrics = train_step.__wrapped__(state, batch)
        return state.replace(extras={"calls": 1.0}), metrics

    state = create(ADASUM, replicas=replicas, extras={"calls": 0.0})
    mesh = state.mesh
    with jax.log_compiles():
        for convert in (
            dict,
            jax.device_put,
            lambda b: put(b, mesh),
            lambda b: put(b, mesh, "data"),
        ):
            state, _ = counted(state, convert(batch_at(0)))
        state, _ = counted(jax.device_get(state), batch_at(0))
        counted(state.replace(extras={"calls": 2.0}), batch_at(0))
    assert len(traces) == caplog.text.count("Finished XLA compilation of jit(counted)") == 1


def test_a_pytree_of_states():
    @fnpar.parallelize
    def step(states, batch):
        stepped = {name: train_step.__wrapped__(state, batch) for name, state in states.items()}
        return {name: state for name, (state, _) in stepped.items()}, stepped["b"][1]

    batch = batch_at(0) | {"weight": np.float32([1, 2, 0, 4])}
    states, metrics = step({"a": create(MEAN), "b": create(ADASUM)}, batch)
    for name, strategy in [("a", MEAN), ("b", ADASUM)]:
        alone, expected = train_step(create(strategy), batch)
        assert_close((states[name].params, metrics), (alone.params, expected))


def test_several_updates_in_a_scan():
    @fnpar.parallelize
    def step(state, batches):
        return lax.scan(train_step.__wrapped__, state, jax.tree.map(lambda x: x[0], batches))

    batches = [batch_at(step) for step in range(3)]
    stacked = jax.tree.map(lambda *x: np.stack([b.reshape(4, 6, -1) for b in x], 1), *batches)
    state, _ = step(create(ADASUM), stacked)
    expected = create(ADASUM)
    for batch in batches:
        expected, _ = train_step(expected, batch)
    assert_close((state.step, state.params), (3, expected.params))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_meshes_with_other_axes_and_types(kind):
    mesh = jax.make_mesh((2, 2), ("other", "data"), (kind, kind), devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        state = fnpar.TrainState.create(initial_params(), ADASUM, mesh=mesh, replicas=4)
        state, _ = train_step(state, put(batch_at(0), mesh, "data"))
    state, _ = train_step(state, batch_at(1))
    assert_copies_agree(state)
    expected, _ = train_step(train_step(create(ADASUM), batch_at(0))[0], batch_at(1))
    assert_close(state.params, expected.params)


def test_bfloat16_parameters_stay_so():
    for strategy in (MEAN, ADASUM):
        start = create(strategy, params=initial_params(jnp.bfloat16))
        state, _ = train_step(start, batch_at(0) | {"weight": np.float32([1, 2, 3, 4])})
        assert jax.tree.map(jax.typeof, state).params == jax.tree.map(jax.typeof, start).params
        assert not np.array_equal(state.params["w"], start.params["w"])


def test_many_queued_steps_do_not_deadlock():
    state, batch = create(MEAN, 4), put(batch_at(0), mesh_of(4), "data")
    for _ in range(600):
        state, _ = train_step(state, batch)
    assert state.step == 600


def test_many_steps_in_turn_do_not_deadlock():
    state, batch = create(MEAN, 4), put(batch_at(0), mesh_of(4), "data")
    steps = [fnpar.parallelize(train_step.__wrapped__) for _ in range(6)]
    for step in steps * 100:
        state, _ = step(state, batch)
    assert state.step == 600


def test_a_failed_call_is_raised_by_those_that_go_on_from_it_and_by_no_other():
    def checked(x):
        if x < 0:
            raise ArithmeticError("negative")
        return x

    @fnpar.parallelize(donate=False)
    def step(state, batch, x):
        x = jax.pure_callback(checked, x, x, vmap_method="sequential")
        return state.apply_gradients(jax.tree.map(lambda p: x * p, state.params)), {}

    def go_on(function, state, *args):
        for _ in range(20):
            state, _ = function(state, batch_at(0), *args)
        return state

    sound = create(MEAN, 2, 2)
    step(sound, batch_at(0), 1.0)
    failed, _ = step(sound, batch_at(0), -1.0)
    assert go_on(train_step, sound).step == go_on(step, sound, 1.0).step == 20
    with pytest.raises(jax.errors.JaxRuntimeError, match="negative"):
        go_on(step, failed, 1.0)


@pytest.mark.parametrize("devices", [2, 8, 256])
def test_lowering_for_accelerators_from_shapes(devices):
    params = {"w": jax.ShapeDtypeStruct((5, 3), "f4"), "b": jax.ShapeDtypeStruct((3,), "f4")}
    params["large"] = jax.ShapeDtypeStruct((512, 512), "bfloat16")
    mesh = AbstractMesh((devices,), ("data",))
    state = fnpar.TrainState.abstract(params, ADASUM, mesh=mesh, replicas=2 * devices)
    traced = train_step.trace(state, batch_at(0, 2 * devices))
    modules = {p: traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda", "tpu")}
    assert "custom_call @fnpar_" in modules["cpu"]
    assert "custom_call @fnpar_" not in modules["tpu"]
    assert "all_gather" in modules["cuda"]


def test_the_kernel_runs_on_shards():
    """XLA would gather a custom call's operands if it stood outside the manual region."""
    params = initial_params() | {"large": np.ones((256, 256), np.float32)}
    text = train_step.lower(create(ADASUM, 4, params=params), batch_at(0)).compile().as_text()
    assert "fnpar_" in text
    assert hlo.bytes_sent(text) <= 1.1 * 2 * 3 / 4 * params["large"].nbytes


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("field", ["params", "extras"])
def test_shared_state_cannot_drift(devices, field):
    @fnpar.parallelize
    def step(state, batch):
        return state.replace(**{field: jax.grad(loss_fn)(state.params, batch)}), {}

    with pytest.raises(fnpar.UsageError, match=rf"state\.{field}\['b'\].*one replica's own"):
        step(create(MEAN, devices, extras=initial_params()), batch_at(0))


def test_an_operation_whose_batching_rule_fails_needs_a_device_for_each_replica():
    negative = jax.custom_batching.custom_vmap(jnp.negative)

    @negative.def_vmap
    def refuse(*_):
        raise NotImplementedError("not today")

    step = fnpar.parallelize(lambda state, x: (state, fnpar.PerReplica(negative(x))))
    assert step(create(MEAN, 1, 1), np.float32([1, 2]))[1].tolist() == [[-1, -2]]
    step.lower(create(MEAN, 2, 2), np.float32([1, 2]))
    unsure = fnpar.parallelize(lambda state, x: (state.replace(extras=negative(x)), {}))
    with pytest.warns(UserWarning, match="cannot check"):
        unsure.lower(create(MEAN, 2, 2, extras=np.float32([0])), np.float32([1, 2]))
    with pytest.raises(fnpar.UsageError, match=r"not today\. Use replicas=1, or wrap"):
        step.lower(create(MEAN, 1, 2), np.float32([1, 2]))


@pytest.mark.parametrize(
    ("step", "arguments", "error", "message"),
    [
        (lambda s, b: (s, {}), [np.ones(10)], fnpar.UsageError, "10 examples.*use 8 or 12"),
        (lambda s, b: (s, {}), [{"rate": 0.1}], fnpar.UsageError, r"\['rate'\] has no leading"),
        (lambda s, b, mode: (s, {}), [None, "train"], TypeError, "static_argnames"),
        (lambda s, b: s, [None], TypeError, r"must return \(state, metrics\)"),
        (lambda s, b: ({}, s), [None], TypeError, r"must return \(state, metrics\)"),
        (lambda s, b: (s, {"name": "x"}), [None], TypeError, r"metrics\['name'\]"),
        (lambda s, b: (s.replace(extras=1), {}), [None], fnpar.UsageError, "extras"),
        (lambda s, b: (s.synchronized(), {}), [None], fnpar.UsageError, "outside the step"),
        (lambda s, b: (s.apply_gradients({}), {}), [None], fnpar.UsageError, "structure"),
        (
            lambda s, b: (s.apply_gradients(jax.tree.map(jnp.sum, s.params)), {}),
            [None],
            fnpar.UsageError,
            r"gradient of \['b'\] has shape \(\)",
        ),
        (
            lambda s, b: (s.apply_gradients(s.params, weight=b), {}),
            [np.ones(8)],
            fnpar.UsageError,
            r"weight has shape \(2,\)",
        ),
        (
            lambda s, b: (s.apply_gradients(s.params, model_state={"m": 1.0}), {}),
            [None],
            fnpar.UsageError,
            "structure of model_state",
        ),
    ],
)
def test_mistakes(step, arguments, error, message):
    with pytest.raises(error, match=message):
        fnpar.parallelize(step)(create(MEAN), *arguments)


def test_mistakes_about_the_state_and_the_options():
    step = fnpar.parallelize(lambda state, batch: (state, {}))
    with pytest.raises(TypeError, match=r"must be a fnpar\.TrainState"):
        step(initial_params(), None)
    with pytest.raises(fnpar.UsageError, match="same mesh and replicas"):
        step([create(MEAN), create(MEAN, replicas=2)], None)
    with pytest.raises(fnpar.UsageError, match=r"'mod'.*\['mode'\]"):
        fnpar.parallelize(lambda state, batch, mode: None, static_argnames="mod")
