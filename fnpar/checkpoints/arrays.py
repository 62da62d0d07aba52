"""Arrays to and from Orbax's format. Nothing else in fnpar knows of Orbax.

It uses Orbax's handlers and not its checkpointers, whose barriers leave the other processes waiting
when one of them fails. Orbax takes as long to import as JAX, so that waits until it is needed.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import errno
import itertools
import logging
import os
import re
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints.contents import Item

# Orbax holds what it reads up to three times on the way to the devices, so it gets little at once.
_ELEMENTS_AT_ONCE = 1 << 23


class Writer:
    """Saves one item. The constructor copies to the host; the rest goes on in Orbax's threads."""

    def __init__(self, folder: epath.Path, item: Item) -> None:
        import orbax.checkpoint as ocp

        self._folder, self._handler, self._future = folder, _tree_handler(), None
        # Orbax refuses an array without elements. The manifest has all there is to know of one.
        if any(value.size for value in item.values):
            values = [_key_data(value) if value.size else None for value in item.values]
            tree = jax.tree.map(values.__getitem__, item.tree)
            folder.mkdir(exist_ok=True)
            (self._future,) = _run(self._handler.async_save(folder, args=ocp.args.PyTreeSave(tree)))

    def wait(self) -> str | None:
        """Waits for this process's shards, and gives the folder that has them, if there are any."""
        if self._future:
            with _os_errors():
                self._future.result()
        own = f"ocdbt.process_{jax.process_index()}"
        return f"{self._folder.name}/{own}" if (self._folder / own).exists() else None

    def finalize(self) -> None:
        """On one process, after all have waited: joins their parts into one Orbax checkpoint."""
        if self._future:
            with _os_errors():
                self._handler.finalize(self._folder)
            (self._folder / "commit_success.txt").write_text("Complete.\n")


def read(folder: epath.Path, names: Sequence[str], templates: Sequence[Any]) -> list[Any]:
    """The named arrays, each like its template. A process reads only its own devices' shards."""
    with unlogged(), _os_errors():
        return _run(_read(folder, names, templates))


async def _read(folder: epath.Path, names: Sequence[str], templates: Sequence[Any]) -> list[Any]:
    from orbax.checkpoint import type_handlers as orbax

    options = {"is_ocdbt_checkpoint": True, "use_zarr3": True, "ts_context": orbax.get_ts_context()}
    shardings = list(map(_sharding, templates))
    values = [None if x.size else _empty(x) for x in templates]
    batches = collections.defaultdict(list)
    for i, total in enumerate(itertools.accumulate(x.size for x in templates)):
        if templates[i].size:
            handler = orbax.ArrayHandler if shardings[i] else orbax.NumpyHandler
            batches[handler, total // _ELEMENTS_AT_ONCE].append(i)
    for (handler, _), batch in batches.items():
        infos = [orbax.ParamInfo(name=names[i], parent_dir=folder, **options) for i in batch]
        places = [orbax.ArrayRestoreArgs(sharding=shardings[i]) for i in batch]
        for i, value in zip(batch, await handler().deserialize(infos, places), strict=True):
            values[i] = jax.block_until_ready(value)
    return values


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


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Meanwhile drops Orbax's log records, which repeat as tracebacks any error that it raises."""

    def is_not_orbax(record: logging.LogRecord) -> bool:
        return "orbax/checkpoint" not in record.pathname

    logger = logging.getLogger("absl")
    logger.addFilter(is_not_orbax)
    try:
        yield
    finally:
        logger.removeFilter(is_not_orbax)


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    """TensorStore reports a failed system call as a ValueError with a page of context."""
    try:
        yield
    except Exception as error:  # When reading, Orbax wraps that in a bare Exception.
        cause = error.__cause__ if type(error) is Exception else error
        text = str(cause) if isinstance(cause, ValueError) else ""
        if found := re.search(r"os_error_code='(\d+)'", text):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        if re.match(r"[A-Z_]+: ", text):
            raise OSError(errno.EIO, text.split(" [", 1)[0]) from error
        raise


def _run(work: Awaitable[Any]) -> Any:
    """Runs `work` on a thread of its own, since the caller's may have an event loop already."""

    async def to_the_end() -> Any:
        try:
            return await work
        finally:  # After one read has failed, the others still need the loop to report to.
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.gather(*others, return_exceptions=True)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, to_the_end()).result()


def _tree_handler() -> Any:
    import orbax.checkpoint as ocp

    class Portable(ocp.type_handlers.ArrayHandler):
        def typestr(self) -> str:
            # Orbax then reads the arrays without being told of devices, as NumPy arrays.
            return "np.ndarray"

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
            # The caller flushes the files to the disk, while it computes their checksums.
            context = tensorstore.Context({"file_io_sync": False}, parent=infos[0].ts_context)
            # Without a limiter all arrays go in one transaction, so no write outlives a failure.
            infos = [info.replace(ts_context=context, byte_limiter=None) for info in infos]
            return await super().serialize(values, infos, args)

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


def _empty(template: Any) -> Any:
    stored = jax.ShapeDtypeStruct(template.shape, template.dtype)
    stored = jax.eval_shape(jax.random.key_data, stored) if _is_key(template) else stored
    value, sharding = np.zeros(stored.shape, stored.dtype), _sharding(template)
    if sharding is None:
        return value
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def _weaken(value: jax.Array) -> jax.Array:
    """JAX has no cast to a weak type, but an update keeps the weak type of the array it updates."""
    return jnp.full(value.shape, np.zeros((), value.dtype).item()).at[...].set(value)
