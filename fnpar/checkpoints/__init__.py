"""Checkpoints that are either whole and verified, or not used.

A run saves and restores with a `Checkpointer`, and anything else reads with `read_snapshot`.
`saving` and `loading` carry those out, `store` keeps the folder of steps, and `arrays` is Orbax.
"""

from fnpar.checkpoints.checkpointer import Checkpointer, retention_of
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.paths import is_local
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.snapshots import read_snapshot

__all__ = ["Checkpointer", "FolderLock", "Retention", "is_local", "read_snapshot", "retention_of"]
