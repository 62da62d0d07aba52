"""A private folder of compiled programs, of bounded size, which many processes use at once.

A file holds its size, a checksum, the name of the attempt that compiled it, and the program. The
checksum covers the file's own name too, so a program is never taken for another. Files appear by a
rename, and nothing is locked. Whatever goes wrong only costs a compilation.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

ORIGIN_BYTES = 16
_SUM_BYTES = 32
_SIZE_BYTES = 8
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}(\.\w+\.draft)?")
# What a file counts for at least, which also bounds the number of files.
_SMALLEST = 1 << 16
# The last of a disk is left to the run.
_SPARE = 256 << 20


def make_private(folder: Path) -> None:
    """Creates the folder, or raises an `OSError` if others could read or change the one there."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(0, "it is open to other users")


@dataclasses.dataclass
class Store:
    """Programs by key.

    Attributes:
        folder: It may hold the programs of other contexts too, which count towards `limit`.
        context: All that a program depends on beyond its key.
        limit: The bytes beyond which the least recently used files are deleted.
        origin: Marks what this attempt of the job stores.
        allowed: If given, the only files to read, from `inventory`.
    """

    folder: Path
    context: str
    limit: int
    origin: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(ORIGIN_BYTES))
    allowed: set[str] | None = None
    _room: int = 0

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if not _looks_sound(file):
                    return None
                checksum, origin = file.read(_SUM_BYTES), file.read(ORIGIN_BYTES)
                program = file.read()
            if checksum != _checksum(path, origin, program):
                path.unlink()
                return None
        except OSError:
            return None
        if self.allowed is not None and _label(path, origin) not in self.allowed:
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return program

    def put(self, key: str, program: bytes) -> None:
        length = _SIZE_BYTES + _SUM_BYTES + ORIGIN_BYTES + len(program)
        path, size = self._path(key), _charge(length)
        if size > self.limit or _origin(path) == self.origin:  # Another rank has stored it.
            return
        try:
            self._make_room(size)
            disk = shutil.disk_usage(self.folder)
            if not disk.total or disk.free > size + _SPARE:  # Some mounts do not know their size.
                checksum = _checksum(path, self.origin, program)
                _write(path, length.to_bytes(_SIZE_BYTES), checksum, self.origin, program)
        except OSError:
            self._room = 0  # The next write looks at the folder again.

    def inventory(self) -> set[str]:
        """Names this context's whole programs, each with the attempt that compiled it."""
        paths = self.folder.glob(f"{_digest(self.context)[:16]}-{'?' * 64}")
        return {_label(path, origin) for path in paths if (origin := _origin(path))}

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(self.context)[:16]}-{_digest(self.context + key)}"

    def _make_room(self, size: int) -> None:
        """Lists the folder only now and then, so other writers can overfill it a little."""
        self._room -= size
        if self._room >= 0:
            return
        make_private(self.folder)  # It may have been deleted.
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime_ns, _charge(status.st_size), path))
        free = self.limit - size - sum(charge for _, charge, _ in files)
        for _, charge, path in sorted(files):
            if free >= 0:
                break
            path.unlink(missing_ok=True)
            free += charge
        self._room = min(free, self.limit // 64)


def _write(path: Path, *parts: bytes) -> None:
    handle, draft = tempfile.mkstemp(".draft", f"{path.name}.", path.parent)
    try:
        with open(handle, "wb") as file:
            file.writelines(parts)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _looks_sound(file: BinaryIO) -> bool:
    """Reads the size with which a file starts, and checks all that needs no further reading."""
    status = os.fstat(file.fileno())
    return _is_private(status) and file.read(_SIZE_BYTES) == status.st_size.to_bytes(_SIZE_BYTES)


def _origin(path: Path) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if _looks_sound(file):
            return file.read(_SUM_BYTES + ORIGIN_BYTES)[_SUM_BYTES:]
    return None


def _label(path: Path, origin: bytes) -> str:
    return _digest(path.name + origin.hex())[:32]


def _checksum(path: Path, origin: bytes, program: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode() + origin)
    checksum.update(program)
    return checksum.digest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _charge(size: int) -> int:
    return max(size, _SMALLEST)
