"""On leaves that are split or stacked, a compressor gives what it gives on whole, single ones."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import rules
from fnpar.step import exchange_cost
from tests import reference
from tests.replicas import assert_close
from tests.rules.running import Exchanger, assert_mostly_close, normal
from tests.rules.test_quantized import eight_bit, one_bit, two_stages
from tests.sweeps import slow

MODEL = {"a": 2, "b": 2}
# By name: the shape, the spec, and the matrix that a quantizer makes of one layer.
LEAVES = {
    "both": ((40, 128), P("b", "a"), (40, 128)),
    "odd columns": ((70, 28), P(None, ("b", "a")), (70, 28)),
    "heads": ((5, 12, 22), P(None, ("a", "b")), (60, 22)),
    "stack": ((4, 36, 30), P("a", "b"), (36, 30)),
    "long vector": ((4176,), P(("a", "b")), (696, 6)),
    "whole": ((33, 20), P(), (33, 20)),
    "one output": ((7, 588, 1), P(None, ("a", "b")), (686, 6)),
    "ragged": ((4116,), P(("b", "a")), (686, 6)),
    "sliver": ((12, 48), P(("a", "b")), (12, 48)),
    "small": ((8,), P("a"), None),
}
QUICK = ["both", "stack", "ragged"]


def sequence_of(names, replicas, steps=3):
    return [{k: normal(step, replicas, *LEAVES[k][0]) for k in names} for step in range(steps)]


def split(make, tree, devices, model=MODEL):
    rule = make(min_size=64, stacked={name: name == "stack" for name in tree})
    specs = {name: LEAVES[name][1] for name in tree} if model else None
    return Exchanger(rule, tree, devices, specs=specs, model=model)


def layers_of(name, x):
    """`[layers, replicas, ...]`"""
    return x.swapaxes(0, 1) if name == "stack" else x[None]


def mean(x):
    return x.mean(0)


@pytest.mark.parametrize(
    ("make", "quantize", "reduce", "devices", "replicas", "names"),
    [
        (rules.one_bit, one_bit, mean, 3, 3, QUICK),
        *slow(
            (functools.partial(rules.one_bit, kernel="xla"), one_bit, mean, 2, 4, LEAVES),
            (
                functools.partial(rules.one_bit, combine="adasum"),
                one_bit,
                reference.adasum,
                2,
                4,
                LEAVES,
            ),
            (functools.partial(rules.mean, wire="int8"), eight_bit, mean, 2, 6, LEAVES),
            (
                functools.partial(rules.adasum, wire="int8"),
                eight_bit,
                reference.adasum,
                3,
                3,
                LEAVES,
            ),
        ),
    ],
)
def test_quantizers_against_numpy(make, quantize, reduce, devices, replicas, names):
    trees = sequence_of(names, replicas)
    exchange = split(make, trees[0], devices)
    results = [exchange(tree) for tree in trees]
    for name in names:
        matrix = LEAVES[name][2]
        for layer in range(len(layers_of(name, trees[0][name]))):
            given = [
                layers_of(name, x[name])[layer].reshape(replicas, *matrix or [-1]) for x in trees
            ]
            expected = two_stages(quantize if matrix else lambda x: x, reduce, given)
            found = [layers_of(name, x[name][None])[layer].reshape(matrix or -1) for x in results]
            assert_mostly_close(found, list(expected), 1e-5, 0.999)


def two_level(within, across):
    return lambda **options: rules.two_level(within(**options), across(**options), group_size=2)


def plain(**_):
    return rules.mean()


POWER = functools.partial(rules.power_sgd, 2)
RULES = {
    "power_sgd": POWER,
    "two_level": two_level(plain, rules.one_bit),
    "float16": functools.partial(rules.mean, wire="float16"),
    "one_bit": rules.one_bit,
    "int8": functools.partial(rules.mean, wire="int8"),
    "adasum(power_sgd)": functools.partial(POWER, combine="adasum"),
    "adasum(bfloat16)": functools.partial(rules.adasum, wire="bfloat16"),
    "top_k": functools.partial(
        rules.top_k, (0.5, 0.95), ramp_steps=2, momentum=0.5, warmup_steps=1
    ),
    "two compressors": two_level(POWER, POWER),
    "adasum across": two_level(plain, functools.partial(POWER, combine="adasum")),
}


@pytest.mark.parametrize(
    ("name", "names"), [("two_level", ["odd columns"]), *slow(*((x, LEAVES) for x in RULES))]
)
def test_results_and_states_are_those_of_one_device(name, names):
    trees, weight = sequence_of(names, 4), np.float32([1, 3, 0, 2])
    many, one = split(RULES[name], trees[0], 2), split(RULES[name], trees[0], 1, None)
    tolerance = {"float16": 2e-3, "adasum(bfloat16)": 2e-2}.get(name, 2e-4)
    assert_close(*([exchange(x, weight) for x in trees] for exchange in (many, one)), tolerance)
    assert_close(many.state, one.state, tolerance)


def halved_peak(tree, state, *, axis_name, weight=None):
    means = fnpar.collectives.mean(tree, axis_name)
    return jax.tree.map(lambda x: x / (2 * x.max()), means), state


@pytest.mark.slow
def test_two_levels_give_a_users_rule_whole_leaves():
    (tree,) = sequence_of(["both"], 4, 1)
    own = rules.Rule(name="own", combine=halved_peak)
    found = split(lambda **_: rules.two_level(rules.mean(), own, group_size=2), tree, 2)(tree)
    expected = tree["both"].mean(0)
    assert_close(found, expected / (2 * expected.max()))


def traced(rule, shape, spec, devices, ways):
    """The bytes that one device sends to other replicas."""
    mesh = jax.sharding.AbstractMesh((devices, ways), ("data", "model"))
    strategy = fnpar.strategies.synchronous(optax.identity(), rule)
    params = jax.ShapeDtypeStruct(shape, "f4")
    state = fnpar.TrainState.abstract(params, strategy, mesh=mesh, param_specs=spec)
    return exchange_cost(state).bytes


@pytest.mark.parametrize(
    ("make", "shape", "spec"),
    [
        (RULES["int8"], (512, 64), P(None, "model")),
        *slow((rules.one_bit, (32, 4096), P("model")), (POWER, (64, 64), P("model"))),
    ],
)
def test_a_sliver_sends_no_more_than_a_plain_all_reduce(make, shape, spec):
    assert traced(make(), shape, spec, 64, 32) <= traced(rules.sum(), shape, spec, 64, 32)


def test_a_shard_may_not_end_between_two_columns_that_share_their_room():
    with pytest.raises(fnpar.UsageError, match=r"split in 128 .* 3 columns.* fewer ways"):
        traced(rules.one_bit(), (512, 384), P(None, "model"), 2, 128)


@pytest.mark.slow
def test_a_users_rule_may_compress_only_some_leaves():
    inner, (tree,) = rules.one_bit(), sequence_of(["both", "whole"], 2, 1)

    def combine(tree, state, *, axis_name, weight=None):
        some, state = inner.combine({"both": tree["both"]}, state, axis_name=axis_name)
        return some | {"whole": fnpar.collectives.mean(tree["whole"], axis_name)}, state

    rule = rules.Rule(name="some", init=lambda x: inner.init({"both": x["both"]}), combine=combine)
    exchange = split(lambda **_: rule, tree, 2)
    assert_close(exchange(tree), [*two_stages(one_bit, mean, [tree["both"]]), mean(tree["whole"])])
    assert exchange.state.leaves["both"].sender.value.sharding.spec == P("data", "b", "a")
