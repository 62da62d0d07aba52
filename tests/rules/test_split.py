"""On leaves that are split or stacked, a compressor gives what it gives on whole, single ones."""

import collections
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
from tests.rules.running import Exchanger, normal
from tests.rules.test_quantized import eight_bit, one_bit, two_stages
from tests.sweeps import slow

MODEL = {"a": 2, "b": 2}
# By name: the shape, the spec, and the matrix that a quantizer makes of one layer.
LEAVES = {
    "both": ((16, 1024), P("b", "a"), (16, 1024)),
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
    """`[layers, replicas, rows, columns]`"""
    return x.reshape(len(x), -1, *LEAVES[name][2]).swapaxes(0, 1)


def mean(x):
    return x.mean(0)


def nearest(quantize, x, found):
    """At a tie, which float32 may break the other way, it takes the side that was `found`.

    The nudge decides within a thousandth of a value's error, and changes no column's scale.
    """
    return quantize(x + 1e-3 * (found - x))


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
    held, owed = collections.defaultdict(int), collections.defaultdict(int)
    for tree in trees:
        results = exchange(tree)
        for name, state in jax.device_get(exchange.state.leaves).items():
            if state is None:
                assert_close(results[name], reduce(tree[name]))
                continue
            arrays = tree[name], state.sender.value, results[name][None]
            layers = zip(*(layers_of(name, x) for x in arrays), strict=True)
            for layer, (given, kept, (result,)) in enumerate(layers):
                x = given.astype(np.float64) + held[name, layer]
                sent = np.array(
                    [nearest(quantize, *pair) for pair in zip(x, x - kept, strict=True)]
                )
                total = reduce(sent) + owed[name, layer]
                expected = nearest(quantize, total, result)
                assert_close((x - kept, result), (sent, expected))
                held[name, layer], owed[name, layer] = x - sent, total - expected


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


def traced(rule, shapes, spec, devices, ways):
    """The bytes that one device sends to other replicas."""
    mesh = jax.sharding.AbstractMesh((devices, ways), ("data", "model"))
    strategy = fnpar.strategies.synchronous(optax.identity(), rule)
    params = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    state = fnpar.TrainState.abstract(params, strategy, mesh=mesh, param_specs=spec)
    return exchange_cost(state).bytes


@pytest.mark.parametrize(
    ("make", "shape", "spec"),
    [
        (rules.one_bit, (11008,), P("model")),
        *slow(
            (RULES["int8"], (512, 256), P(None, "model")),
            (rules.one_bit, (256, 4096), P("model")),
            (POWER, (256, 256), P("model")),
        ),
    ],
)
def test_a_sliver_sends_no_more_than_a_plain_all_reduce(make, shape, spec):
    assert traced(make(), [shape], spec, 16, 256) <= traced(rules.sum(), [shape], spec, 16, 256)


def test_adasum_takes_slivers_only_if_the_other_leaves_make_up_for_them():
    rule, shapes, spec = rules.adasum(wire="int8"), [(32, 512), (512, 512)], P("model")
    with pytest.raises(fnpar.UsageError, match=r"more than plain .* shards of \(1, 512\)"):
        traced(rule, shapes[:1], spec, 2, 32)
    assert 2 * traced(rule, shapes, spec, 2, 32) < traced(rules.adasum(), shapes, spec, 2, 32)


def test_a_llamas_columns_may_be_split_in_256():
    sent = traced(rules.one_bit(), [(4096, 11008)], P(None, "model"), 2, 256)
    assert 30 * sent < 4 * 4096 * 43


def test_a_shard_may_not_end_between_two_columns_that_share_their_room():
    with pytest.raises(fnpar.UsageError, match=r"split in 1024 .* 3 columns.* fewer ways"):
        traced(rules.one_bit(), [(512, 3072)], P(None, "model"), 2, 1024)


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
