"""Arrays that stay in their files until it is known which device needs which part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Index = tuple[slice, ...]


class Deferred(jax.ShapeDtypeStruct):
    """A shape whose values `read(index, dtype)` gives, with a slice for each axis."""

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, read: Callable[[Index, Any], np.ndarray]
    ) -> None:
        super().__init__(shape, dtype)
        self._read = read

    def astype(self, dtype: Any) -> Deferred:
        return Deferred(self.shape, dtype, self._read)

    def whole(self) -> np.ndarray:
        return self._read(tuple(slice(0, length) for length in self.shape), self.dtype)

    def placed(self, sharding: jax.sharding.Sharding) -> jax.Array:
        """Reads each of this process's shards once, and holds one of them at a time."""
        holders: dict[tuple[Any, ...], list[jax.Device]] = {}
        for device, index in sharding.addressable_devices_indices_map(self.shape).items():
            bounds = (part.indices(n)[:2] for part, n in zip(index or (), self.shape, strict=True))
            holders.setdefault(tuple(bounds), []).append(device)
        shards = []
        for place, devices in holders.items():
            values = self._read(tuple(slice(*pair) for pair in place), self.dtype)
            # Copies, since a step updates each device's shard in place.
            copies = [jax.device_put(values, device, may_alias=False) for device in devices]
            shards += jax.block_until_ready(copies)
            del values
        return jax.make_array_from_single_device_arrays(self.shape, sharding, shards)
