"""What runs under plain `jit` on a mesh runs in a step, and gives the same gradient."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.step.programs import indexing
from tests import reference
from tests.step.programs.support import (
    AUTO,
    COLUMNS,
    CUBE,
    EXPLICIT,
    SQUARE,
    W,
    X,
    make_mesh,
    name,
    on_mesh,
    step_of,
)
from tests.sweeps import slow


@pytest.fixture(autouse=True)
def _split_small_lookups_too(monkeypatch):
    monkeypatch.setattr(indexing, "SMALLEST_SPLIT", 0)


def ids(x):
    return (jnp.abs(x) * 5).astype(jnp.int32) % 8


def lookup(w, x, mesh):
    return jnp.tanh(w[ids(x)]).mean()


def cross_entropy(w, x, mesh):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, ids(x)[:, 0]).mean()


def dispatch(w, x, mesh):
    order = jnp.argsort(x[:, 0])
    sent = jnp.tanh(x @ w)[order]
    return (jnp.zeros_like(x).at[order].set(sent * sent) * x).mean()


def out_of_range(w, x, mesh):
    wide = jnp.tanh(x @ w)[:, :4] * jnp.take(w, ids(x)[:, 0] * 2 - 3, 0, mode="clip")[:, 4:]
    picked = jnp.take_along_axis(x @ w, ids(x)[:, :2] * 2, 1, mode="fill", fill_value=3.0)
    return (wide[:, :2] * picked).mean()


def own_row(w, x, mesh):
    """Under `vmap` this slice becomes a gather. The composite hides another."""
    look_up = lax.composite(lambda w, i: w[i], name="test.look_up")
    return jnp.tanh(x @ w * w[ids(x)[0, 0]] * look_up(lax.stop_gradient(w), ids(x)[:, 0])).mean()


def within_an_axis(w, x, mesh):
    """One axis of four devices splits two dimensions."""
    hidden = lax.with_sharding_constraint(x @ w, P(None, "t")).reshape(-1, 2, 4)
    picked = jnp.take_along_axis(hidden, ids(x).reshape(-1, 2, 4)[..., :2] % 4, 2)
    return jnp.square(picked).mean()


def jitted(w, x, mesh):
    sharding = NamedSharding(mesh, P("data", "t"))
    return jax.jit(jnp.tanh, out_shardings=sharding)(jax.device_put(x @ w, sharding)).mean()


def out_sharding(w, x, mesh):
    hidden = jnp.tanh(jnp.dot(x, w, out_sharding=P("data", "t")))
    return jnp.square(jnp.einsum("bi,ji->bj", hidden, w, out_sharding=P("data"))).mean()


def reshard(w, x, mesh):
    return jnp.tanh(x @ jax.sharding.reshard(w, NamedSharding(mesh, P()))).mean()


def inferred_specs(w, x, mesh):
    return jax.shard_map(lambda x, w: jnp.tanh(x @ w), out_specs=P("data", "t"))(x, w).mean()


def constraint(w, x, mesh):
    return jnp.tanh(lax.with_sharding_constraint(x @ w, P(mesh.axis_names))).mean()


def named_constraint(w, x, mesh):
    return jnp.tanh(lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P("data")))).mean()


def inner(w, x, mesh, rows="data"):
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(None, "t"), P(rows)), out_specs=P())
    def loss(w, x):
        carry, _ = lax.scan(lambda c, _: (jnp.sin(c), None), x @ w, length=2)
        return lax.pmean(jnp.square(carry).mean(), ("data", "t") if rows else "t")

    return loss(w, x)


def inner_over_the_other_axis(w, x, mesh):
    return inner(w, x, mesh, rows=None)


def inner_without_mesh(w, x, mesh):
    return inner(w, x, None)


def ragged(w, x, mesh):
    group = (x[:, 0] > 0).astype(jnp.int32)
    sizes = jnp.bincount(group, length=2)
    return jnp.tanh(lax.ragged_dot(x[jnp.argsort(group)], jnp.stack([w, -2 * w]), sizes)).mean()


def experts(w, x, mesh, rows=("data", "t")):
    """Each device has one expert, and sends half of each of its rows to each."""

    def route(w, x):
        x = lax.all_to_all(x, "t", 1, 0, tiled=True)
        x = lax.ragged_dot(x, w[None, :4], jnp.array([len(x)]))
        return lax.all_to_all(jnp.tanh(x), "t", 0, 1, tiled=True)

    options = {"in_specs": (P(None, "t"), P(rows)), "out_specs": P(rows), "check_vma": False}
    return (jax.shard_map(route, mesh=mesh, **options)(w, x) * x).mean()


def experts_with_data_last(w, x, mesh):
    return experts(w, x, mesh, ("t", "data"))


def ring(w, x, mesh):
    def shift(x):
        return lax.ppermute(x, "t", [(0, 1), (1, 0)])

    hidden = lax.with_sharding_constraint(x @ w, P(None, "t"))
    return (jax.shard_map(shift, in_specs=P(None, "t"), out_specs=P(None, "t"))(hidden) * x).mean()


def callbacks(w, x, mesh):
    jax.debug.callback(lambda _: None, x)
    x = jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    return jnp.tanh(x @ w).mean()


def control_flow(w, x, mesh):
    hidden = jnp.dot(x, w, out_sharding=P("data", "t"))
    hidden, _ = lax.scan(
        jax.checkpoint(lambda h, _: (jax.nn.relu(h) - 0.1, None)), hidden, length=2
    )
    turns = lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0)
    hidden = lax.cond(turns == 3, jnp.sin, jnp.cos, hidden)
    hidden = lax.platform_dependent(hidden, tpu=jnp.cos, default=jnp.tanh)
    solve = jax.sharding.auto_axes(jnp.linalg.solve, out_sharding=P())
    return hidden.mean() + solve(w, np.ones(8, np.float32)).mean() / 100


CASES = [
    (lookup, AUTO, CUBE, P("t", "f")),
    (cross_entropy, AUTO, CUBE, fnpar.fully_sharded("f", COLUMNS, min_size=1)),
    (out_sharding, EXPLICIT, SQUARE, COLUMNS),
    (constraint, AUTO, {"data": 2}, None),
    (named_constraint, AUTO, SQUARE, COLUMNS),
    (inner, AUTO, SQUARE, COLUMNS),
    (ragged, AUTO, {"data": 2}, None),
    (experts, AUTO, SQUARE, COLUMNS),
    (ring, AUTO, SQUARE, None),
    (callbacks, AUTO, SQUARE, COLUMNS),
    (control_flow, EXPLICIT, SQUARE, COLUMNS),
]
MORE = [
    (dispatch, AUTO, CUBE, P("f", "t")),
    (out_of_range, AUTO, CUBE, fnpar.fully_sharded("f", P("t"), min_size=1)),
    (lookup, AUTO, {"data": 2, "f": 4}, fnpar.fully_sharded("f", min_size=1)),
    (within_an_axis, AUTO, {"data": 2, "t": 4}, COLUMNS),
    (jitted, AUTO, SQUARE, COLUMNS),
    (lookup, AUTO, {"data": 1, "f": 2, "t": 2}, P("t", "f")),
    (lookup, AUTO, {"data": 2, "t": 4}, P("t")),
    (out_sharding, EXPLICIT, CUBE, COLUMNS),
    (out_sharding, (EXPLICIT, AUTO, EXPLICIT), CUBE, COLUMNS),
    (reshard, EXPLICIT, SQUARE, COLUMNS),
    (reshard, EXPLICIT, {"data": 2}, None),
    (inferred_specs, EXPLICIT, SQUARE, COLUMNS),
    (constraint, AUTO, CUBE, COLUMNS),
    (named_constraint, AUTO, {"data": 2}, None),
    (inner, EXPLICIT, SQUARE, COLUMNS),
    (inner, AUTO, CUBE, COLUMNS),
    (inner, AUTO, {"data": 2, "t": 1}, None),
    (inner_over_the_other_axis, AUTO, SQUARE, COLUMNS),
    (inner_without_mesh, AUTO, SQUARE, COLUMNS),
    (inner_without_mesh, EXPLICIT, SQUARE, COLUMNS),
    (ragged, AUTO, CUBE, P("f", "t")),
    (experts, AUTO, CUBE, COLUMNS),
    (experts_with_data_last, AUTO, SQUARE, COLUMNS),
    (callbacks, AUTO, {"data": 2}, None),
]
WAYS = [("adasum", 1), ("mean", 2), ("mean", 1), ("adasum", 2)]


@pytest.mark.parametrize(
    ("loss", "kind", "sizes", "spec", "rule", "per_device"),
    [
        *((*case, *WAYS[i % 2]) for i, case in enumerate(CASES)),
        *slow(*((*case, *WAYS[1 - i % 2]) for i, case in enumerate(CASES))),
        *slow(*((*case, *way) for case in CASES for way in WAYS[2:])),
        *slow((own_row, AUTO, CUBE, P("t", "f"), "adasum", 2)),
        *slow(*((*case, *way) for case in MORE for way in WAYS[:2])),
    ],
    ids=name,
)
def test_a_loss_has_the_gradient_that_it_has_under_jit(loss, kind, sizes, spec, rule, per_device):
    mesh, replicas = make_mesh(kind, **sizes), sizes["data"] * per_device
    options = {"trust": None} if rule == "adasum" else {}
    strategy = getattr(fnpar.strategies, rule)(optax.sgd(1.0), **options)
    state = fnpar.TrainState.create(W, strategy, mesh=mesh, replicas=replicas, param_specs=spec)
    placed = on_mesh(W, mesh, state.params.sharding.spec)
    state, value = step_of(loss, mesh)(state, X)

    plain = jax.jit(jax.value_and_grad(functools.partial(loss, mesh=mesh)))
    with jax.set_mesh(mesh):
        parts = [X] if rule == "mean" else np.split(X, replicas)
        values, grads = zip(
            *(plain(placed, on_mesh(x, mesh, P("data"))) for x in parts), strict=True
        )
    expected = reference.adasum(np.array(grads, np.float64).reshape(len(parts), -1))
    np.testing.assert_allclose(value, np.mean(np.array(values)), rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose((W - np.asarray(state.params)).ravel(), expected, atol=2e-6)


def test_a_whole_program_runs_under_set_mesh_with_explicit_axes(tmp_path):
    def run(mesh, loss, **options):
        def measure(state, x):
            return {"loss": jnp.zeros_like(x[:, 0]) + loss(state.params, x, mesh)}

        @fnpar.parallelize
        def step(state, x):
            value, grads = jax.value_and_grad(loss)(state.params, x, mesh)
            return state.apply_gradients(grads), {"loss": value}

        strategy = fnpar.strategies.local_sgd(optax.adam(0.01), period=2)
        state = fnpar.TrainState.create(W, strategy, mesh=mesh, replicas=4, **options)
        state, metrics = jax.jit(functools.partial(lax.scan, step))(state, np.stack([X, X]))
        folder = tmp_path / str(mesh.size)
        for steps in (3, 5):
            state = fnpar.fit(
                step, state, X, steps=steps, batch_size_per_replica=4, directory=folder
            )
        state = state.resized(2).replace(params=state.params * 2)
        found = fnpar.evaluate(measure, state, X, batch_size_per_replica=16)["loss"]
        return (
            found,
            float((metrics["loss"] * 2).sum() + state.step % 10),
            float(state.params.std()),
        )

    expected = run(make_mesh(data=1), lambda w, x, _: jnp.square(jnp.tanh(x @ w) @ w.T).mean())
    with jax.set_mesh(mesh := make_mesh(EXPLICIT, **SQUARE)):
        assert run(mesh, out_sharding, param_specs=COLUMNS) == pytest.approx(expected, rel=1e-4)


def test_explicit_axes_reach_microbatches_local_steps_and_evaluation():
    """With weights that the loss closes over, and a batch that is split before it is given."""
    mesh = make_mesh(EXPLICIT, **CUBE)
    frozen = on_mesh(W.T.copy(), mesh, P("f"))

    def errors(w, x):
        hidden = jnp.dot(x, frozen, out_sharding=P(("data", "f")))
        return jnp.square(jnp.dot(hidden, w, out_sharding=P(("data", "f"), "t"))).mean(1)

    def plain_errors(w, x):
        return jnp.square(x @ W.T @ w).mean(1)

    def train(errors, batch, **options):
        @fnpar.parallelize
        def step(state, x):
            result = fnpar.gradients(lambda w, x, _: errors(w, x).mean(), state, x, microbatches=2)
            return state.apply_gradients(result.grads), {}

        strategy = fnpar.strategies.local_sgd(optax.adam(0.01), period=2)
        state = fnpar.TrainState.create(W, strategy, replicas=2, insight=True, **options)
        for _ in range(3):
            state, _ = step(state, batch)
        return fnpar.evaluate(lambda state, x: {"error": errors(state.params, x)}, state, X)

    specs = fnpar.fully_sharded("f", COLUMNS, min_size=1)
    ours = train(errors, on_mesh(X, mesh, P(("data", "f"))), mesh=mesh, param_specs=specs)
    assert ours == pytest.approx(train(plain_errors, X, mesh=make_mesh(data=1)), rel=1e-5)


def test_a_spec_that_names_data_does_not_ask_a_replicas_batch_to_divide():
    mesh = make_mesh(EXPLICIT, **SQUARE)
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.abstract(W, strategy, mesh=mesh, param_specs=COLUMNS)
    for loss in (out_sharding, inner_without_mesh):
        assert "all_reduce" in step_of(loss, mesh).lower(state, X[:2]).as_text()
    with pytest.raises(fnpar.UsageError, match=r"write jax.shard_map\(f, .* without mesh="):
        step_of(inner, mesh).lower(state, X[:2])


def test_a_mistake_that_is_not_about_the_mesh_is_raised_as_it_is_and_at_once():
    calls = []
    state = fnpar.TrainState.abstract(
        W, fnpar.strategies.mean(optax.sgd(1.0)), mesh=make_mesh(data=2)
    )
    ref = jax.new_ref(jnp.ones(8))
    with pytest.raises(fnpar.UsageError, match=r"close over a jax\.Ref"):
        step_of(lambda w, *_: (w * ref[...]).sum(), None).lower(state, X)
    with pytest.raises(KeyError, match="shard_id"):
        step_of(lambda *_: {}["shard_id"], None).lower(state, X)
    with pytest.raises(TypeError, match="contracting dimensions"):
        step_of(lambda w, x, _: calls.append(1) or (x[:, :3] @ w).sum(), None).lower(state, X)
    assert len(calls) == 1


def test_indexing_on_three_axes_never_makes_the_table_or_the_logits_whole():
    def loss(w, x, _):
        return optax.softmax_cross_entropy_with_integer_labels(w[x] @ w.T, x).mean()

    options = {"mesh": make_mesh(**CUBE), "param_specs": fnpar.fully_sharded("f", P("t"))}
    table = np.zeros((1000, 24), np.float32)
    state = fnpar.TrainState.abstract(table, fnpar.strategies.mean(optax.sgd(1.0)), **options)
    text = step_of(loss, None).lower(state, np.zeros((16, 12), np.int32)).compile().as_text()
    sizes = {np.prod(json.loads(shape)) for shape in re.findall(r"f32(\[[\d,]+\])", text)}
    assert max(sizes) == 8 * 12 * 1000 / 4


def test_rows_split_over_two_of_three_axes_have_the_gradient_of_one_device():
    def loss(w, x, mesh):
        def layer(x, w):
            x = jnp.tanh(x @ w)
            return lax.with_sharding_constraint(x, P(("g", "f"), "t")) if mesh else x, None

        return lax.scan(jax.checkpoint(layer), x, w)[0].mean()

    mesh, layers = make_mesh(data=1, g=2, f=2, t=2), np.stack([W, W.T])
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create(layers, strategy, mesh=mesh, param_specs=P(None, "f", "t"))
    moved = layers - np.asarray(step_of(loss, mesh)(state, X[:16])[0].params)
    np.testing.assert_allclose(moved, jax.jit(jax.grad(loss))(layers, X[:16], None), atol=2e-6)


def test_a_sum_of_short_floats_beside_automatic_axes_does_not_abort():
    def total(w):
        return lax.psum(w[jnp.arange(8)[::-1]].astype(jnp.bfloat16), "t")

    @fnpar.parallelize
    def step(state, _):
        return state, jax.shard_map(total, in_specs=COLUMNS, out_specs=P(), axis_names={"t"})(
            state.params
        )

    table = np.arange(64, dtype=np.float32).reshape(8, 8)
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create(table, strategy, mesh=make_mesh(**CUBE))
    np.testing.assert_array_equal(step(state, X)[1], table[::-1, :4] + table[::-1, 4:])
