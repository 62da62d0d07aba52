import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh

import fnpar
from fnpar.step.cost import exchange_cost
from tests.problem import batch_at, create, initial_params, train_step
from tests.replicas import assert_close, assert_same_bits, mesh_of

ADASUM = fnpar.strategies.adasum(optax.adam(0.05))
donating_step = fnpar.parallelize(train_step.__wrapped__)


def test_defaults_to_a_replica_on_every_device():
    state = fnpar.TrainState.create(initial_params(), ADASUM)
    assert state.replicas == state.mesh.shape["data"] == jax.device_count()
    assert_same_bits(state.params, initial_params())
    moments = state.per_replica["strategy_state"].optimizer[0].mu["w"]
    assert moments.shape == (jax.device_count(), 5, 3)
    assert moments.addressable_shards[0].data.shape == (1, 5, 3)


@pytest.mark.parametrize("devices", [1, 2])
def test_donation_spares_the_callers_arrays_even_when_given_twice(devices):
    params = jax.device_put(initial_params(), jax.NamedSharding(mesh_of(devices), jax.P()))
    first = create(ADASUM, devices, params=params, extras={"a": params, "b": params})
    state, _ = donating_step(first, batch_at(0))
    assert first.params["w"].is_deleted()
    state, _ = donating_step(state.replace(extras={"a": state.params, "b": params}), batch_at(1))
    assert_same_bits((params, state.extras["b"]), (initial_params(),) * 2)
    with pytest.raises(fnpar.UsageError, match="donated to an earlier step"):
        donating_step(first, batch_at(0))


def test_params_from_a_function_of_the_key():
    def init(key):
        return nnx.state(nnx.Linear(5, 3, rngs=nnx.Rngs(key)))

    state = create(ADASUM, params=init, seed=7)
    assert isinstance(state.params, nnx.State)
    assert_close(state.params, init(jax.random.key(7)))


def test_a_callable_pytree_is_not_taken_for_a_function():
    @jax.tree_util.register_pytree_node_class
    class Module:
        def __init__(self, w):
            self.w = w

        def __call__(self, x):
            raise AssertionError

        def tree_flatten(self):
            return (self.w,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    assert create(ADASUM, params=Module(np.ones(2, np.float32))).params.w.tolist() == [1, 1]


def test_keys_differ_by_seed_step_and_replica_but_not_by_device_count():
    @fnpar.parallelize
    def draw(state, _):
        return state.apply_gradients(state.params), fnpar.PerReplica(jax.random.bits(state.key))

    def draws(devices, seed):
        state, first = draw(create(ADASUM, devices, seed=seed), None)
        return first.tolist() + draw(state, None)[1].tolist()

    assert draws(1, 0) == draws(2, 0) == draws(4, 0)
    assert len({*draws(2, 0), *draws(2, 1), *draws(2, 2**32)}) == 24


def test_model_state_is_averaged_and_integers_are_replica_zeros():
    @fnpar.parallelize
    def step(state, x, size):
        new = {"mean": x[0], "seen": x[0].astype(int), "own": fnpar.PerReplica(x[0])}
        grads = jax.tree.map(lambda p: p * size, state.params)
        return state.apply_gradients(grads, model_state=new, weight=x[0]), {}

    start = {"mean": jnp.bfloat16(0), "seen": 0, "own": fnpar.PerReplica(0.0)}
    state, _ = step(create(ADASUM, model_state=start), np.float32([1, 2, 3, 4]), 1.0)
    state, _ = step(state, np.float32([5, 5, 5, 5]), np.nan)
    assert (state.model_state["mean"], state.model_state["seen"]) == (3, 1)
    assert state.model_state["mean"].dtype == jnp.bfloat16
    assert state.per_replica["model_state"]["own"].tolist() == [1, 2, 3, 4]


def test_model_state_ignores_idle_replicas_and_infinities_and_is_not_truncated():
    @fnpar.parallelize
    def step(state, batch):
        weight, x = batch[0]
        new = {"mean": x, "var": 1 / (x - 3), "seen": x.astype(int), "own": fnpar.PerReplica(x)}
        return state.apply_gradients(state.params, model_state=new, weight=weight), {}

    start = {"mean": 0.0, "var": 1.0, "seen": 0, "own": fnpar.PerReplica(7.0)}
    batch = np.float32([[0, np.nan], [2, 3]])
    state, _ = step(create(ADASUM, 2, 2, model_state=start), batch)
    assert [state.model_state[name] for name in ("mean", "var", "seen")] == [3, 1, 3]
    assert state.per_replica["model_state"]["own"].tolist() == [7, 3]
    with pytest.raises(fnpar.UsageError, match=r"\['mean'\] is int32.*1\.0, not 1"):
        step(create(ADASUM, 2, 2, model_state=start | {"mean": 0}), batch)


def test_replaced_parameters_are_master_weights_too():
    state = create(ADASUM, precision=fnpar.Precision("bfloat16"))
    assert state.replace(params=initial_params(jnp.bfloat16)).params["w"].dtype == jnp.float32


def test_resizing_passes_optimizers_on():
    state, _ = train_step(create(ADASUM), batch_at(0))

    def moments(state):
        return np.asarray(state.per_replica["strategy_state"].optimizer[0].mu["b"])

    assert_same_bits(moments(state.resized(2)), moments(state)[[0, 2]])
    grown = state.resized(8)
    assert_same_bits(moments(grown), moments(state).repeat(2, axis=0))
    assert train_step(grown, batch_at(1))[0].step == 2


def test_cost_from_shapes_for_a_mesh_that_is_not_there():
    params = {"w": jax.ShapeDtypeStruct((4096, 4096), jnp.float32)}
    mesh = AbstractMesh((16,), ("data",))
    # Adasum's fourth round is the poll for the skip, which follows the exchange.
    for strategy, rounds in [(fnpar.strategies.mean(optax.sgd(1)), 1), (ADASUM, 4)]:
        cost = exchange_cost(fnpar.TrainState.abstract(params, strategy, mesh=mesh, replicas=64))
        assert cost.bytes == pytest.approx(2 * 15 / 16 * 4 * 4096**2, rel=1e-3)
        assert cost.rounds == rounds


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": 4, "replicas": 6}, fnpar.UsageError, "6 replicas .* 4 devices; use 4 or 8"),
        ({"replicas": 0}, fnpar.UsageError, "replicas=0"),
        ({"seed": -1}, fnpar.UsageError, "seed=-1"),
        ({"params": {"n": np.arange(3)}}, TypeError, r"\['n'\] is int32"),
        ({"params": {"act": jax.nn.relu}}, TypeError, r"params\['act'\] is a"),
        ({"params": {}}, fnpar.UsageError, "no array"),
        ({"extras": {"name": "x"}}, TypeError, r"extras\['name'\] is a str"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        create(ADASUM, **options)


def test_a_mesh_needs_a_data_axis():
    with pytest.raises(fnpar.UsageError, match=r"\('x',\).*'data'"):
        fnpar.TrainState.create(initial_params(), ADASUM, mesh=mesh_of(2, "x"))


def test_gradients_cannot_be_applied_outside_a_step():
    with pytest.raises(fnpar.UsageError, match=r"@fnpar\.parallelize"):
        create(ADASUM).apply_gradients(initial_params())
