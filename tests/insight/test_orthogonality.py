import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from fnpar import rules, strategies
from tests import hlo, reference
from tests.insight.support import create, given_step, gradients
from tests.replicas import assert_close, assert_copies_agree

SGD = optax.sgd(1.0)
# Enough bytes that the replicas do not simply gather everything.
LARGE = {"b": (7,), "w": (200, 300)}


def expected(rows, weights=None, group_size=1):
    """By the definition, in float64, in which each group's mean is scaled by its share."""
    weights = np.ones(len(rows)) if weights is None else weights.astype(np.float64)
    result = reference.weighted_adasum(rows, weights, group_size)
    weights = weights / weights.reshape(-1, group_size).sum(1).max()
    rows = np.nan_to_num(rows.reshape(len(rows), -1).astype(np.float64)) * weights[:, None]
    inputs = rows.reshape(-1, group_size, rows.shape[1]).sum(1)
    return np.sum(result**2) / np.sum(inputs**2)


def assert_figures(state, grads, *args, tolerance=1e-4):
    wanted = {name: expected(rows, *args) for name, rows in grads.items()}
    assert state.insight.record()["orthogonality"] == pytest.approx(wanted, rel=tolerance)
    assert_copies_agree(state.insight)


def test_it_matches_numpy_for_an_odd_count_in_stages():
    replicas = 19
    state = create(strategies.adasum(SGD), 1, replicas, LARGE)
    grads = gradients(0, replicas, LARGE)
    assert_figures(given_step(state, (grads, None))[0], grads)

    equal = {name: np.stack([x[0]] * replicas) for name, x in grads.items()}
    apart = np.eye(replicas, 60_000, dtype=np.float32).reshape(replicas, 200, 300)
    figures = given_step(state, (equal | {"w": apart}, None))[0].insight.orthogonality
    assert_close(figures, {"b": 1 / replicas, "w": 1})

    idle = given_step(state, (grads | {"b": 0 * grads["b"]}, None))[0]
    assert list(idle.insight.record()["orthogonality"]) == ["w"]
    assert np.isnan(idle.insight.orthogonality["b"])


def test_groups_count_as_their_weighted_means():
    shapes, weights = LARGE, np.array([3, 1, 0, 2, 5, 5], np.float32)
    state = create(strategies.synchronous(SGD, rules.adasum(group_size=2)), 3, 6, shapes)
    grads = gradients(0, 6, shapes)
    grads["w"][2] = np.nan
    state, _ = given_step(state, (grads, weights))
    assert_figures(state, grads, weights, 2, tolerance=0.15)
    small = state.insight.orthogonality["b"]
    assert small == pytest.approx(expected(grads["b"], weights, 2), rel=1e-5)


def test_a_period_measures_displacements_before_the_outer_optimizer_and_only_at_syncs():
    state = create(strategies.adasum(SGD, period=2, outer=optax.sgd(0.3), kernel="xla"))
    first, second = gradients(0), gradients(1)
    weights = np.array([[1, 2, 0, 4], [1, 2, 3, 0]], np.float32)
    text = given_step.lower(state, (first, weights[0])).compile().as_text()
    between_syncs = [hlo.outside_conditionals(text), *hlo.first_branches(text)]
    assert hlo.collectives(text)
    assert not hlo.collectives("\n".join(between_syncs))

    state, _ = given_step(state, (first, weights[0]))
    assert state.insight.record() == {}
    state, _ = given_step(state, (second, weights[1]))
    first["b"][2] = first["w"][2] = second["b"][3] = second["w"][3] = 0
    assert_figures(state, jax.tree.map(np.add, first, second), weights.sum(0))
    assert "noise_scale" not in state.insight.record()


def test_orthogonal_inputs_give_one_whatever_their_weights():
    state = create(strategies.adasum(SGD), 1, shapes={"b": (7,)})
    batch = {"b": np.eye(4, 7, dtype=np.float32)}, np.array([900, 90, 0, 1], np.float32)
    assert_close(given_step(state, batch)[0].insight.orthogonality, {"b": 1})


def test_leaves_that_are_split_in_different_ways_are_not_resharded_to_match():
    mesh = jax.make_mesh((1, 2, 2), ("data", "fsdp", "model"), devices=jax.devices()[:4])
    shapes = {"a": (8, 32), "b": (32, 8), "c": (24,), "d": (200, 100), "e": (100, 200)}
    specs = dict.fromkeys("ad", P("fsdp", "model")) | dict.fromkeys("be", P("model", "fsdp"))
    state = create(strategies.mean(SGD), shapes=shapes, mesh=mesh, param_specs=specs | {"c": None})
    text = given_step.lower(state, (gradients(0, 4, shapes), None)).compile().as_text()
    assert {found[0] for found in hlo.collectives(text)} == {"all-gather", "all-reduce"}


def test_sharded_parameters_give_the_same_figures_and_nothing_large_is_added():
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    sharded = {"mesh": mesh, "param_specs": {"b": None, "w": P("model", None)}}
    shapes = {"b": (7,), "w": (400, 300)}
    batch = gradients(0, 4, shapes), None

    def measured(**options):
        state = create(strategies.adasum(SGD), shapes=shapes, **options)
        text = given_step.lower(state, batch).compile().as_text()
        return state, sorted(found for found in hlo.collectives(text) if found[1] > 16_384)

    (state, large), (_, without) = measured(**sharded), measured(**sharded, insight=False)
    assert large
    assert large == without
    state, _ = given_step(state, batch)
    assert_figures(state, batch[0])
    alone, _ = given_step(create(strategies.adasum(SGD), 1, shapes=shapes), batch)
    for ours, theirs in zip(*(jax.tree.leaves(x.insight) for x in (state, alone)), strict=True):
        assert_close(ours, theirs, 1e-4)
