"""Refusing what cannot fit in memory, before the kernel kills the process or a read hangs.

On a CPU a program that fails to allocate leaves arrays whose values never come. Only
`block_until_ready` raises its error, so whatever may be too large is waited for once.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cluster import memory

SMALLER_STATE = (
    "Use a smaller model, fewer replicas on a device, or more devices to split the parameters over."
)


def bytes_per_device(tree: PyTree, shardings: PyTree = None) -> int:
    """Of arrays or their shapes, as `shardings` or else their own lay them out."""
    leaves = jax.tree.leaves(tree)
    placed = [x.sharding for x in leaves] if shardings is None else jax.tree.leaves(shardings)
    return sum(
        math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x, sharding in zip(leaves, placed, strict=True)
    )


def require_room(what: str, size: int, mesh: Mesh, remedy: str = SMALLER_STATE) -> None:
    """Refuses `what` if `size` bytes of it on each device are more than there can ever be."""
    devices = mesh.local_devices
    if not devices:
        return
    if devices[0].platform == "cpu":
        require_room_on_host(what, size * len(devices), remedy)
    elif limit := (devices[0].memory_stats() or {}).get("bytes_limit"):
        _require(what, size, "on each device", limit, f"a {devices[0].device_kind}", remedy)


def require_room_on_host(what: str, size: int, remedy: str) -> None:
    _require(what, size, "in this process", *memory.host_limit(), remedy)


def require_room_to_train(state: Any) -> None:
    """For the shapes of a `TrainState`."""
    gradients = state.layout.per_device * bytes_per_device(state.params)
    require_room("The state with its gradients", bytes_per_device(state) + gradients, state.mesh)


def require_room_to_run(what: str, program: Any, mesh: Mesh, remedy: str) -> None:
    """As `require_room`, for a compiled program with its arguments, results and temporaries."""
    require_room(what, bytes_to_run(program), mesh, remedy)


def bytes_to_run(program: Any) -> int:
    """On each device; 0 if the back end does not say."""
    if not (needs := program.memory_analysis()):
        return 0
    held = needs.argument_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
    return held + needs.temp_size_in_bytes


@contextlib.contextmanager
def running_out(what: str, remedy: str = SMALLER_STATE) -> Iterator[None]:
    """Explains an allocation that fails all the same, because of what else is in memory."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        exhausted = "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause
        if isinstance(error, UsageError) or not (exhausted or isinstance(error, MemoryError)):
            raise
        raise UsageError(
            f"{what} does not fit in memory ({cause.rstrip('.')}). {remedy}"
        ) from error


def _require(what: str, size: int, where: str, limit: int, source: str, remedy: str) -> None:
    if size > limit:
        raise UsageError(
            f"{what} needs {_amount(size)} of memory {where}, but {source} allows "
            f"{_amount(limit)}. {remedy}"
        )


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
