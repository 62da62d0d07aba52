"""Global batches from the rows that each process holds."""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Generator, Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.sparse import require_32_bits

_PREFETCHED = 2


def local_rows(batch_size: int, mesh: Mesh) -> np.ndarray:
    """The rows of a global batch that this process's replicas work on, in ascending order.

    They need not be contiguous: that depends on the order of the devices in `mesh`.

    Args:
        batch_size: The number of rows in the global batch.
        mesh: The state's mesh.

    Returns:
        The rows' indices.
    """
    devices = mesh.shape["data"]
    if batch_size < 1 or batch_size % devices:
        below = max(batch_size // devices, 1) * devices
        raise UsageError(
            f"Batch size {batch_size} does not split over {devices} devices; "
            f"use {below} or {below + devices}."
        )
    return np.arange(batch_size).reshape(devices, -1)[local_blocks(mesh)].ravel()


def global_batch(local: PyTree, mesh: Mesh) -> PyTree:
    """Makes the batch for a parallelized step from this process's part of it.

    Every process calls this, and nothing is sent between them. In a lone process the part is the
    whole batch.

    ```python
    rows = fnpar.local_rows(1024, state.mesh)
    batch = fnpar.global_batch(read(indices[rows]), state.mesh)
    ```

    Args:
        local: A pytree of arrays that hold, in order, the rows that `local_rows` names.
        mesh: The state's mesh.

    Returns:
        The same tree of global arrays, with the leading axis sharded over "data".
    """
    blocks, sharding = len(local_blocks(mesh)), NamedSharding(mesh, PartitionSpec("data"))
    rows = count_examples(local)
    if rows % blocks:
        raise UsageError(
            f"This process's {rows} rows do not split over its {blocks} devices on the 'data' "
            "axis; pass the rows that fnpar.local_rows names."
        )
    local = jax.tree.map(np.asarray, local)
    require_32_bits(local, "Batch leaf")
    size = rows // blocks * mesh.shape["data"]
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(
            sharding, leaf, (size, *leaf.shape[1:])
        ),
        local,
    )


def count_examples(data: PyTree) -> int:
    """The length of the leading axis, which all of `data`'s arrays must share."""
    leaves = named_leaves(data)
    for name, leaf in leaves:
        if not getattr(leaf, "shape", ()):
            raise UsageError(
                f"Data must be a pytree of arrays with one example in each row, but {name} is "
                f"of type {type(leaf).__name__}, without a leading axis."
            )
        if leaf.shape[0] != leaves[0][1].shape[0]:
            raise UsageError(
                f"{name} has {leaf.shape[0]} rows and {leaves[0][0]} has {leaves[0][1].shape[0]}; "
                "every array needs one row for each example."
            )
    if not leaves or not leaves[0][1].shape[0]:
        raise UsageError("The data holds no examples; pass arrays with at least one row.")
    return int(leaves[0][1].shape[0])


def read_batches(
    data: PyTree, batches: Iterable[np.ndarray], mesh: Mesh
) -> Generator[PyTree, None, None]:
    """The global batch for each array of example indices, read ahead by a thread.

    Only this process's rows are read from `data`. Close the generator to end the thread early.
    """
    # Indexing a device array would compile and run a gather for every batch.
    data = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, data)

    def read(indices: np.ndarray) -> PyTree:
        with jax.profiler.TraceAnnotation("fnpar/read"):
            mine = indices[local_rows(len(indices), mesh)]
            return global_batch(jax.tree.map(lambda leaf: leaf[mine], data), mesh)

    reader = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="fnpar-data")
    ahead: collections.deque[concurrent.futures.Future[PyTree]] = collections.deque()
    try:
        for indices in batches:
            ahead.append(reader.submit(read, indices))
            if len(ahead) > _PREFETCHED:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        reader.shutdown(cancel_futures=True)


def local_blocks(mesh: Mesh) -> list[int]:
    """The positions on the "data" axis at which this process has a device."""
    devices = mesh.shape["data"]
    held = NamedSharding(mesh, PartitionSpec("data")).addressable_devices_indices_map((devices,))
    return sorted({index[0].start or 0 for index in held.values() if index is not None})
