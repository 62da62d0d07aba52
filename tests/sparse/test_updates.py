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
from tests.sparse.reference import WIDTH, Dictionary, batch_of, given_step, state_of

REPLICAS, BATCH = 4, 512
SCHEDULE = optax.linear_schedule(0.1, 0.02, 4)


def mesh_of(devices, explicit=False, **axes):
    mesh = fnpar.make_mesh(jax.devices()[:devices], **axes)
    return mesh.update(axis_types=(AxisType.Explicit,) * (1 + len(axes))) if explicit else mesh


def on_the_first_device(table, candidates, devices):
    shape = geometry(table)
    first = shape.address(sparse.keys(candidates))[0]
    return candidates[first < shape.share(devices) * shape.stride]


def follow_the_dictionary(optimizer, keyed, mesh):
    """Through even ids, frequent ones, one id, and ids that all live on one device."""
    random = np.random.default_rng(0)
    size = (
        {"capacity": 20_000, "init": 0.0} if keyed else {"rows": 70_001 if mesh.size > 4 else 5003}
    )
    table = sparse.Table(**size, width=WIDTH, optimizer=getattr(sparse, optimizer)(SCHEDULE))
    known = np.arange(table.size)
    if keyed:  # Some differ only in their upper half.
        known = random.integers(-(2**63), 2**63, 5000)
        known[:6] = 0, -1, 7, 7 + 2**32, -(2**63), 2**63 - 1
    crowded = on_the_first_device(table, known, mesh.size)
    state = state_of(table, mesh=mesh, replicas=REPLICAS)
    expected = Dictionary(state.tables["t"], getattr(reference, optimizer))
    for step, pool in enumerate([known, known[:9], known[-1:], crowded, crowded]):
        ids = random.choice(pool, BATCH)
        batch = batch_of(ids, random, keyed=keyed)
        state, seen = given_step(state, batch)
        np.testing.assert_allclose(seen["rows"].reshape(-1, WIDTH), expected.read(ids), atol=2e-6)
        expected.update(ids, batch["grads"] / REPLICAS, float(SCHEDULE(step)))
    expected.require_like(state.tables["t"])
    some = known[:20].reshape(4, 5)
    np.testing.assert_allclose(state.tables["t"].lookup(some), expected.read(some), atol=2e-6)
    shards = state.tables["t"].stored.values.addressable_shards
    assert len({str(shard.index) for shard in shards}) == mesh.size
    assert sum(len(shard.data) for shard in shards) < table.size * 1.03


QUICK = [
    ("adagrad", False, 4, {}),
    ("adam", True, 8, {"model": 2, "fsdp": 2}),
    ("sgd", False, 1, {}),
]
MESHES = [(1, {}), (2, {}), (4, {}), (6, {"model": 3}), (8, {"model": 2, "fsdp": 2}), (4, {"x": 1})]
SWEEP = [
    pytest.param(optimizer, keyed, *mesh, marks=pytest.mark.slow)
    for optimizer, keyed in [("adam", False), ("adagrad", True)]
    for mesh in MESHES
]


@pytest.mark.parametrize(("optimizer", "keyed", "devices", "axes"), QUICK + SWEEP, ids=str)
def test_a_table_follows_the_dictionary(optimizer, keyed, devices, axes):
    follow_the_dictionary(optimizer, keyed, mesh_of(devices, **axes))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{}, {"model": 2}], ids=str)
def test_a_mesh_may_have_explicit_axes(axes):
    with jax.set_mesh(mesh := mesh_of(4, explicit=True, **axes)):
        follow_the_dictionary("adagrad", bool(axes), mesh)
