"""Compressors in a step whose replicas span several devices."""

import math

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import rules, strategies
from fnpar.step import exchange_cost
from tests import hlo
from tests.replicas import assert_close, assert_copies_agree, assert_same_bits
from tests.rules.running import assert_mostly_close, normal
from tests.step.test_sharded import grid
from tests.sweeps import slow

SGD, AXES = optax.sgd(0.1), ("data", "fsdp", "model")
SHAPES = {"embed": (192, 128), "heads": (4, 96, 4, 40)}
SPECS = {"embed": P("model", "fsdp"), "heads": P("fsdp", None, "model")}
STACKED = {"stacked": {"embed": False, "heads": True}}
RULES = {
    "one_bit": (rules.one_bit(**STACKED), 14),
    "power_sgd": (rules.power_sgd(2, **STACKED), 15),
    "int8": (rules.mean(wire="int8", **STACKED), 3.5),
    "float16": (rules.mean(wire="float16", **STACKED), 1.99),
    "adasum(one_bit)": (rules.one_bit(combine="adasum", **STACKED), 13),
}


@fnpar.parallelize
def step(state, targets):
    grads = jax.tree.map(lambda p, x: p - x[0], state.params, targets)
    return state.apply_gradients(grads), {}


def targets_at(number, replicas):
    return {name: normal(number, replicas, *shape) for name, shape in SHAPES.items()}


def make(how, strategy, mesh, specs, replicas):
    params = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
    return how(params, strategy, mesh=mesh, replicas=replicas, param_specs=specs)


def train(state, steps):
    for number in range(int(state.step), int(state.step) + steps):
        state, _ = step(state, targets_at(number, state.replicas))
    return state


@pytest.mark.parametrize("name", ["power_sgd", *slow(*(x for x in RULES if x != "power_sgd"))])
def test_no_leaf_is_gathered_and_the_bytes_are_counted(name):
    rule, saving = RULES[name]
    mesh = grid(3, 2, 2, names=AXES)
    state = make(fnpar.TrainState.abstract, strategies.synchronous(SGD, rule), mesh, SPECS, 3)
    targets = {
        k: jax.ShapeDtypeStruct(
            (3, *s), "f4", sharding=jax.NamedSharding(mesh, P("data", *SPECS[k]))
        )
        for k, s in SHAPES.items()
    }
    text = step.lower(state, targets).compile().as_text()
    shards = [math.prod(shape) for shape in SHAPES.values()]  # A quarter each, of four bytes.
    assert max(size for _, size, n in hlo.collectives(text) if n != 3) < min(shards) / 3
    assert saving * hlo.bytes_sent(text, among=3) <= 2 * 2 / 3 * sum(shards)
    assert hlo.bytes_sent(text) <= 2 * 2 / 3 * sum(shards)
    assert exchange_cost(state).bytes == pytest.approx(hlo.bytes_sent(text, among=3), rel=0.02)
    assert ("one_bit" in text.partition("custom_call_target")[2]) == ("one_bit" in name)
    large = [x for x in jax.tree.leaves(state.strategy_state) if x.size > 2000]
    assert all(12 * math.prod(x.sharding.shard_shape(x.shape)) == x.size for x in large)


@pytest.mark.slow
def test_two_levels_gather_no_leaf_and_send_one_message_across():
    rule = rules.two_level(rules.mean(), RULES["one_bit"][0], group_size=2)
    mesh, specs = grid(6, 2), {"embed": P(None, "model"), "heads": P(None, None, "model")}
    state = make(fnpar.TrainState.abstract, strategies.synchronous(SGD, rule), mesh, specs, 6)
    text = step.lower(state, targets_at(0, 6)).compile().as_text()
    halves = [2 * math.prod(shape) for shape in SHAPES.values()]
    moved = [size for op, size, n in hlo.collectives(text) if op != "all-reduce"]
    assert set(moved) & {2 * x for x in halves} == set()
    assert max(moved) <= max(halves)
    assert 2 * 12 * hlo.bytes_sent(text, among=3) <= 2 * 2 / 3 * sum(halves)


NESTED = rules.two_level(RULES["power_sgd"][0], RULES["int8"][0], group_size=2)


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [
        (strategies.local(SGD, RULES["one_bit"][0], period=2), AxisType.Auto),
        *slow((strategies.synchronous(SGD, NESTED), AxisType.Auto)),
        *slow((strategies.diloco(SGD, 2, rule=RULES["power_sgd"][0]), AxisType.Explicit)),
    ],
    ids=["local", "two_level", "explicit"],
)
def test_a_checkpoint_moves_between_meshes(strategy, kind, tmp_path):
    split = strategy, grid(2, 2, 2, names=AXES, kind=kind), SPECS
    whole = strategy, grid(1, 1), None
    many, one = (train(make(fnpar.TrainState.create, *x, 4), 3) for x in (split, whole))
    assert_copies_agree(many)
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(many)
        moved = checkpoints.restore(make(fnpar.TrainState.abstract, *whole, 4))
    assert_same_bits(moved, many)
    assert_mostly_close(many, one)
    assert_mostly_close(train(moved, 3), train(many, 3))


@pytest.mark.slow
def test_resizing_on_a_split_mesh_keeps_what_is_held_back():
    rule = RULES["one_bit"][0]
    strategy, mesh = strategies.synchronous(SGD, rule), grid(2, 2, 2, names=AXES)
    four = train(make(fnpar.TrainState.create, strategy, mesh, SPECS, 4), 2)
    four, six = jax.device_get((four, four.resized(6)))
    assert_close(*(rule.residual(x.params, x.strategy_state.rule) for x in (six, four)))
