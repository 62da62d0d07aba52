"""Arrays that wait in the host's memory, so that the devices need not hold a state twice."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnpar._trees import PyTree, flatten
from fnpar.cluster import watchdog
from fnpar.step import without_key_type


@dataclasses.dataclass
class Parked:
    """This process's distinct shards of an array, in the host's memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding
    shards: dict[str, np.ndarray]

    @classmethod
    def of(cls, value: jax.Array) -> Parked:
        distinct = {str(shard.index): shard.data for shard in value.addressable_shards}
        shards = {index: np.array(data) for index, data in distinct.items()}
        return cls(value.shape, value.dtype, value.sharding, shards)

    def to_devices(self) -> jax.Array:
        shards, self.shards = self.shards, {}  # So that the host lets go of one array at a time.
        value = jax.make_array_from_callback(
            self.shape, self.sharding, lambda index: shards[str(index)], self.dtype
        )
        return jax.block_until_ready(value)


def set_aside(tree: PyTree) -> Callable[[PyTree], PyTree]:
    """Copies arrays that a step is about to donate.

    Returns:
        A function that deletes what the steps have made of them, and gives them back as they were.
    """
    leaves, structure = flatten(tree)
    with watchdog.excused("copying the state to the host"):
        copies = [Parked.of(without_key_type(x)) for x in leaves]

    def restored(x: Any, copy: Parked) -> jax.Array:
        if not x.is_deleted():
            return x
        value = copy.to_devices()
        return value if value.dtype == x.dtype else jax.random.wrap_key_data(value, dtype=x.dtype)

    def put_back(later: PyTree) -> PyTree:
        own = set(map(id, leaves))
        for x in jax.tree.leaves(jax.block_until_ready(later)):
            if id(x) not in own and not x.is_deleted():
                x.delete()
        with watchdog.excused("copying the state to the devices"):
            return structure.unflatten(map(restored, leaves, copies))

    return put_back
