"""The link between replicas, measured by all-reduces along the mesh's "data" axis."""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnpar.cluster import agreement, watchdog
from fnpar.collectives import DATA_AXIS, Traffic

_CHAINED = 8  # Rounds in one call, or the cost of the call would pass for latency.
_SIZES = [2**power for power in (18, 21, 24, 27)]
_LONG_ENOUGH, _TRIES = 0.1, 5


class Link(NamedTuple):
    latency: float
    """The seconds for an all-reduce of one number."""
    bandwidth: float
    """The bytes that each device sends in a second, while all do."""

    def seconds(self, traffic: Traffic, period: int = 1) -> float:
        """In a step, for traffic as `exchange_cost` counts it."""
        return traffic.bytes / self.bandwidth + traffic.rounds * self.latency / period


def measure(mesh: Mesh, exchanged: int) -> Link:
    """With messages that grow until they take long, or hold the bytes that are `exchanged`."""
    latency, devices = _all_reduce(mesh, 4, _CHAINED), mesh.shape[DATA_AXIS]
    for size in _SIZES:
        seconds = _all_reduce(mesh, size, 1)
        if seconds > 4 * latency and (seconds > _LONG_ENOUGH or size >= exchanged):
            break
    sending = max(seconds - latency, seconds / 2)
    return Link(latency, 2 * (devices - 1) / devices * size / sending)


def line_up() -> None:
    """Starts the processes at one moment. A message through the coordinator reaches some late."""
    if jax.process_count() > 1:
        with watchdog.waiting():
            multihost_utils.sync_global_devices("fnpar tune")


def _all_reduce(mesh: Mesh, size: int, rounds: int) -> float:
    """The median seconds for a round on the slowest process, with `size` bytes on each device."""
    spread = PartitionSpec(mesh.axis_names)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False)
    def chain(x: jax.Array) -> jax.Array:
        for _ in range(rounds):  # XLA would not send what it can see to be the same everywhere.
            x = lax.psum(x * lax.axis_index(DATA_AXIS), DATA_AXIS)
        return x

    zeros = np.zeros(size // 4, np.float32)
    x: Any = jax.make_array_from_callback(
        (mesh.size * len(zeros),), NamedSharding(mesh, spread), lambda _: zeros
    )
    own = []
    for _ in range(1 + _TRIES):
        line_up()
        with watchdog.excused("measuring the link"), watchdog.waiting():
            began = time.perf_counter()
            x = chain(x).block_until_ready()
            own.append(time.perf_counter() - began)
    slowest = list(map(max, zip(*agreement.gather(own), strict=True)))
    return statistics.median(slowest[1:]) / rounds
