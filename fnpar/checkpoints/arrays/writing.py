"""Writing one Orbax checkpoint, of which some parts may be those of an earlier one.

Orbax has each process write a database of its own, and joins all that it finds in the folder. A
*part* is one more of those, which holds arrays that are expected to stay as they are. Its files are
never changed, so the next checkpoint can share them.
"""

from __future__ import annotations

import asyncio
import collections
import os
from collections.abc import Awaitable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import tensorstore
from etils import epath

from fnpar.checkpoints.arrays.errors import os_errors, to_the_end
from fnpar.checkpoints.contents import Item
from fnpar.checkpoints.paths import is_local
from fnpar.step import without_key_type

_DATABASE = "ocdbt.process_"


def part_name(step: int, number: int) -> str:
    return f"{_DATABASE}part{number}of{step}"


def names_a_part(text: str) -> bool:
    return f"/{_DATABASE}part" in text


class Writer:
    """Saves one item. The constructor copies to the host; the rest goes on in Orbax's threads.

    `parts` gives the part for each array that is to be written in one. Those named in `present`
    are in parts that the folder already has.
    """

    def __init__(
        self, folder: epath.Path, item: Item, parts: Mapping[str, str], present: Collection[str]
    ) -> None:
        import orbax.checkpoint as ocp

        self._folder, self._parts, self._future = folder, sorted(set(parts.values())), None
        pairs = zip(item.leaves, item.values, strict=True)
        self._padded = {x["array"]: x["shape"] for x, y in pairs if x["shape"] != list(y.shape)}
        # Orbax refuses an array without elements. The manifest has all there is to know of one.
        if any(value.size for value in item.values):
            values = [without_key_type(value) if value.size else None for value in item.values]
            tree = jax.tree.map(values.__getitem__, item.tree)
            folder.mkdir(exist_ok=True)
            handler = _handler(parts, present)
            (self._future,) = _run(handler.async_save(folder, args=ocp.args.PyTreeSave(tree)))

    def wait(self) -> list[str]:
        """Waits for this process's shards, and gives the folders that have them."""
        if self._future:
            with os_errors():
                self._future.result()
        own = f"{_DATABASE}{jax.process_index()}"
        names = [own, *(f"{part}/{own}" for part in self._parts)]
        return [f"{self._folder.name}/{name}" for name in names if (self._folder / name).exists()]

    def finalize(self) -> None:
        """On one process, after all have waited: joins their shards into one Orbax checkpoint."""
        from orbax.checkpoint.type_handlers import merge_ocdbt_per_process_files as merge

        if self._future:
            with os_errors():
                for folder in (*(self._folder / part for part in self._parts), self._folder):
                    _run(merge(folder, _context(), use_zarr3=True))
                _shorten(self._folder, self._padded)
            (self._folder / "commit_success.txt").write_bytes(b"Complete.\n")


def _shorten(folder: epath.Path, shapes: Mapping[str, list[int]]) -> None:
    """Takes the padding off stored arrays, which JAX could not keep split in their own shapes.

    It is one transaction, since a bucket limits how often an object is rewritten.
    """
    base = {"driver": "file", "path": f"{folder}/"} if is_local(folder) else os.fspath(folder)
    context = _context()
    with tensorstore.Transaction() as transaction:
        for name, shape in shapes.items():
            spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
            array = tensorstore.open(spec, context=context).result().with_transaction(transaction)
            array.resize(exclusive_max=shape, resize_metadata_only=True).result()


def _context() -> tensorstore.Context:
    """No one else sees a draft, so its files need neither locks nor renames, which some file
    systems lack. The caller flushes them to the disk, while it computes their checksums.
    """
    from orbax.checkpoint.type_handlers import get_ts_context

    options = {"file_io_sync": False, "file_io_locking": {"mode": "non_atomic"}}
    return tensorstore.Context(options, parent=get_ts_context())


def _handler(parts: Mapping[str, str], present: Collection[str]) -> Any:
    import orbax.checkpoint as ocp

    class Portable(ocp.type_handlers.ArrayHandler):
        def typestr(self) -> str:
            # Orbax then reads the arrays without being told of devices, as NumPy arrays.
            return "np.ndarray"

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
            context, groups = _context(), collections.defaultdict(list)
            for value, info, arg in zip(values, infos, args, strict=True):
                if info.name not in present:
                    folder = info.parent_dir / parts.get(info.name, "")
                    # Without a limiter all go in one transaction, so no write outlives a failure.
                    info = info.replace(parent_dir=folder, ts_context=context, byte_limiter=None)
                    groups[folder].append((value, info, arg))
            futures: list[Any] = []
            for group in groups.values():
                futures += await super().serialize(*map(list, zip(*group, strict=True)))
            return futures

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


def _run(work: Awaitable[Any]) -> Any:
    """Runs `work` on a thread of its own, since the caller's may have an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, to_the_end(work)).result()
