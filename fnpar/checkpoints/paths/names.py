"""From the name that a user gives to a path on a file system or in a bucket."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Iterator
from typing import Self

from etils import epath
from etils.epath import gpath

from fnpar._errors import UsageError
from fnpar.checkpoints.paths.buckets import BucketPath

_MANGLED = ("gs:/", "s3:/")  # What `pathlib` makes of an object store's address.


class _LocalPath(gpath.PosixGPath):
    def glob(self, pattern: str) -> Iterator[Self]:
        """etils takes the folder's name for a pattern, and Orbax then misses what it wrote."""
        return map(type(self), pathlib.Path(self).glob(pattern))


def is_local(path: epath.PathLike) -> bool:
    """Whether `path` is on a file system, as opposed to an object store."""
    name = os.fspath(path)
    return "://" not in name and not name.startswith(_MANGLED)


def absolute(path: epath.PathLike) -> epath.Path:
    """`path` in a form that a change of the working directory does not move."""
    name = os.fspath(path)
    if is_local(name):
        local = _LocalPath(name := os.path.abspath(os.path.expanduser(name)))
        if not is_local(local):  # etils reads /gs/x as gs://x, and /s3/x as s3://x.
            raise UsageError(
                f"Cannot use {name}: Orbax would take it for {local}. Give a symbolic link to "
                "that folder from elsewhere, or for a bucket, gs://BUCKET/FOLDER."
            )
        return local
    if "://" not in name:
        raise UsageError(
            f"Cannot use {name}: it has lost a slash, as a bucket's address does in a "
            "pathlib.Path. Give gs://BUCKET/FOLDER as a string."
        )
    if not name.startswith("gs://") or not name.removeprefix("gs://").strip("/"):
        raise UsageError(
            f"Cannot use {name}: Orbax stores on file systems and at gs://BUCKET/FOLDER only. "
            "Mount any other object store, and give a folder under the mount."
        )
    if found := re.search(r"[*?[#]", name):
        raise UsageError(
            f"Cannot use {name}: the clients of a bucket take {found[0]!r} for a pattern or a "
            "query. Choose a name without it."
        )
    return BucketPath(name)
