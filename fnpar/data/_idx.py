"""The IDX format of MNIST and its relatives."""

from __future__ import annotations

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from fnpar._errors import UsageError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_DEFLATE_RATIO = 1032  # Two bits for a match of 258 bytes.
_MAX_DIMENSIONS = 32
_CHUNK_BYTES = 1 << 22


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads an IDX file, plain or compressed with gzip, as an array in native byte order.

    Compression is recognized by content, since browsers often unpack a download and keep its name.

    Raises:
        UsageError: The file is missing or damaged, is not IDX, or holds more or less than its
            header says. Memory is never reserved on the header's word.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.peek(2)[:2] != _GZIP_MAGIC:
                return _read(file, path, capacity=size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _read(unpacked, path, capacity=size * _MAX_DEFLATE_RATIO)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file ({error}); fetch it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _read(file: io.BufferedIOBase, path: Path, *, capacity: int) -> np.ndarray:
    dtype, shape = _read_header(file, path)
    size = math.prod(shape) * dtype.itemsize
    claim = f"The header of {path} announces {dtype.name} values of shape {shape}, {size:,} bytes"
    if math.prod(filter(None, shape)) > np.iinfo(np.intp).max // 8 or size > capacity:
        raise UsageError(f"{claim}, which the file is too small to hold; fetch it again.")
    content = bytearray()
    while chunk := file.read(min(_CHUNK_BYTES, size - len(content))):
        content += chunk
    if len(content) < size:
        raise UsageError(f"{claim}, but only {len(content):,} follow; fetch the file again.")
    if file.read(1):  # At the end of a gzip stream this also verifies the checksum.
        raise UsageError(f"{claim}, but more follow; fetch the file again.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(file: io.BufferedIOBase, path: Path) -> tuple[np.dtype, tuple[int, ...]]:
    magic = file.read(4)
    if len(magic) < 4 or any(magic[:2]) or magic[2] not in _DTYPES or magic[3] > _MAX_DIMENSIONS:
        start = f"starts with {magic!r}" if magic else "is empty"
        raise UsageError(
            f"{path} is not an IDX file: it {start}, where IDX has two zero bytes, a type code and "
            f"a number of dimensions up to {_MAX_DIMENSIONS}."
        )
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise UsageError(f"{path} ends inside its header; fetch it again.")
    return np.dtype(_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", sizes)
