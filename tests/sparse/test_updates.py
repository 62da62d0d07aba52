"""Lookups and updates against a NumPy dictionary, wherever the rows are."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import fnpar
from fnpar import sparse
from fnpar.sparse._table import geometry
from tests.sparse import reference
from tests.sparse.reference import (
    BATCH,
    REPLICAS,
    ROWS,
    WIDTH,
    Dictionary,
    batch_of,
    given_step,
    state_of,
)

SCHEDULE = optax.linear_schedule(0.1, 0.02, 4)


def mesh_of(devices, explicit=False, **axes):
    mesh = fnpar.make_mesh(jax.devices()[:devices], **axes)
    return mesh.update(axis_types=(AxisType.Explicit,) * (1 + len(axes))) if explicit else mesh


def on_the_first_device(table, candidates, devices):
    shape = geometry(table)
    first = shape.address(sparse.keys(candidates))[0]
    return candidates[first < shape.share(devices) * shape.stride]


def follow_the_dictionary(table, mesh):
    """Through even ids, frequent ones, one id, and ids that all live on one device."""
    random, keyed, rate = np.random.default_rng(0), geometry(table).is_wide, table.optimizer.rate
    known = np.arange(table.size)
    if table.capacity:  # Some differ only in their upper half.
        known = random.integers(-(2**63), 2**63, 5000)
        known[:6] = 0, -1, 7, 7 + 2**32, -(2**63), 2**63 - 1
    crowded = on_the_first_device(table, known, mesh.size)
    state = state_of(table, mesh=mesh)
    optimizer = type(table.optimizer).__name__.lower().strip("_")
    expected = Dictionary(state.tables["t"], getattr(reference, optimizer))
    for step, pool in enumerate([known, known[:9], known[-1:], crowded, crowded]):
        ids = random.choice(pool, BATCH)
        batch = batch_of(ids, random, keyed=keyed)
        state, seen = given_step(state, batch)
        np.testing.assert_allclose(seen["rows"].reshape(-1, WIDTH), expected.read(ids), atol=2e-6)
        expected.update(ids, batch["grads"] / REPLICAS, float(rate(step)))
    expected.require_like(state.tables["t"])
    some = known[:20].reshape(4, 5)
    np.testing.assert_allclose(state.tables["t"].lookup(some), expected.read(some), atol=2e-6)
    shards = state.tables["t"].stored.values.addressable_shards
    assert len({str(shard.index) for shard in shards}) == mesh.size
    assert sum(len(shard.data) for shard in shards) < table.size * 1.03


KEYS = sparse.Table(capacity=20_000, width=WIDTH, optimizer=sparse.adagrad(SCHEDULE), init=0.0)
TABLES = {
    "rows": ROWS,
    "keys": KEYS,
    "sgd": sparse.Table(rows=70_001, width=WIDTH, optimizer=sparse.sgd(SCHEDULE)),
    "adam": sparse.Table(rows=70_001, width=WIDTH, optimizer=sparse.adam(SCHEDULE)),
}
MESHES = [(1, {}), (2, {}), (8, {}), (6, {"model": 3}), (8, {"model": 2, "fsdp": 2}), (4, {"x": 1})]
SWEEP = [
    pytest.param(x, *mesh, marks=pytest.mark.slow) for x in ("adam", "keys") for mesh in MESHES
]


@pytest.mark.parametrize(
    ("table", "devices", "axes"), [("rows", 4, {}), ("sgd", 4, {"model": 2}), *SWEEP], ids=str
)
def test_a_table_follows_the_dictionary(table, devices, axes):
    follow_the_dictionary(TABLES[table], mesh_of(devices, **axes))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{}, {"model": 2}], ids=str)
def test_a_mesh_may_have_explicit_axes(axes):
    with jax.set_mesh(mesh := mesh_of(4, explicit=True, **axes)):
        follow_the_dictionary(KEYS if axes else ROWS, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["adam", "keys"])
def test_jax_may_have_64_bit_types(table):
    with jax.enable_x64():
        follow_the_dictionary(TABLES[table], mesh_of(2))
