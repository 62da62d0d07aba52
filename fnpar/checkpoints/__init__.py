"""Checkpoints that are either whole and verified, or not used.

A run saves and restores with a `Checkpointer`, and anything else reads with `read_snapshot`.
`saving` and `loading` carry those out, and `arrays` is Orbax. `store` keeps the folder of steps,
`author` and `retention` decide what goes in and out, and `paths` knows each kind of storage.
"""

from fnpar.checkpoints.arrays import set_aside
from fnpar.checkpoints.checkpointer import Checkpointer, prepare_restore, retention_of
from fnpar.checkpoints.loading import SharedDamage
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.paths import absolute, is_local, renames_folders
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.snapshots import read_snapshot
from fnpar.checkpoints.warm import warm_start

__all__ = [
    "Checkpointer",
    "FolderLock",
    "Retention",
    "SharedDamage",
    "absolute",
    "is_local",
    "prepare_restore",
    "read_snapshot",
    "renames_folders",
    "retention_of",
    "set_aside",
    "warm_start",
]
