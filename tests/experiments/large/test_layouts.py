"""A few cases of the matrix in benchmarks/large_models.py."""

import json

import jax
import numpy as np
import pytest

import fnpar
from fnpar.loop.consistency import tree_sha256
from tests.experiments.large import runs, two_ranks
from tests.launching import on_two_ranks


def test_the_exchange_gathers_nothing_as_large_as_a_split_leaf():
    state = runs.tiny("adasum", "sgd", data=2, model=4, replicas=2, width=512).shapes
    split = [x for x in jax.tree.leaves(state.params) if not x.sharding.is_fully_replicated]
    assert 0 < max(runs.gathers_within_replicas(state)) < min(4 * x.size for x in split)


@pytest.mark.slow
def test_a_replica_that_spans_two_processes(tmp_path):
    on_two_ranks("tests.experiments.large.two_ranks", tmp_path)
    first, second = (json.loads((tmp_path / f"rank{i}.json").read_text()) for i in (0, 1))
    assert first == second
    assert first["over_ideal_share"] < 1.15

    run = runs.tiny(*two_ranks.METHOD, replicas=2)
    expected = run.train(run.start(), two_ranks.STEPS)
    with fnpar.Checkpointer(tmp_path / "checkpoints") as checkpoints:
        state = checkpoints.restore(run.shapes)
    assert runs.difference(runs.on_host(state.params), runs.on_host(expected.params)) < 1e-4
    assert first["sha256"] == tree_sha256(state.params)
    assert first["eval"] == pytest.approx(two_ranks.evaluate(run, state), rel=1e-5)


def test_a_few_layers_of_the_7b_config_lower_for_256_devices():
    run = runs.seven_billion("model.layers=2", planned=True)
    text = run.trace().lower(lowering_platforms=("cpu",)).as_text()
    assert "mhlo.num_partitions = 256" in text
    assert "bf16" in text
    for leaf in jax.tree.leaves(run.shapes.params):
        assert np.prod(leaf.sharding.shard_shape(leaf.shape)) <= max(leaf.size / 32, 4096)
