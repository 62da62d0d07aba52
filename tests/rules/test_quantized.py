import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar import rules
from tests import reference
from tests.replicas import assert_close
from tests.rules.running import Exchanger, normal
from tests.sweeps import slow


def one_bit(x):
    """In each column, the mean of the values on the same side of zero."""
    return sum(side * (x * side).sum(0) / np.maximum(side.sum(0), 1) for side in (x >= 0, x < 0))


def eight_bit(x):
    step = np.abs(x).max(0) / 127
    return np.round(x / np.where(step > 0, step, 1)) * step


def two_stages(quantize, reduce, sequence):
    """Who owns a column makes no difference, so one residual stands for all the owners'."""
    senders, owners = 0, 0
    for rows in sequence:
        x = rows.astype(np.float64) + senders
        sent = np.array([quantize(row) for row in x])
        total = reduce(sent) + owners
        senders, owners = x - sent, total - quantize(total)
        yield quantize(total)


@pytest.mark.parametrize(
    ("devices", "kernel"), [(1, "native"), (2, "xla"), *slow((2, "native"), (1, "xla"))]
)
def test_cntks_worked_example(devices, kernel):
    """CNTK adds where fnpar averages, and its groups are written here as rows."""
    grads = np.float32([[[1, 3, -2, -4], [0, 2, 4, -6]], [[2, -1, -3, 4], [1, 1, 3, 3]]])
    outputs = [
        [[5 / 3, 5 / 3, -5, 5 / 3], [4, 4, 4, -4]],
        [[29 / 6, 29 / 6, -29 / 6, -29 / 6], [-2, 6, 6, -2]],
    ]
    senders = [
        [[[-1, 1, 1, -1], [-2, 0, 2, 0]], [[-1, 1, -1, 1], [-1, -1, 1, 1]]],
        [[[-2, 2, 2, -2], [2, -2, 2, -2]], [[-1, -2, 0, 3], [-2, -2, 2, 2]]],
    ]
    owners = [[[10 / 3, -5 / 3, 0, -5 / 3], [0] * 4], [[5 / 2, -5 / 2, -13 / 6, 13 / 6], [0] * 4]]
    exchange = Exchanger(rules.one_bit(min_size=0, kernel=kernel), grads.mT, devices)
    for step in range(2):
        assert_close(2 * exchange(grads.mT).T, np.array(outputs[step]))
        (state,) = exchange.state.leaves.values()
        assert_close(np.asarray(state.sender.value).mT, np.array(senders[step]))
        own_columns = np.array(owners[step])[..., None] * np.eye(2)[:, None]
        assert_close(2 * np.asarray(state.owner.value), own_columns)


@pytest.mark.parametrize(
    ("rule", "quantize", "reduce", "devices", "replicas"),
    [
        (rules.one_bit(min_size=64), one_bit, lambda x: x.mean(0), 3, 6),
        (rules.adasum(wire="int8", min_size=64), eight_bit, reference.adasum, 3, 3),
        *slow(
            (rules.one_bit(min_size=64, kernel="xla"), one_bit, lambda x: x.mean(0), 4, 4),
            (rules.one_bit(min_size=64, combine="adasum"), one_bit, reference.adasum, 2, 6),
            (rules.one_bit(min_size=64, combine="adasum"), one_bit, reference.adasum, 2, 20),
            (rules.mean(wire="int8", min_size=64), eight_bit, lambda x: x.mean(0), 2, 4),
        ),
    ],
    ids=lambda x: getattr(x, "name", x if isinstance(x, int) else ""),
)
def test_against_numpy(rule, quantize, reduce, devices, replicas):
    """Rows that fill no whole word, fewer columns than owners, a column of zeros, a small leaf."""
    shapes = {"convolution": (3, 3, 5, 7), "narrow": (33, 2), "vector": (65, 1), "small": (5,)}
    trees = [{k: normal(step, replicas, *s) for k, s in shapes.items()} for step in range(3)]
    for tree in trees:
        tree["convolution"][..., 0] = 0
    exchange = Exchanger(rule, trees[0], devices)
    results = [exchange(tree) for tree in trees]
    for name, shape in shapes.items():
        sequence = [tree[name].reshape(replicas, -1, shape[-1]) for tree in trees]
        # With a column for every owner, these would take more bytes than in float32.
        narrow = {(eight_bit, 4): ["vector"], (one_bit, 20): ["vector", "narrow"]}
        is_whole = name in ("small", *narrow.get((quantize, replicas), ()))
        expected = two_stages((lambda x: x) if is_whole else quantize, reduce, sequence)
        assert_close([result[name] for result in results], [x.reshape(shape) for x in expected])


def test_a_lone_replica_quantizes_nothing_and_sends_what_was_held_back():
    rule, rows = rules.one_bit(), normal(0, 4, 64, 1024)
    four = Exchanger(rule, rows)
    first = four(rows) + four(rows)
    one = Exchanger(rule, rows[:1])
    one.state = jax.jit(rule.resize, static_argnums=1)(four.state, 1)
    assert_close(first + one(rows[:1]), 2 * rows.mean(0) + rows[0])
    assert_close(one(rows[:1]), rows[0], 0)


@pytest.mark.parametrize(
    ("rule", "wire"),
    [
        (rules.mean, "bfloat16"),
        (rules.adasum, "float16"),
        *slow((rules.adasum, "bfloat16"), (rules.mean, "float16")),
    ],
)
def test_sixteen_bits_at_any_scale(rule, wire):
    error = {"bfloat16": 2e-2, "float16": 2e-3}[wire]
    tree = {power: normal(0, 4, 2000) * np.float32(10.0**power) for power in (-12, 0, 12)}
    tree[99] = np.zeros((4, 2000), jnp.bfloat16)
    result = Exchanger(rule(wire=wire), tree, 2)(tree)
    reduce = reference.adasum if rule is rules.adasum else lambda x: x.astype(np.float64).mean(0)
    assert_close(result, {power: reduce(x) for power, x in tree.items()}, error)
    assert reference.relative_error(result[0], reduce(tree[0])) > error / 100
