"""Paths on a file system, and in an object store."""

import os

from etils import epath


def is_local(path: epath.PathLike) -> bool:
    """Whether `path` is on a file system, as opposed to an object store."""
    return "://" not in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """`path` in a form that a change of the working directory does not move."""
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else path)
