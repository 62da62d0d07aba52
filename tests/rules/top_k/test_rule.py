import jax
import numpy as np
import optax
import pytest

import fnpar
from fnpar import rules, strategies
from fnpar.rules._top_k.bundles import count_sent
from tests import reference
from tests.problem import create
from tests.replicas import assert_close
from tests.rules.running import Exchanger, normal
from tests.rules.test_traffic import traced_bytes
from tests.rules.top_k.reference import largest, sent
from tests.sweeps import slow


def test_paddles_worked_example():
    exchange = Exchanger(rules.top_k(0.75, momentum=0.5, min_size=0), np.zeros((1, 4)))
    steps = [
        ([1, -3, 0.5, 2], [0, -3, 0, 0], [1, 0, 0.5, 2], [1, 0, 0.5, 2]),
        ([1, 1, 0.5, 1], [0, 0, 0, 4], [1.5, 1, 0.75, 0], [2.5, 1, 1.25, 0]),
    ]
    for grad, result, velocity, residual in steps:
        assert exchange(np.float32([grad])).tolist() == result
        (state,) = exchange.state.leaves.values()
        assert state.velocity.value.tolist() == [velocity]
        assert state.residual.value.tolist() == [residual]


def test_how_many_are_sent():
    assert [count_sent(100_000, 0.999), count_sent(10, 0.999), count_sent(10, 0.0)] == [99, 1, 10]


@pytest.mark.parametrize(("nesterov", "devices"), [(True, 2), *slow((False, 4))])
def test_dgc_against_numpy(nesterov, devices):
    """A warm-up of two steps, then a ramp of three levels over five."""
    rate, momentum, clip, decay = 0.1, 0.8, 2.0, 0.05
    options = {"clip_norm": clip, "weight_decay": decay, "ramp_steps": 5, "warmup_steps": 2}
    strategy = strategies.dgc(
        rate, momentum, [0.5, 0.75, 0.9375], nesterov=nesterov, min_size=16, **options
    )
    params = {"large": normal(0, 1, 64)[0], "small": normal(0, 1, 5)[0]}
    state = create(strategy, devices, params=params)
    step = fnpar.parallelize(lambda s, g: (s.apply_gradients(jax.tree.map(lambda x: x[0], g)), {}))

    u, v = dict.fromkeys(params, 0.0), 0.0
    for t, k in enumerate([None, None, 32, 32, 16, 16, 4, 4, 4]):
        grads = {name: normal(t + 1, 4, len(x)) for name, x in params.items()}
        state, _ = step(state, grads)
        for name, g in grads.items():
            norms = np.linalg.norm(g.astype(np.float64), axis=1, keepdims=True)
            g = g * np.minimum(1, clip * np.sqrt(4) / norms) + decay * params[name]
            if k is None or name == "small":
                u[name] = momentum * u[name] + g.mean(0)
                change = g.mean(0) + momentum * u[name] if nesterov else u[name]
            else:
                u[name] = momentum * (u[name] + g) if nesterov else momentum * u[name] + g
                v = v + u[name] + (g if nesterov else 0)
                mask = largest(v, k)
                change, u[name], v = (v * mask).mean(0), u[name] * ~mask, v * ~mask
            params = params | {name: params[name] - rate * change}
        assert_close(state.params, params)


@pytest.mark.parametrize("sparsity", [0.96875, *slow(0.5)])
def test_adasum_of_what_was_sent(sparsity):
    rule = rules.top_k(sparsity, combine="adasum", min_size=0)
    exchange, held = Exchanger(rule, normal(0, 6, 128), 3), 0
    for step in range(3):
        held = held + normal(step, 6, 128).astype(np.float64)
        rows = held * largest(held, int(128 * (1 - sparsity)))
        held = held - rows
        assert_close(exchange(normal(step, 6, 128)), reference.adasum(rows))


def test_dgc_refuses_an_optimizer():
    with pytest.raises(TypeError, match="not an optimizer"):
        strategies.dgc(optax.sgd(0.1, 0.9))


def test_dgc_clips_each_layer_of_a_stack():
    strategy = strategies.dgc(1.0, 0.0, 0.0, clip_norm=2.0, stacked=True)
    state = create(strategy, 1, 1, params=np.zeros((2, 2), np.float32))
    step = fnpar.parallelize(lambda s, g: (s.apply_gradients(g[0]), {}))
    assert_close(
        step(state, np.float32([[[3, 4], [0, 1]]]))[0].params, -np.array([[1.2, 1.6], [0, 1]])
    )


def test_sparse_loco_against_numpy():
    """The last tiles of the matrix are padded, and its first rows never move."""
    strategy = strategies.sparse_loco(
        optax.sgd(0.5), 2, optax.sgd(1.5), sparsity=0.9, chunk=256, decay=0.75, min_size=100
    )
    params = {"matrix": normal(0, 1, 37, 22)[0], "small": normal(0, 1, 5)[0]}
    state, frozen, held = create(strategy, params=params), params["matrix"][:30].copy(), 0
    step = fnpar.parallelize(lambda s, g: (s.apply_gradients(jax.tree.map(lambda x: x[0], g)), {}))
    for sync in range(3):
        moves = dict.fromkeys(params, 0.0)
        for t in (2 * sync, 2 * sync + 1):
            grads = {name: normal(t + 1, 4, *x.shape) for name, x in params.items()}
            grads["matrix"][:, :30] = 0
            state, _ = step(state, grads)
            moves = {name: moves[name] - 0.5 * x.astype(float) for name, x in grads.items()}
        held = 0.75 * held + moves["matrix"]
        moves["matrix"] = np.stack([sent(x, (19, 11), 20, bits=2) for x in held])
        held = held - moves["matrix"]
        params = {name: x + 1.5 * moves[name].mean(0) for name, x in params.items()}
        assert_close(state.params, params)
    assert (state.params["matrix"][:30] == frozen).all()


def test_sparse_loco_sends_84_bytes_for_4096_values():
    assert traced_bytes(strategies.sparse_loco(optax.sgd(1), 30).rule, (128, 256), 2, 1) == 8 * 84


@pytest.mark.parametrize(
    "option",
    [{"chunk": 0}, {"chunk": 64.0}, {"bits": 0}, {"bits": 32}, {"decay": 1.5}, {"decay": np.nan}],
)
def test_options_out_of_range_are_refused(option):
    with pytest.raises(fnpar.UsageError, match=f"{next(iter(option))}=.* must be"):
        rules.top_k(**option)


def test_a_leaf_too_large_for_its_positions_needs_chunks():
    leaf = jax.ShapeDtypeStruct((2**16, 2**15), np.float32)
    with pytest.raises(fnpar.UsageError, match="chunk=4096"):
        jax.eval_shape(rules.top_k().init, leaf)
    (state,) = jax.eval_shape(rules.top_k(chunk=4096).init, leaf).leaves.values()
    assert state.residual.value.shape == leaf.shape
