"""Lays a mesh over the hardware, so that what talks most has the fastest links."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar.collectives import DATA_AXIS


def make_mesh(devices: Sequence[Any] | None = None, /, **axes: int) -> Mesh:
    """A mesh whose first axis is "data", which takes the devices that the other axes leave.

        fnpar.make_mesh(fsdp=4, model=2)  # On 32 devices: data 4 x fsdp 4 x model 2.

    A replica's axes follow a TPU's rings, and stay within a slice or a GPU host where they fit.
    "data" crosses the slower links between those, which `jax.make_mesh` refuses to span. The axes
    are of type Auto; `mesh.update(axis_types=...)` gives others.

    Args:
        devices: By default, those of all processes.
        **axes: The sizes of the axes that one replica spans. Name last the one that talks most.
    """
    devices = list(jax.devices() if devices is None else devices)
    sizes = {name: positive_int(name, size) for name, size in axes.items()}
    given, span = sizes.pop(DATA_AXIS, None), math.prod(sizes.values())
    if not devices or len(devices) % span or given not in (None, len(devices) // span):
        raise UsageError(
            f"The axes {axes} do not fit {len(devices)} devices. Leave out {DATA_AXIS!r}, and give "
            "the others sizes whose product divides that number."
        )
    sizes = {DATA_AXIS: len(devices) // span, **sizes}
    return Mesh(arranged(devices, tuple(sizes.values())), tuple(sizes))


def arranged(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """The devices in that shape. Its first axes take the links between slices."""
    if devices[0].platform == "cpu":
        return np.array(devices).reshape(shape)
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    across, left = [], len(slices)
    for size in shape:
        across.append(math.gcd(size, left))
        left //= across[-1]
    within = [size // part for size, part in zip(shape, across, strict=True)]
    if len(set(slices.values())) == 1:
        try:
            if len(slices) == 1:
                return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            return mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
        except (AssertionError, NotImplementedError, ValueError):
            pass  # These chips are no whole torus, so there are no rings to follow.
    by_slice = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.id))
    return np.array(by_slice).reshape(shape)


def automatic(mesh: Any) -> Any:
    """The same mesh, concrete or abstract, with all its axes of type Auto."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
