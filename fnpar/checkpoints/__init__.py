"""Checkpoints that are either whole and verified, or not used."""

from fnpar.checkpoints.checkpointer import Checkpointer, retention_of
from fnpar.checkpoints.contents import Item
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.manifest import Damage, Manifest
from fnpar.checkpoints.paths import is_local
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.snapshots import Snapshot, read_snapshot
from fnpar.checkpoints.store import Store

__all__ = [
    "Checkpointer",
    "Damage",
    "FolderLock",
    "Item",
    "Manifest",
    "Retention",
    "Snapshot",
    "Store",
    "contents",
    "is_local",
    "loading",
    "read_snapshot",
    "retention_of",
]
