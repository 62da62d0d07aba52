"""What holds for all compressors, and rules made of rules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import rules
from tests import hlo, reference
from tests.replicas import assert_close, mesh_of
from tests.rules.running import Exchanger, normal
from tests.rules.test_quantized import one_bit, two_stages
from tests.sweeps import slow

COMPRESSORS = {
    "one_bit": (rules.one_bit, {}, 25),
    "top_k": (rules.top_k, {"sparsity": 0.999}, 200),
    "power_sgd": (rules.power_sgd, {"rank": 4}, 50),
    "int8": (rules.mean, {"wire": "int8"}, 3.8),
    "float16": (rules.mean, {"wire": "float16"}, 1.98),
    "adasum in bfloat16": (rules.adasum, {"wire": "bfloat16"}, 1.98),
    "adasum in int8": (rules.adasum, {"wire": "int8"}, 3.8),
}


def each(*quick):
    cases = [x if name in quick else slow(x)[0] for name, x in COMPRESSORS.items()]
    return pytest.mark.parametrize(("make", "options", "saving"), cases, ids=COMPRESSORS)


@each("one_bit", "float16")
def test_what_crosses_the_wire_is_packed(make, options, saving):
    shapes = [(784, 1024), (1024,), (1024, 256), (256,), (256, 10), (10,)]
    tree = [np.zeros((2, *shape), np.float32) for shape in shapes]
    sent = hlo.bytes_sent(Exchanger(make(**options), tree, 2).compiled_text(tree))
    assert sent * saving <= sum(x[0].nbytes for x in tree)


def test_a_long_vector_is_shared_among_owners():
    x = np.zeros((8, 1 << 16), np.float32)
    sent = hlo.bytes_sent(Exchanger(rules.one_bit(), x, 8).compiled_text(x))
    assert 29 * sent <= 2 * 7 / 8 * x[0].nbytes


@each("one_bit", "top_k", "power_sgd", "float16")
def test_a_warm_up_in_a_users_checked_shard_map(make, options, saving):
    rule = make(**options, warmup_steps=2)
    tx = fnpar.distributed_optimizer(fnpar.strategies.synchronous(optax.identity(), rule), "data")

    def run(grads):
        def body(state, x):
            return tx.update(x, state, weight=3.0)[::-1]

        return jax.lax.scan(body, tx.init(jnp.zeros((64, 32))), grads[0])[1]

    grads = normal(0, 2, 4, 64, 32)
    results = jax.jit(jax.shard_map(run, mesh=mesh_of(2), in_specs=P("data"), out_specs=P()))(grads)
    exact = reference.adasum if make is rules.adasum else lambda x: x.mean(0)
    errors = [reference.relative_error(results[t], exact(grads[:, t])) for t in range(4)]
    assert max(errors[:2]) < 1e-6 < 1e-4 < min(errors[2:])


@pytest.mark.parametrize(
    ("within", "across", "devices", "replicas"),
    [
        ("mean", "adasum", 3, 6),
        *(("adasum", "mean", *x) for x in [(2, 6), (4, 8)]),
        *slow(*(("mean", "adasum", *x) for x in [(1, 6), (2, 6), (6, 6), (4, 8)])),
        *slow(*(("adasum", "mean", *x) for x in [(1, 6), (3, 6), (6, 6)])),
    ],
)
def test_two_levels_on_any_layout(within, across, devices, replicas):
    """Groups within a device, over devices, and cutting through one."""
    size = 4 if replicas == 8 else 2
    tree = {"matrix": normal(0, replicas, 9, 7), "scalar": np.abs(normal(1, replicas))}
    weight = np.arange(replicas, dtype=np.float32) + 1
    groups = weight.reshape(-1, size)
    by = {"adasum": reference.weighted_adasum, "mean": lambda x, w: np.average(x, 0, w)}

    def expected(x):
        inner = list(map(by[within], np.split(x, len(groups)), groups))
        return by[across](np.array(inner), groups.sum(1))

    rule = rules.two_level(getattr(rules, within)(), getattr(rules, across)(), group_size=size)
    assert_close(Exchanger(rule, tree, devices)(tree, weight), jax.tree.map(expected, tree))


def test_groups_that_straddle_devices_are_pooled_among_neighbours_only():
    x = normal(0, 12, 8)
    exchange = Exchanger(rules.two_level(rules.mean(), rules.mean(), group_size=2), x, 4)
    assert_close(exchange(x), x.mean(0))
    assert {n for _, _, n in hlo.collectives(exchange.compiled_text(x))} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "size"), [(4, 2), (6, 2), (8, 4)])
def test_pooled_groups_keep_the_results_and_the_state_of_one_device(devices, size):
    rule = rules.two_level(*[rules.top_k(0.5, min_size=0)] * 2, group_size=size)
    sequence = [normal(step, 3 * devices, 8, 16) for step in range(3)]
    weight = np.arange(3 * devices, dtype=np.float32) % 4
    alone, spread = (Exchanger(rule, sequence[0], n) for n in (1, devices))
    assert_close([spread(x, weight) for x in sequence], [alone(x, weight) for x in sequence])
    assert_close(spread.state, alone.state)


def test_a_jitted_rule_is_given_plain_names_and_follows_the_group_that_they_stand_for():
    names = []

    @functools.partial(jax.jit, static_argnames="axis_name")
    def combine(tree, state, *, axis_name, weight=None):
        names.append(axis_name)
        return fnpar.collectives.sum(tree, axis_name), state

    x = normal(0, 8, 3)
    for size in (2, 4):
        rule = rules.two_level(
            rules.Rule(name="own", combine=combine), rules.mean(), group_size=size
        )
        assert_close(Exchanger(rule, x, 8)(x), x.mean(0) * size)
    assert {type(name) for name in names} == {str}


@pytest.mark.parametrize("devices", [8, *slow(2)])
def test_the_mean_within_and_one_bit_across(devices):
    sequence = [normal(step, 8, 40, 14) for step in range(3)]
    rule = rules.two_level(rules.mean(), rules.one_bit(min_size=0), group_size=4)
    exchange = Exchanger(rule, sequence[0], devices)
    means = [x.reshape(2, 4, 40, 14).mean(1) for x in sequence]
    expected = two_stages(one_bit, lambda x: x.mean(0), means)
    assert_close([exchange(x) for x in sequence], list(expected))


def test_a_group_sends_one_compressed_message_across():
    x = np.zeros((8, 1024, 256), np.float32)
    rule = rules.two_level(rules.mean(), rules.one_bit(warmup_steps=1), group_size=4)
    exchange = Exchanger(rule, x, 8)
    text = exchange.compiled_text(x)
    # Groups of 2 span the two hosts. The warm-up's all-reduce must be in a branch of its own.
    across = [(op, size) for op, size, n in hlo.collectives(text) if n == 2]
    assert 4 * sum(size / 2 for op, size in across if op != "all-reduce") <= x[0].nbytes / 29
    assert all(n == 4 for _, _, n in hlo.collectives(hlo.outside_conditionals(text)))


TWO_LEVELS = rules.two_level(rules.mean(), rules.mean(), group_size=3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rules.two_level(TWO_LEVELS, rules.mean(), group_size=6), "only two levels"),
        (lambda: Exchanger(TWO_LEVELS, np.ones(4))(np.ones(4)), r"use one of \[1, 2, 4\]"),
        (lambda: rules.top_k(1.0), "sparsity=1.0"),
        (lambda: rules.top_k([]), "empty ramp"),
        (lambda: rules.top_k(momentum=-1), "momentum=-1"),
        (lambda: rules.power_sgd(0), "rank=0"),
        (lambda: rules.one_bit(combine="sum"), "combine='sum'"),
        (lambda: rules.one_bit(warmup_steps=-1), "warmup_steps=-1"),
        (lambda: rules.mean(wire="int4"), "int4.*int8"),
        (lambda: rules.mean(warmup_steps=3), "give wire="),
        (lambda: rules.adasum(wire="int8", group_size=2), "two_level"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(fnpar.UsageError, match=message):
        build()


def test_small_leaves_and_factors_share_their_buffers():
    matrices = [normal(i, 2, 40 + i, 30) for i in range(2)]
    vectors = [normal(i, 2, *shape) for i, shape in enumerate([(5,), (), (0,), (2, 3)])]
    exchange = Exchanger(rules.power_sgd(2), (matrices, vectors), 2)
    lines = exchange.compiled_text((matrices, vectors)).splitlines()
    results = [line.split(" all-reduce(")[0] for line in lines if " all-reduce(" in line]
    assert sum(result.count("f32[") for result in results) == 3
    together, means = exchange((matrices, vectors))
    for mean, vector in zip(means, vectors, strict=True):
        np.testing.assert_allclose(mean, vector.astype(np.float64).mean(0), atol=1e-6)
    for ours, matrix in zip(together, matrices, strict=True):
        np.testing.assert_allclose(ours, Exchanger(rules.power_sgd(2), matrix)(matrix), atol=1e-5)
