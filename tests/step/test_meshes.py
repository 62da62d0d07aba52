"""Meshes over hardware that is only described."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import fnpar
from fnpar.step.meshes import arranged


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    coords: tuple = ()
    core_on_chip: int = 0


def hosts(*counts):
    slices = [host for host, count in enumerate(counts) for _ in range(count)]
    devices = [Device(i, host) for i, host in enumerate(slices)]
    return [devices[i] for i in np.random.default_rng(0).permutation(len(devices))]


def torus(slices, *shape):
    places = itertools.product(range(slices), itertools.product(*map(range, shape)))
    return [Device(i, part, "tpu", "TPU v4", at) for i, (part, at) in enumerate(places)]


def slices_of(grid):
    return np.vectorize(lambda device: device.slice_index)(grid)


@pytest.mark.parametrize(
    ("devices", "shape"),
    [(hosts(8, 8, 8), (6, 2, 2)), (hosts(8, 4), (3, 4)), (torus(2, 4, 4, 4), (8, 4, 4))],
)
def test_a_replica_stays_within_a_slice(devices, shape):
    grid = arranged(devices, shape)
    assert (grid.shape, set(grid.flat)) == (shape, set(devices))
    rows = slices_of(grid).reshape(shape[0], -1)
    assert (rows == rows[:, :1]).all()
    assert (np.diff(rows[:, 0]) >= 0).all()  # So that a slice holds consecutive replicas.


def test_a_replica_larger_than_a_host_keeps_its_last_axis_on_one():
    rows = slices_of(arranged(hosts(8, 8, 8, 8), (2, 4, 4)))
    assert (rows == rows[..., :1]).all()
    assert [set(replica.flat) for replica in rows] == [{0, 1}, {2, 3}]


def test_an_axis_follows_a_ring_of_a_torus():
    devices = torus(1, 8, 2, 2)

    def dimensions_along_rows(grid):
        places = np.array([[device.coords for device in row] for row in grid])
        return set((places != places[:, :1]).any(1).sum(1))

    assert dimensions_along_rows(np.reshape(devices, (4, 8))) == {3}
    assert dimensions_along_rows(arranged(devices, (4, 8))) == {1}


def test_a_part_of_a_torus_keeps_its_order():
    devices = torus(1, 2, 2, 2)[:6]
    assert arranged(devices, (3, 2)).ravel().tolist() == devices


def test_data_takes_what_the_other_axes_leave():
    mesh = fnpar.make_mesh(fsdp=2, model=3)
    assert list(mesh.shape.items()) == [("data", 2), ("fsdp", 2), ("model", 3)]
    assert mesh.devices.ravel().tolist() == jax.devices()
    assert dict(fnpar.make_mesh(jax.devices()[:3], data=3).shape) == {"data": 3}
    for axes in ({"model": 5}, {"data": 2, "model": 2}):
        with pytest.raises(fnpar.UsageError, match="do not fit 12 devices"):
            fnpar.make_mesh(**axes)
