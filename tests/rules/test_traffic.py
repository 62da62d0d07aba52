"""No compressor sends more than the plain rule, and saving bytes changes no result."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from fnpar import rules
from fnpar.collectives import count_traffic
from tests import hlo, reference
from tests.replicas import assert_close, assert_same_bits
from tests.rules.running import Exchanger, normal
from tests.rules.test_quantized import eight_bit, two_stages
from tests.rules.top_k.reference import largest
from tests.sweeps import slow

COMPRESSORS = {
    **{
        wire: lambda combine, wire=wire: getattr(rules, combine)(wire=wire)
        for wire in ("int8", "float16", "bfloat16")
    },
    "one_bit": rules.one_bit,
    "top_k": functools.partial(rules.top_k, 0.75),
    "power_sgd": rules.power_sgd,
}


def assert_within_an_all_reduce(exchange, tree, devices, weight=None):
    size = sum(x[0].nbytes for x in jax.tree.leaves(tree))
    assert (
        hlo.bytes_sent(exchange.compiled_text(tree, weight)) <= 2 * (devices - 1) / devices * size
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "combine", "devices", "replicas"),
    [
        ("int8", "mean", 2, 32),
        ("one_bit", "adasum", 2, 128),
        ("top_k", "mean", 4, 8),
        ("int8", "adasum", 2, 32),
        ("one_bit", "mean", 3, 126),
        ("top_k", "adasum", 2, 6),
        ("float16", "mean", 2, 32),
        ("bfloat16", "adasum", 8, 8),
        ("int8", "mean", 12, 12),
    ],
)
def test_the_compiled_module_sends_no_more_than_an_all_reduce(name, combine, devices, replicas):
    tree = [np.zeros((replicas, *shape), np.float32) for shape in [(128, 256), (1024,), (128, 10)]]
    exchange = Exchanger(COMPRESSORS[name](combine=combine), tree, devices)
    assert_within_an_all_reduce(exchange, tree, devices)


def traced_bytes(rule, shape, devices, rows):
    def one(x):
        return rule.combine(x, rule.init(x), axis_name=("data", "row"))[0]

    mesh = AbstractMesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": False}
    run = jax.jit(jax.shard_map(jax.vmap(one, axis_name="row"), mesh=mesh, **specs))
    traced = run.trace(jax.ShapeDtypeStruct((devices * rows, *shape), np.float32))
    return count_traffic(traced.jaxpr, {"data": devices}).bytes


@pytest.mark.parametrize("combine", [*slow("mean"), "adasum"])
@pytest.mark.parametrize(
    ("devices", "rows"), [(2, 1), *slow((2, 64), (3, 6), (8, 1), (8, 5), (64, 1), (256, 2))]
)
def test_on_any_layout_and_for_each_leaf_alone(combine, devices, rows):
    for shape in [(1024,), (256, 10), (3, 1024), (512, 1000)]:
        plain = traced_bytes(getattr(rules, combine)(), shape, devices, rows)
        for name, make in COMPRESSORS.items():
            assert traced_bytes(make(combine=combine), shape, devices, rows) <= plain, (name, shape)


def test_the_mean_of_quantized_values_has_the_same_bits_however_they_travel():
    sequence = [
        normal(step, 12, 64, 48) * np.logspace(-25, 30, 48, dtype="f4") for step in range(3)
    ]
    sequence[2][5, 0, 7] = np.nan
    runs = [Exchanger(rules.mean(wire="int8"), sequence[0], devices) for devices in (2, 6)]
    early, late = ([exchange(x) for x in sequence] for exchange in runs)
    assert_same_bits(early, late)
    assert_within_an_all_reduce(runs[0], sequence[0], 2)
    (expected,) = two_stages(eight_bit, lambda x: x.mean(0), sequence[:1])
    assert_close(early[0] / abs(expected).max(0), expected / abs(expected).max(0))
    assert np.isnan(early[2]).any(0).nonzero()[0].tolist() == [7]


def test_a_device_takes_the_adasum_of_its_own_replicas_first():
    rows, weights = normal(0, 24, 16, 48), np.arange(24, dtype=np.float32) % 5 + 1
    rows = np.round(20 * rows)
    rows[:, 0] = 127  # So no value lies halfway between two codes.
    exchange = Exchanger(rules.adasum(wire="int8", min_size=0), rows, 2)
    (expected,) = two_stages(eight_bit, lambda x: reference.weighted_adasum(x, weights), [rows])
    assert_close(exchange(rows, weights), expected)
    # Plain Adasum has three rows left of a device's twelve, and sends half of those and of one.
    assert hlo.bytes_sent(exchange.compiled_text(rows, weights)) <= 2 * rows[0].nbytes


def test_a_leaf_that_is_no_longer_quantized_sends_what_was_held_back():
    rule, rows = rules.mean(wire="int8"), normal(0, 2, 512, 3)
    two, many = Exchanger(rule, rows), Exchanger(rule, np.zeros((12, 512, 3), np.float32), 2)
    first = two(rows)
    many.state = jax.device_get(jax.jit(rule.resize, static_argnums=1)(two.state, 12))
    assert reference.relative_error(first, rows.mean(0)) > 1e-3
    assert_close(first + many(np.zeros((12, 512, 3), np.float32)), rows.mean(0))


def test_top_k_selects_the_same_values_when_whole_leaves_travel():
    rows = normal(0, 8, 64)
    exchange = Exchanger(rules.top_k(0.5, min_size=0), rows, 2)
    assert_close(exchange(rows), (rows * largest(rows, 32)).mean(0))
    assert_within_an_all_reduce(exchange, rows, 2)
