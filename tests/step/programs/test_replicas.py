"""A step's collectives over "data" are over its replicas, on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import fnpar
from tests.step.programs.support import CUBE, make_mesh, name
from tests.sweeps import slow

MEAN = fnpar.strategies.mean(optax.sgd(1.0))
X = np.random.default_rng(0).integers(-9, 9, (4, 4, 8)).astype(np.float32)
GROUPS = [[0, 3], [2, 1]]


def collectives(x, axis):
    short = x.astype(jnp.bfloat16)
    return {
        "index": lax.axis_index(axis),
        "size": lax.axis_size(axis) * 10 + lax.psum(1, axis),
        "sum": lax.psum(x, axis),
        "short": lax.psum(short, axis) + lax.pmax(short, axis),
        "mean": lax.pmean(x, axis),
        "least": lax.pmin(x, axis),
        "gathered": lax.all_gather(x, axis, axis=1),
        "tiled": lax.all_gather(x, axis, axis=1, tiled=True),
        "scattered": lax.psum_scatter(short, axis, tiled=True),
        "dealt": lax.all_to_all(x, axis, 0, 1),
        "shifted": lax.ppermute(x, axis, [(0, 1), (1, 3), (3, 2), (2, 0)]),
        "in a loop": lax.map(jax.checkpoint(lambda row: row * lax.psum(row, axis)), x),
        "fnpar's": fnpar.collectives.sum(x, axis) + fnpar.collectives.broadcast(x, axis, root=2),
        "adasum": fnpar.collectives.adasum(x, axis),
    }


@pytest.mark.parametrize(
    ("sizes", "axis"),
    [
        ({"data": 2}, "data"),
        ({"data": 4, "t": 2}, fnpar.REPLICA_AXES),
        *slow(({"data": 1}, "data"), ({"data": 4}, "data"), (CUBE, "data")),
    ],
    ids=name,
)
def test_they_equal_those_of_a_vmap_over_the_replicas(sizes, axis):
    @fnpar.parallelize
    def step(state, x):
        x = x[0] * state.params
        results = collectives(x, axis)
        results["partly"] = lax.ppermute(x, axis, [(0, 2)])
        results["groups"] = lax.psum(x, axis, axis_index_groups=GROUPS)
        return state, fnpar.PerReplica(results)

    options = {"mesh": make_mesh(**sizes), "param_specs": P(None, "t") if "t" in sizes else None}
    state = fnpar.TrainState.create(np.ones((4, 8), np.float32), MEAN, replicas=4, **options)
    expected = jax.jit(jax.vmap(lambda x: collectives(x, "i"), axis_name="i"))(X)
    expected["partly"] = np.stack([0 * X[0], 0 * X[0], X[0], 0 * X[0]])
    expected["groups"] = X + X[[3, 2, 1, 0]]
    ours = step(state, X)[1]
    for key, value in expected.items():
        np.testing.assert_allclose(np.float32(ours[key]), np.float32(value), 1e-5, err_msg=key)


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize(
    "differing",
    [
        lambda x: lax.axis_index("data") * x,
        lambda x: lax.ppermute(x, "data", [(0, 1)]),
        lambda x: lax.psum(x, "data", axis_index_groups=GROUPS) * lax.axis_index("data"),
    ],
)
def test_extras_cannot_drift_through_them(differing, devices):
    options = {"mesh": make_mesh(data=devices), "replicas": 4, "extras": 1.0}
    state = fnpar.TrainState.abstract(np.ones(3, np.float32), MEAN, **options)
    step = fnpar.parallelize(lambda state, _: (state.replace(extras=differing(state.extras)), {}))
    with pytest.raises(fnpar.UsageError, match=r"state\.extras depend on one replica"):
        step.trace(state, X)


def test_the_step_is_traced_once():
    traced = []

    def step(state, x):
        traced.append(1)
        grads = jax.grad(lambda w: lax.pmean((w * x).sum(), "data"))(state.params)
        return state.apply_gradients(grads, weight=x.sum()), {}

    state = fnpar.TrainState.abstract(1.0, MEAN, mesh=make_mesh(data=2))
    fnpar.parallelize(step).trace(state, X)
    assert len(traced) == 1


def test_an_inner_shard_map_can_reach_the_replicas():
    def total(x):
        return lax.psum(x.sum(), (*fnpar.REPLICA_AXES, "t")), lax.axis_index(fnpar.REPLICA_AXES)

    @fnpar.parallelize
    def step(state, x):
        inner = jax.shard_map(total, in_specs=P("data", "t"), out_specs=P(), check_vma=False)
        return state, fnpar.PerReplica(inner(x))

    state = fnpar.TrainState.create(1.0, MEAN, mesh=make_mesh(data=2, t=2), replicas=4)
    totals, indices = step(state, X)[1]
    assert (totals.tolist(), indices.tolist()) == ([X.sum()] * 4, [0, 1, 2, 3])


def test_evaluation_sees_the_replicas_too():
    def measure(_, x):
        return {"size": jnp.full(len(x), lax.axis_size("data"))}

    state = fnpar.TrainState.create(1.0, MEAN, mesh=make_mesh(data=2), replicas=4)
    assert fnpar.evaluate(measure, state, X)["size"] == 4


def _loop(x, z):
    """The third carry gets the replica's value only on the third turn."""
    return lax.scan(lambda c, _: ((x, c[0], c[1]), None), (z, z, z), length=3)[0][2]


def _ref(x, z):
    ref = jax.new_ref(z)
    ref[...] = x
    return ref[...]


@pytest.mark.parametrize(
    "own",
    [
        _loop,
        _ref,
        lambda x, z: lax.cond(x > 0, lambda: z, lambda: z + 1),
        lambda x, z: lax.cond(z > 0, lambda: z, lambda: x),
        lambda x, z: lax.while_loop(lambda y: y < x, lambda y: y + 1, z),
        lambda x, z: lax.while_loop(lambda y: y < lax.axis_index("data"), lambda y: y + 1, z),
        lambda x, z: jax.jit(lambda: z + lax.axis_index("data"))(),
        lambda x, z: lax.ppermute(z, "data", [(0, 1)]),
        lambda x, z: lax.psum(x, "data", axis_index_groups=[[0], [1]]),
    ],
)
def test_a_shared_value_that_would_differ_is_refused_with_one_replica_on_a_device(own):
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.abstract(1.0, strategy, mesh=make_mesh(data=2), extras=np.float32(0))
    step = fnpar.parallelize(lambda s, x: (s.replace(extras=own(x[0], s.extras)), {}))
    with pytest.raises(fnpar.UsageError, match=r"state\.extras depend on one replica"):
        step.trace(state, np.ones(2, np.float32))
