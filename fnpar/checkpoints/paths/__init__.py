"""Paths on a file system and in `buckets`: their `names`, and what can be done with `files`."""

from fnpar.checkpoints.paths.files import clone, entries, flush, renames_folders, stamps
from fnpar.checkpoints.paths.names import absolute, is_local

__all__ = ["absolute", "clone", "entries", "flush", "is_local", "renames_folders", "stamps"]
