"""NumPy's .npy and .npz, and the IDX format of MNIST and its relatives."""

from __future__ import annotations

import gzip
import math
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._files import CHUNK_BYTES, PathLike, check_unpacked, first_bytes, opened

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 10_000
_MAX_DEFLATE_RATIO = 1032  # Two bits for a match of 258 bytes.
_MAX_DIMENSIONS = 32


class _Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"


def read_idx(path: PathLike) -> np.ndarray:
    """Reads an IDX file, plain or compressed with gzip, as an array in native byte order.

    Raises:
        UsageError: The file is missing or damaged, is not IDX, or holds more or less than its
            header says. Memory is never reserved on the header's word.
    """
    array = _read_file(Path(path).expanduser(), _idx_header)
    return array.astype(array.dtype.newbyteorder("="), copy=not array.flags.writeable)


def is_npy(path: Path) -> bool:
    return first_bytes(path, 6) == _NPY_MAGIC


def is_npz(path: Path) -> bool:
    return first_bytes(path, 2) == b"PK"


def read_array(
    path: Path,
    key: str | None = None,
    *,
    usual: Sequence[str] = (),
    remedy: str = "",
    alone: bool = True,
) -> np.ndarray:
    """The array in a .npy, .npz or IDX file, memory-mapped unless it is compressed.

    Args:
        path: The file, whose content shows its format.
        key: Which array of an .npz to read.
        usual: Without a key, and where there are several, the names to look for.
        remedy: How the user can say which it is.
        alone: Whether an .npz's only array will do, whatever its name.
    """
    start = first_bytes(path, 6)
    if start.startswith(b"PK"):
        return _read_member(path, lambda names: _choose(path, names, key, usual, remedy, alone))
    if key is not None:
        raise UsageError(f"{path} is not an .npz file, and so has no array called {key!r}.")
    if start != _NPY_MAGIC and not _is_idx(start):
        raise UsageError(
            f"{path} is not a .npy, .npz or IDX file: it "
            f"{f'starts with {start!r}' if start else 'is empty'}. Write it with numpy.save."
        )
    return _read_file(path, _npy_header if start == _NPY_MAGIC else _idx_header)


def _read_file(path: Path, read_header: Any) -> np.ndarray:
    with opened(path) as file:
        header, size = read_header(file, path), path.stat().st_size
        if isinstance(file, gzip.GzipFile):
            return _unpack(file, header, path, packed=size)
        return _map(path, header, path, offset=file.tell(), available=size - file.tell())


def _read_member(path: Path, choose: Callable[[list[str]], str]) -> np.ndarray:
    try:
        with opened(path) as file, zipfile.ZipFile(file) as archive:
            if isinstance(file, gzip.GzipFile):
                raise UsageError(f"{path} is an .npz inside a gzip file; unpack it first.")
            members = {x.filename[:-4]: x for x in archive.infolist() if x.filename[-4:] == ".npy"}
            name = choose(list(members))
            info, source = members[name], f"{name!r} in {path}"
            packed = min(info.compress_size, path.stat().st_size - info.header_offset)
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UsageError(f"{source} is not compressed as NumPy does it; save it again.")
            with archive.open(info) as member:
                header = _npy_header(member, source)
                if info.compress_type == zipfile.ZIP_DEFLATED:
                    return _unpack(member, header, source, packed=packed)
                skipped = member.tell()
                file.seek(info.header_offset + 26)  # The lengths of the name and the extra field.
                offset = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + skipped
                array = _map(path, header, source, offset=offset, available=packed - skipped)
                while member.read(CHUNK_BYTES):  # The end is where the checksum is verified.
                    pass
                return array
    except (zipfile.BadZipFile, RuntimeError, ValueError, struct.error) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{path} is a damaged .npz file ({error}); fetch it again.") from None


def _choose(
    path: Path, names: list[str], key: str | None, usual: Sequence[str], remedy: str, alone: bool
) -> str:
    if not names:
        raise UsageError(f"{path} is a zip file without NumPy arrays; write it with numpy.savez.")
    if key in names:
        return key
    if key is None and alone and len(names) == 1:
        return names[0]
    wanted = usual if key is None else [key.lower()]
    matches = [name for name in names if name.lower() in wanted]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(map(repr, names[:20]))
    problem = "" if key is None else f", but no {key!r}"
    raise UsageError(f"{path} holds the arrays {listed}{problem}; {remedy}.")


def _claim(header: _Header, source: object, capacity: int) -> tuple[int, str]:
    size = math.prod(header.shape) * header.dtype.itemsize
    claim = (
        f"The header of {source} announces {header.dtype.name} values of shape {header.shape}, "
        f"{size:,} bytes"
    )
    widest = math.prod(filter(None, header.shape)) * max(header.dtype.itemsize, 8)
    if widest > np.iinfo(np.intp).max or size > capacity:
        raise UsageError(f"{claim}, which the file is too small to hold; fetch it again.")
    return size, claim


def _map(path: Path, header: _Header, source: object, *, offset: int, available: int) -> np.ndarray:
    size, claim = _claim(header, source, available)
    if available > size:
        raise UsageError(f"{claim}, but more follow; fetch the file again.")
    if not size:
        return np.zeros(header.shape, header.dtype)
    flat = np.memmap(path, header.dtype, "r", offset, (math.prod(header.shape),))
    return np.asarray(flat).reshape(header.shape, order=header.order)


def _unpack(file: Any, header: _Header, source: object, *, packed: int) -> np.ndarray:
    size, claim = _claim(header, source, packed * _MAX_DEFLATE_RATIO)
    check_unpacked(source, packed, size)
    content = bytearray()
    while chunk := file.read(min(CHUNK_BYTES, size - len(content))):
        content += chunk
    if len(content) < size:
        raise UsageError(f"{claim}, but only {len(content):,} follow; fetch the file again.")
    if file.read(1):  # At the end of the stream this also verifies the checksum.
        raise UsageError(f"{claim}, but more follow; fetch the file again.")
    return np.frombuffer(content, header.dtype).reshape(header.shape, order=header.order)


def _npy_header(file: IO[bytes], source: object) -> _Header:
    try:
        # NumPy's other reader would load a header of any length before it looks at the length.
        if np.lib.format.read_magic(file) == (1, 0):
            read = np.lib.format.read_array_header_1_0
        elif int.from_bytes(file.peek(4)[:4], "little") <= _MAX_NPY_HEADER:  # type: ignore[attr-defined]
            read = np.lib.format.read_array_header_2_0
        else:
            raise ValueError(f"over {_MAX_NPY_HEADER:,} bytes")
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read(file, max_header_size=_MAX_NPY_HEADER)
        if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise ValueError(f"the shape is {shape}")
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise UsageError(f"{source} has a damaged header ({cause}); fetch it again.") from None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        what = "pickled objects, which could run code" if dtype.hasobject else f"{dtype} values"
        raise UsageError(f"{source} holds {what}; save a plain array of numbers or strings.")
    return _Header(dtype, shape, "F" if fortran else "C")


def _is_idx(start: bytes) -> bool:
    return (
        len(start) >= 4
        and not any(start[:2])
        and start[2] in _IDX_DTYPES
        and start[3] <= _MAX_DIMENSIONS
    )


def _idx_header(file: IO[bytes], source: object) -> _Header:
    magic = file.read(4)
    if not _is_idx(magic):
        start = f"starts with {magic!r}" if magic else "is empty"
        raise UsageError(
            f"{source} is not an IDX file: it {start}, where IDX has two zero bytes, a type code "
            f"and a number of dimensions up to {_MAX_DIMENSIONS}."
        )
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise UsageError(f"{source} ends inside its header; fetch it again.")
    return _Header(np.dtype(_IDX_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", sizes))
