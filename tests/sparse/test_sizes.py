"""What a table costs does not grow with it, and nothing wraps in a very large one."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import fnpar
from fnpar import sparse
from fnpar.sparse import _addresses
from fnpar.step import exchange_cost, memory
from tests.sparse.reference import BATCH, WIDTH, batch_of, given_step, state_of
from tests.sparse.test_updates import follow_the_dictionary, mesh_of

ABSTRACT = {"make": fnpar.TrainState.abstract}


def test_a_trillion_parameters_are_planned_from_shapes():
    table = sparse.Table(rows=2**33, width=128, optimizer=sparse.adagrad(0.1))
    state = state_of(table, mesh=AbstractMesh((1024,), ("data",)), replicas=1024, **ABSTRACT)
    assert memory.bytes_per_device(state.tables["t"].stored) == 2**23 * 129 * 4
    rows_and_gradients = 2 * 100_000 * 128 * 4
    assert 1 < exchange_cost(state, {"t": 100_000}).bytes / rows_and_gradients < 1.75
    with pytest.raises(fnpar.UsageError, match="2,147,483,648 rows on each of 4 devices"):
        state_of(table, **ABSTRACT)


@pytest.mark.slow
def test_addresses_of_two_words_work_like_those_of_one(monkeypatch):
    monkeypatch.setattr(_addresses, "MOST_NARROW_ROWS", 100)
    follow_the_dictionary(
        sparse.Table(rows=70_003, width=WIDTH, optimizer=sparse.sgd(0.1)), mesh_of(4)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "capacity"])
@pytest.mark.parametrize(("devices", "axes"), [(1, {}), (4, {}), (4, {"model": 2})], ids=str)
def test_a_step_works_in_place_with_the_same_temporaries_at_any_size(kind, devices, axes):
    batch = batch_of(np.arange(BATCH), np.random.default_rng(0), keyed=kind == "capacity")
    temporaries = set()
    for size in (2**16, 2**23):
        table = sparse.Table(**{kind: size}, width=WIDTH, optimizer=sparse.adam(0.1))
        state = state_of(table, mesh=mesh_of(devices, **axes), **ABSTRACT)
        needs = given_step.lower(state, batch).compile().memory_analysis()
        assert needs.alias_size_in_bytes >= memory.bytes_per_device(state.tables["t"].stored)
        temporaries.add(needs.temp_size_in_bytes)
    assert max(temporaries) < 1.05 * min(temporaries)


def test_first_values_depend_on_the_seed_and_not_on_the_devices():
    table = sparse.Table(rows=5003, width=WIDTH, optimizer=sparse.sgd(1), init=0.5)
    first, same, other = (
        state_of(table, devices, seed=seed, replicas=12).tables["t"].to_numpy()[1]
        for devices, seed in [(3, 0), (1, 0), (3, 1)]
    )
    np.testing.assert_array_equal(first, same)
    assert np.histogram(first, 5, (-0.5, 0.5))[0] == pytest.approx([first.size / 5] * 5, rel=0.06)
    correlations = np.corrcoef(np.hstack([first[1:], first[:-1], other[1:]]).T)
    assert np.abs(correlations - np.eye(3 * WIDTH)).max() < 0.06


@pytest.mark.parametrize("kind", ["rows", "capacity"])
def test_a_lookup_from_the_weights_exports_for_any_batch(kind):
    table = sparse.Table(**{kind: 200}, width=WIDTH, optimizer=sparse.sgd(1))
    weights = state_of(table, **ABSTRACT).tables["t"].weights

    def forward(weights, high, low):
        return table.lookup(weights, sparse.bags(sparse.Keys(high, low), padding=-1))

    words = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), np.uint32)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    exported = jax.export.export(jax.jit(forward))(shapes, words, words)
    assert (exported.nr_devices, exported.out_avals[0].shape) == (1, (words.shape[0], WIDTH))
