"""Arrays to and from Orbax's format. Nothing else in fnpar knows of Orbax.

Orbax writes. Its import takes as long as JAX's, so it waits for the first save, and restoring,
which a restart waits for, reads through TensorStore, the library that Orbax itself stores with.
"""

from __future__ import annotations

import asyncio
import errno
import functools
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints.contents import Item
from fnpar.checkpoints.lock import is_local


class Writer:
    """Saves one item. The constructor copies to the host; the rest goes on in Orbax's threads.

    It uses Orbax's handler and not its checkpointers, whose barriers leave the other processes
    waiting when one of them fails.
    """

    def __init__(self, folder: epath.Path, item: Item) -> None:
        import orbax.checkpoint as ocp

        self._folder, self._handler, self._futures = folder, _handler(), []
        # Orbax refuses an array without elements. The manifest has all there is to know of one.
        values = [_key_data(value) if value.size else None for value in item.values]
        self._empty = all(value is None for value in values)
        if not self._empty:
            tree = jax.tree.map(values.__getitem__, item.tree)
            folder.mkdir(exist_ok=True)
            saving = self._handler.async_save(folder, args=ocp.args.PyTreeSave(tree))
            with ThreadPoolExecutor(1) as thread:  # The caller's may have an event loop already.
                self._futures = thread.submit(asyncio.run, saving).result()

    def wait(self) -> str | None:
        """Waits for this process's shards, and gives the folder that has them, if there are any."""
        errors = []
        for future in self._futures:
            try:
                future.result()
            except Exception as error:
                errors.append(error)
        if errors:
            raise _as_os_error(errors[0])
        own = f"ocdbt.process_{jax.process_index()}"
        return f"{self._folder.name}/{own}" if (self._folder / own).exists() else None

    def finalize(self) -> None:
        """On one process, after all have waited: joins their parts into one Orbax checkpoint."""
        if not self._empty:
            try:
                self._handler.finalize(self._folder)
            except ValueError as error:
                raise _as_os_error(error) from error
            (self._folder / "commit_success.txt").write_text("Complete.\n")


def read(folder: epath.Path, names: Sequence[str], templates: Sequence[Any]) -> list[Any]:
    """The named arrays, each like its template. A process reads only its own devices' shards."""
    base = f"{folder}/" if not is_local(folder) else {"driver": "file", "path": f"{folder}/"}
    # Mapping a file saves a copy, but turns a read error into a crash. So it is only for a lone
    # process, which has just read every byte to verify it.
    context = tensorstore.Context(
        {
            "cache_pool#index": {"total_bytes_limit": 100 << 20},
            "file_io_mode": {"mode": "memmap" if jax.process_count() == 1 else "default"},
        }
    )

    def read_one(name: str, template: Any) -> Any:
        stored = _stored_like(template)
        if not template.size:
            return _place(stored, lambda index: np.zeros(stored.shape, stored.dtype)[index])
        kvstore = {"driver": "ocdbt", "base": base, "path": name, "cache_pool": "cache_pool#index"}
        try:
            array = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, context=context)
            return _place(stored, functools.partial(_read_shard, array.result(), stored.dtype))
        except ValueError as error:
            raise _as_os_error(error) from error

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read_one, names, templates))


def retyped(value: Any, template: Any) -> Any:
    """What `read` gave, with the parts of the template's type that storage does not keep."""
    if isinstance(template, np.ndarray | np.generic):
        return value
    if _is_key(template):
        value = jax.random.wrap_key_data(value, dtype=template.dtype)
    elif template.weak_type:
        value = jax.jit(_weaken, out_shardings=_sharding(template))(value)
    if _sharding(template) is None:
        return jnp.asarray(value)
    return (
        value if value.sharding == template.sharding else jax.device_put(value, template.sharding)
    )


def coordinator_client() -> Any:
    """The connection to `jax.distributed`'s coordinator, whoever called `initialize`."""
    import orbax.checkpoint as ocp

    return ocp.multihost.get_jax_distributed_client()


def _as_os_error(error: Exception) -> Exception:
    """TensorStore reports a failed system call as a ValueError with a page of context."""
    if not isinstance(error, ValueError):
        return error
    if found := re.search(r"os_error_code='(\d+)'", str(error)):
        return OSError(int(found[1]), os.strerror(int(found[1])))
    if re.match(r"[A-Z_]+: ", str(error)):
        return OSError(errno.EIO, str(error).split(" [", 1)[0])
    return error


@functools.cache
def _handler() -> Any:
    import orbax.checkpoint as ocp

    class Portable(ocp.type_handlers.ArrayHandler):
        def typestr(self) -> str:
            # Orbax then reads the arrays without being told of devices, as NumPy arrays.
            return "np.ndarray"

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
            # The caller flushes the files to the disk, while it computes their checksums.
            context = tensorstore.Context({"file_io_sync": False}, parent=infos[0].ts_context)
            infos = [info.replace(ts_context=context) for info in infos]
            return await super().serialize(values, infos, args)

    _silence()
    # Whole arrays are dealt out to the processes that have copies. Slicing them would compile.
    arrays = Portable(
        use_replica_parallel=False,
        balance_arrays_across_replicas=True,
        enable_write_sharding_file=False,
    )
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=registry
    )


def _silence() -> None:
    """Drops Orbax's own reports: whatever goes wrong reaches the caller as one exception."""
    ours = re.compile(r"orbax/checkpoint|OCDBT").search
    logging.getLogger("absl").addFilter(lambda record: not ours(record.pathname))
    logging.getLogger("asyncio").addFilter(lambda record: not ours(record.getMessage()))
    warnings.filterwarnings("ignore", "coroutine 'async_serialize_from_host.* never awaited")
    report = sys.unraisablehook

    def unless_late_write(event: Any) -> None:
        # After one write has failed, Orbax closes its event loop, and TensorStore prints a
        # traceback for every other array as it finishes.
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = unless_late_write


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _sharding(template: Any) -> jax.sharding.Sharding | None:
    """Where the template is, unless it is free to go to whichever device needs it."""
    if isinstance(template, jax.Array) and not template.committed:
        return None
    sharding = getattr(template, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise UsageError(
            "Cannot restore onto an AbstractMesh, which has no devices. Build the template on a "
            "jax.sharding.Mesh."
        )
    return sharding


def _stored_like(template: Any) -> jax.ShapeDtypeStruct:
    stored = jax.ShapeDtypeStruct(template.shape, template.dtype)
    if _is_key(template):
        stored = jax.eval_shape(jax.random.key_data, stored)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=_sharding(template))


def _place(like: jax.ShapeDtypeStruct, read_shard: Any) -> Any:
    """Reads each distinct shard once, and puts it on all local devices that hold it."""
    if like.sharding is None:
        return read_shard(...)
    holders: dict[tuple[slice, ...] | str, Any] = {}
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        holders.setdefault(str(index), (index, []))[1].append(device)
    shards = []
    for index, devices in holders.values():
        data = read_shard(index)
        for position, device in enumerate(devices):
            sharding = jax.sharding.make_single_device_sharding(
                device, memory_kind=like.sharding.memory_kind
            )
            shards.append(jax.device_put(data, sharding, may_alias=position == 0))
    return jax.make_array_from_single_device_arrays(
        like.shape, like.sharding, jax.block_until_ready(shards), dtype=like.dtype
    )


def _read_shard(array: Any, dtype: np.dtype, index: Any) -> np.ndarray:
    shard = array[index].translate_to[0] if array.ndim else array
    # The CPU back end takes over memory that is aligned to 64 bytes, and copies any other.
    size = math.prod(shard.shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    data = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shard.shape)
    tensorstore.array(data, copy=False, write=True).write(shard).result()
    return data


def _weaken(value: jax.Array) -> jax.Array:
    """JAX has no cast to a weak type, but an update keeps the weak type of the array it updates."""
    return jnp.full(value.shape, np.zeros((), value.dtype).item()).at[...].set(value)
