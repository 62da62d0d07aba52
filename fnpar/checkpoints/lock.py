"""A lock on a folder that ends with the process that holds it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket
import warnings
import weakref
from pathlib import Path
from typing import Self

import filelock
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints.paths import absolute, is_local
from fnpar.cluster import on_first_process

# How file systems say that they have no locks. 524 is the kernel's own ENOTSUPP, which Cray's DVS
# and some NFS servers let through.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)
_HOLDER = re.compile(r"process \d+ on .*")


class FolderLock:
    """Keeps other runs out of a folder, which it creates if need be.

    All processes of a job enter it together: process 0 takes the lock, and if another run has it
    they all raise `UsageError`. It is `flock` on the file `.lock`, which ends with its process and
    is not kept by a forked child. Object stores have no such thing, so there it does nothing.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = absolute(path)
        self._file = Path(self.path, ".lock")
        self._release: weakref.finalize | None = None

    def __enter__(self) -> Self:
        on_first_process(self._take if is_local(self.path) else lambda: None)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._release:
            self._release()

    @property
    def is_held(self) -> bool:
        """Whether this process is sure that no other run on its file system uses the folder."""
        return bool(self._release and self._release.alive)

    def _take(self) -> None:
        if (content := self._content()) and not _HOLDER.fullmatch(content):
            raise UsageError(
                f"{self._file} is not fnpar's, and locking the folder would replace it. Choose "
                "another folder."
            )
        lock = filelock.FileLock(self._file, thread_local=False, fallback_to_soft=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self._file, os.W_OK):
                self._clear_foreign_file()
            if not os.access(self.path, os.W_OK):
                return
            lock.acquire(timeout=0.1)  # A second try, in case its holder has just removed the file.
        except (FileExistsError, NotADirectoryError):
            raise UsageError(
                f"{self.path} cannot be a folder, because a file is in its way. Choose another."
            ) from None
        except filelock.Timeout:
            raise UsageError(
                f"Another run{self._holder()} is using {self.path}, and a folder takes one run at "
                "a time. Stop that run, or choose another folder."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            message = f"The file system of {self.path} has no locks ({error.strerror}), so nothing"
            return warnings.warn(f"{message} keeps a second run out.", RuntimeWarning, stacklevel=2)
        self._release = weakref.finalize(self, _unlock, lock, self._file.stat())
        with contextlib.suppress(OSError):  # Only for the message; the disk may be full.
            self._file.write_text(f"process {os.getpid()} on {socket.gethostname()}")

    def _clear_foreign_file(self) -> None:
        """filelock must write to the file, which another user's run may have or have left."""
        with contextlib.suppress(FileNotFoundError), self._file.open() as file:
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise filelock.Timeout(file.name)
            if os.access(self.path, os.W_OK):
                self._file.unlink()

    def _content(self) -> str:
        with contextlib.suppress(OSError), self._file.open(errors="replace") as file:
            return file.read(200).strip("\0")  # A crash can leave zeros.
        return ""

    def _holder(self) -> str:
        holder = self._content()
        return f" ({holder})" if holder and holder.isprintable() else ""


def _unlock(lock: filelock.BaseFileLock, file: os.stat_result) -> None:
    if lock.is_locked:  # Not in a forked child.
        with contextlib.suppress(OSError):
            # Removed while still locked, so whoever opened it meanwhile sees that it is stale.
            if os.path.samestat(file, os.stat(lock.lock_file)):
                os.unlink(lock.lock_file)
        lock.release()
