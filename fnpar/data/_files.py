"""Opening users' files, within limits."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fnpar._errors import UsageError

PathLike = str | os.PathLike[str]

CHUNK_BYTES = 1 << 22
PART_BYTES = 1 << 20
MAX_TEXT_BYTES = 1 << 30
_ALWAYS_UNPACKED = 1 << 25
_MAX_RATIO = 200
_MAX_UNPACKED = 1 << 32


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """A regular file's content, which is unpacked on the way if it is compressed with gzip.

    Compression is recognized by content, since browsers often unpack a download and keep its name.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise UsageError(f"{path} is not a regular file; save the data in one.")
        with path.open("rb") as file:
            if file.peek(3)[:3] != b"\x1f\x8b\x08":
                yield file
            else:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged archive ({error}); fetch it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def is_packed(path: Path) -> bool:
    with opened(path) as file:
        return isinstance(file, gzip.GzipFile)


def first_bytes(path: Path, count: int) -> bytes:
    with opened(path) as file:
        return file.read(count)


def check_unpacked(source: object, packed: int, unpacked: int, *, held: bool = True) -> None:
    """Refuses compressed data that would take far more room than its size suggests.

    What is `held` in memory has a fixed limit too.
    """
    limit = max(_ALWAYS_UNPACKED, _MAX_RATIO * packed)
    limit = min(limit, _MAX_UNPACKED) if held else limit
    if unpacked > max(limit, packed):
        raise UsageError(
            f"{source} unpacks to more than {limit:,} bytes, the limit for {packed:,} compressed "
            "bytes; if it is sound, save it without compression."
        )


def read_bytes(path: Path, *, remedy: str) -> bytearray:
    """All of a file, unpacked. `remedy` says what to do with one that is too large."""
    content = bytearray()
    with opened(path) as file:
        size = path.stat().st_size
        while max(size, len(content)) <= MAX_TEXT_BYTES:
            if not (chunk := file.read(CHUNK_BYTES)):
                return content
            content += chunk
            check_unpacked(path, size, len(content))
    raise UsageError(f"{path} holds over 1 GiB, the limit for text read into memory; {remedy}.")


def byte_parts(path: Path, advance: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
    """A file of any size, unpacked. `advance` is told of the stored bytes that are done."""
    with opened(path) as file:
        stored: Any = getattr(file, "fileobj", file)
        size, done = path.stat().st_size, 0
        while part := file.read(PART_BYTES):
            check_unpacked(path, size, file.tell(), held=False)
            yield part
            advance(stored.tell() - done)
            done = stored.tell()


def mapped(path: Path) -> np.ndarray:
    """A file's bytes, memory-mapped unless they have to be unpacked."""
    with opened(path) as file:
        if path.stat().st_size and not isinstance(file, gzip.GzipFile):
            return np.asarray(np.memmap(path, np.uint8, "r"))
    return np.frombuffer(read_bytes(path, remedy="unpack it"), np.uint8)
