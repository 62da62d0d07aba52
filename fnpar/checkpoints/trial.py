"""A trial save, so that a folder that cannot take checkpoints is found before any training."""

from __future__ import annotations

import contextlib
import errno
import shutil

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnpar._trees import PyTree
from fnpar.checkpoints import arrays, checksums, contents, paths, saving
from fnpar.checkpoints.manifest import Damage
from fnpar.checkpoints.sharing import Plan
from fnpar.checkpoints.store import Store
from fnpar.cluster import on_first_process, together

_SIGN = ".trial"


def require_room(store: Store, state: PyTree, shared_bytes: int) -> None:
    """An older step is deleted only once the new one is complete, so that has to fit."""
    if paths.is_local(store.directory):
        shapes = jax.eval_shape(lambda x: x, jax.tree.leaves(state))  # Python's numbers too.
        needed = sum(x.size * x.dtype.itemsize for x in shapes)
        disk, needed = shutil.disk_usage(store.directory), needed - shared_bytes
        if disk.total and disk.free < needed:  # Some mounts do not know their size.
            raise OSError(errno.ENOSPC, f"one takes {needed:,} bytes, and {disk.free:,} are free")


def try_saving(store: Store) -> None:
    """Every process writes a shard as in a save, and must see the other processes' afterwards."""

    def begin() -> str:
        _ = store.renames  # This tries a rename. Without one, a commit is a deletion, as below.
        (folder := store.scratch()).mkdir(parents=True)
        (folder / _SIGN).write_bytes(b"A trial.\n")
        return str(folder)

    def look() -> None:
        if not (folder / _SIGN).exists():
            raise _unshared("rank 0")

    def verify() -> None:
        try:
            checksums.check_listing(folder, files)
        except Damage:
            raise _unshared("the others") from None

    devices = np.array(jax.devices())
    sharding = NamedSharding(Mesh(devices, "all"), PartitionSpec("all"))
    value = jax.make_array_from_callback(devices.shape, sharding, lambda _: np.ones(1, np.int32))
    items = {"params": contents.params_item(value)}
    folder = paths.absolute(on_first_process(begin))

    def clean_up() -> None:
        with contextlib.suppress(OSError):
            folder.rmtree()

    with arrays.unlogged():
        together(look, list, undo=clean_up)
        draft = saving.Draft(folder, items, Plan())
        files = together(draft.write, lambda receipts: draft.complete(receipts, {}), undo=clean_up)
    together(verify, lambda _: folder.rmtree(), undo=clean_up)


def _unshared(writer: str) -> OSError:
    return OSError(
        errno.ENOENT,
        f"rank {jax.process_index()} cannot see what {writer} wrote; all hosts must share the "
        "folder",
    )
