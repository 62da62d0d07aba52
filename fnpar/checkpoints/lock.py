"""A lock on a folder that ends with the process that holds it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import socket
import warnings
import weakref
from pathlib import Path
from typing import Self

from etils import epath

from fnpar._errors import UsageError
from fnpar.cluster import on_first_process

_FILE = ".lock"
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held: dict[int, weakref.finalize] = {}


def is_local(path: epath.PathLike) -> bool:
    """Whether `path` is on a file system, as opposed to an object store."""
    return "://" not in os.fspath(path)


class FolderLock:
    """Keeps other runs out of a folder, which it creates if need be.

    All processes of a job enter it together: process 0 takes the lock, and if another run has it
    they all raise `UsageError`. It is `flock` on the file `.lock`, which the system releases when
    the process dies, however it dies. Object stores have no such thing, so there it does nothing.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(path)
        self._release: weakref.finalize | None = None

    def __enter__(self) -> Self:
        on_first_process(self._take)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._release:
            self._release()

    def _take(self) -> None:
        if not is_local(self.path):
            return
        self._file = Path(self.path).expanduser().absolute() / _FILE
        while True:
            descriptor = self._open()
            if descriptor is None:
                return
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                holder = os.read(descriptor, 200).decode(errors="replace").strip()
                os.close(descriptor)
                return self._refused(error, holder if holder.isprintable() else "")
            if _is_current(descriptor, self._file):
                break
            os.close(descriptor)
        _release_in_forks()
        self._release = _held[descriptor] = weakref.finalize(self, _unlock, descriptor, self._file)
        with contextlib.suppress(OSError):  # Only for the message; the disk may be full.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def _open(self) -> int | None:
        """The lock file, or None in a folder that we can only read and that nobody has locked."""
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise UsageError(
                f"{self.path} cannot be a folder, because a file is in its way. Choose another."
            ) from None
        try:
            return os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
        try:
            return os.open(self._file, os.O_RDONLY)
        except FileNotFoundError:
            return None

    def _refused(self, error: OSError, holder: str) -> None:
        if isinstance(error, BlockingIOError | PermissionError):
            raise UsageError(
                f"Another run{f' ({holder})' if holder else ''} is using {self.path}, and a folder "
                "takes one run at a time. Stop that run, or choose another folder."
            ) from None
        if error.errno not in _NO_LOCKS:
            raise error
        warnings.warn(
            f"The file system of {self.path} has no locks ({error.strerror}), so nothing keeps a "
            "second run out of this folder.",
            RuntimeWarning,
            stacklevel=2,
        )


def _is_current(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def _unlock(descriptor: int, file: Path) -> None:
    # Removed while still locked, so whoever opened it meanwhile sees that it is stale.
    with contextlib.suppress(OSError):
        if _is_current(descriptor, file):
            file.unlink()
    del _held[descriptor]
    os.close(descriptor)


@functools.cache
def _release_in_forks() -> None:
    """A forked data loader would otherwise inherit the lock, and keep it after the run's death."""

    def let_all_go() -> None:
        while _held:
            descriptor, release = _held.popitem()
            release.detach()
            os.close(descriptor)

    os.register_at_fork(after_in_child=let_all_go)
