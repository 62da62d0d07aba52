"""Whether a run's state, its batch and its step fit in memory, found before the first step."""

from __future__ import annotations

import contextlib
from typing import Any

import jax

from fnpar._trees import PyTree
from fnpar.cluster import watchdog
from fnpar.loop.growth import BatchGrowth
from fnpar.step import ParallelStep, memory, states_in, with_room

_HELD_BATCHES = 2  # One as it is read, and one on the devices.
_SMALLER_BATCH = "Use a smaller batch or fewer replicas."
_SMALLER_STEP = "Use a smaller batch or model, more microbatches, or fewer replicas on a device."


def require_room_for_state(state: Any, growth: BatchGrowth | None) -> None:
    """It may be abstract, and is then about to be made or restored."""
    states = [with_room(one) if growth else one for one in states_in(state)]
    size = sum(memory.bytes_per_device(one, one.layout.shardings(one)) for one in states)
    memory.require_room("The state", size, states[0].mesh)
    if growth and growth.up_to:
        shardings = jax.tree.leaves([one.layout.shardings(one) for one in states])
        held = size * sum(x.platform == "cpu" for x in states[0].mesh.local_devices)
        held += sum(map(_distinct_bytes, jax.tree.leaves(states), shardings))
        memory.require_room_on_host("A trial of a larger batch", held, "Grow it by a schedule.")


def require_room_for_step(step: Any, state: Any, batch: PyTree) -> None:
    """`batch` is the shapes of the first, if they are known without reading it."""
    if batch is None:
        return
    first, leaves = states_in(state)[0], jax.tree.leaves(batch)
    size = _HELD_BATCHES * memory.bytes_per_device(leaves, [first.layout.by_replica] * len(leaves))
    what = f"batch of {leaves[0].shape[0]:,} examples"
    memory.require_room(f"Reading a {what}", size, first.mesh, _SMALLER_BATCH)
    # An accelerator reports a failed allocation at once, but a host may promise what it lacks.
    if isinstance(step, ParallelStep) and jax.default_backend() == "cpu":
        with watchdog.excused("compiling the step"):
            program = step.lower(state, batch).compile()  # The first call does not compile again.
        memory.require_room_to_run(f"A step on a {what}", program, first.mesh, _SMALLER_STEP)


def taking_first_step() -> contextlib.AbstractContextManager[None]:
    return memory.running_out("The step", _SMALLER_STEP)


def _distinct_bytes(array: Any, sharding: jax.sharding.Sharding) -> int:
    """Those of this process's shards, without their repeats."""
    shards = set(map(str, sharding.addressable_devices_indices_map(array.shape).values()))
    return len(shards) * memory.bytes_per_device(array, sharding)
