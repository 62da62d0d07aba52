"""Adasum of replicas that hold unequal numbers of examples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnpar
from fnpar.collectives import _schedule, adasum, adasum_stacked, count_traffic
from tests import reference
from tests.collectives.test_adasum import KERNELS, TOLERANCE, mixed_tree
from tests.replicas import assert_close, assert_same_bits, mesh_of, one_copy, replicated
from tests.sweeps import slow

SEEDS = st.integers(0, 1000)
WEIGHTS = st.lists(st.sampled_from([0, 1e-3, 1, 7, 90, 900, 1e7]), min_size=7, max_size=7)


def with_idle_replica(tree, seed=0):
    """Weights for `tree`, in which a replica, unless there are only two, then holds NaN."""
    replicas = len(jax.tree.leaves(tree)[0])
    weights = np.random.default_rng(seed).integers(1, 50, replicas).astype(np.float32)
    if replicas > 2:
        weights[2] = 0
        for leaf in jax.tree.leaves(tree):
            leaf[2] = np.nan
    return tree, weights


def weighted(**options):
    return lambda given, names: adasum(given[0], names, weight=given[1], **options)


def assert_is_weighted(result, tree, weights, group_size=1):
    for ours, rows in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True):
        assert ours.dtype == rows.dtype
        expected = reference.weighted_adasum(rows, weights, group_size)
        assert_close(ours, expected, TOLERANCE[rows.dtype.name])


def few_leaves(replicas):
    tree = mixed_tree(replicas)
    return {"half": tree["half"][0], "large": tree["large"], "matrix": tree["matrix"]}


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize(
    ("devices", "rows", "group_size", "kernel"),
    [
        (2, 1, 1, "native"),  # A swap.
        (8, 3, 1, "native"),  # Several runs of dealt rows.
        *slow((6, 2, 4, "native")),  # Groups over devices, then a second stage.
        *slow((2, 1, 1, "xla"), (3, 1, 1, "xla"), (8, 3, 1, "xla"), (1, 21, 1, "xla")),
        *slow(*((*x, "native") for x in [(1, 1, 1), (2, 4, 1), (12, 1, 1), (12, 3, 1), (3, 7, 1)])),
        *slow(*((*x, "native") for x in [(6, 1, 3), (2, 3, 2), (8, 1, 2), (4, 1, 4), (2, 4, 4)])),
    ],
)
def test_on_devices(devices, rows, group_size, kernel):
    given = with_idle_replica(few_leaves(devices * rows))
    combine = weighted(kernel=kernel, group_size=group_size)
    assert_is_weighted(one_copy(replicated(combine, devices, rows)(given)), *given, group_size)


@pytest.mark.slow
@pytest.mark.usefixtures("like_a_large_tree")
def test_in_three_stages(monkeypatch):
    monkeypatch.setattr(_schedule, "MAX_ROWS", 2)
    monkeypatch.setattr(_schedule, "RUN", 2)
    assert len(_schedule.plan(1, 12)) == 4
    given = with_idle_replica(few_leaves(12))
    assert_is_weighted(one_copy(replicated(weighted(), 12)(given)), *given)


def test_a_small_tree_in_a_checked_shard_map():
    x, weights = with_idle_replica(mixed_tree(3)["matrix"])
    combine = jax.shard_map(
        lambda x, weight: adasum(x[0], "data", weight=weight[0]),
        mesh=mesh_of(3),
        in_specs=jax.P("data"),
        out_specs=jax.P(),
    )
    assert_is_weighted(jax.jit(combine)(x, weights), x, weights)


@pytest.mark.parametrize(
    ("replicas", "group_size", "kernel"),
    [(21, 1, "native"), *slow((6, 2, "xla"), (64, 1, "native"), (21, 1, "xla"))],
)
def test_stacked(replicas, group_size, kernel):
    tree, weights = with_idle_replica(mixed_tree(replicas))
    result = adasum_stacked(tree, kernel, group_size=group_size, weights=weights)
    assert_is_weighted(result, tree, weights, group_size)


def of_seven(rows, weights, kernel):
    return adasum_stacked(rows.astype(np.float32), kernel, weights=np.float32(weights))


@given(seed=SEEDS, weights=WEIGHTS.filter(any))
@KERNELS
def test_equal_inputs_give_that_input_and_orthogonal_ones_their_weighted_sum(kernel, seed, weights):
    row = np.random.default_rng(seed).normal(size=8)
    assert_close(of_seven(np.tile(row, (7, 1)), weights, kernel), row)
    apart = np.diag(row)[:7]
    assert_close(of_seven(apart, weights, kernel), np.array(weights) / max(weights) @ apart)


@given(seed=SEEDS, weights=WEIGHTS, fading=st.integers(0, 6))
@KERNELS
def test_the_formula_holds_down_to_a_weight_of_zero(kernel, seed, weights, fading):
    rows = np.random.default_rng(seed).normal(1, 1, (7, 8))
    weights[fading], weights[fading - 1] = 0, 5
    without = of_seven(rows, weights, kernel)
    assert_close(without, reference.weighted_adasum(rows, weights))
    weights[fading] = 1e-10
    assert_close(of_seven(rows, weights, kernel), without)


@pytest.mark.parametrize("kernel", ["native", *slow("xla")])
def test_equal_weights_change_no_bit_and_none_give_zero(kernel):
    rows = np.random.default_rng(0).normal(1, 1, (7, 8)).astype(np.float32)
    assert_same_bits(of_seven(rows, [0.3] * 7, kernel), adasum_stacked(rows, kernel))
    assert not of_seven(rows, [0] * 7, kernel).any()
    for bad in (-1, np.nan, np.inf):
        assert np.isnan(of_seven(rows, [bad] + [1] * 6, kernel)).all()


@pytest.mark.parametrize("kernel", slow("native", "xla"))
def test_equal_weights_give_horovods_result(kernel):
    cases = {k: v for k, v in reference.horovod_cases(8).items() if v[0].dtype == np.float32}
    tree = {name: inputs for name, (inputs, _) in cases.items()}
    for name, ours in adasum_stacked(tree, kernel, weights=np.full(8, 90)).items():
        reference.assert_matches_horovod(name, ours, *cases[name], kernel)


def test_the_weights_cost_one_small_gather():
    given = np.zeros((8, 1 << 16), np.float32), np.ones(8, np.float32)
    plain, ours = (
        count_traffic(jax.make_jaxpr(replicated(combine, 8))(given), {"data": 8})
        for combine in (lambda given, names: adasum(given[0], names), weighted())
    )
    assert (ours.bytes, ours.rounds) == (plain.bytes + 7 * 4, plain.rounds + 1)


def test_weights_of_the_wrong_shape_are_refused():
    x = jnp.ones((4, 2))
    with pytest.raises(fnpar.UsageError, match=r"weights has shape \(3,\), but must have \(4,\)"):
        adasum_stacked(x, weights=[1, 2, 3])
    with pytest.raises(fnpar.UsageError, match=r"weight has shape \(2,\)"):
        jax.vmap(functools.partial(adasum, axis_name="i", weight=x[0]), axis_name="i")(x)
