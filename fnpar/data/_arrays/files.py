"""NumPy's .npy and .npz, and the IDX format of MNIST and its relatives."""

from __future__ import annotations

import io
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._files import CHUNK_BYTES, check_unpacked, first_bytes, is_packed, mapped
from fnpar.data._json_lines import is_json

_IDX_DTYPES = {
    bytes([0, 0, code]): dtype
    for code, dtype in {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}.items()
}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_012  # The 10,000 bytes that numpy.load allows, and what comes before them.
_MAX_DIMENSIONS = 32


class _Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    length: int
    order: Literal["C", "F"] = "C"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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
    start = first_bytes(path, _MAX_HEADER)
    if start.startswith(b"PK"):
        if is_packed(path):
            raise UsageError(f"{path} is an .npz inside a gzip file; unpack it first.")
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                names = [x[:-4] for x in archive.zip.namelist() if x.endswith(".npy")]
                return _member(path, archive, _choose(path, names, key, usual, remedy, alone))
        except UsageError:
            raise
        except _DAMAGE as error:
            raise UsageError(f"{path} is a damaged .npz file ({error}); fetch it again.") from None
    if is_json(path):
        raise UsageError(
            f"{path} is JSON, but an array is needed; read it as a table, or save .npy."
        )
    if key is not None:
        raise UsageError(f"{path} is not an .npz file, and so has no array called {key!r}.")
    header = _npy_header(start, path) if start.startswith(_NPY_MAGIC) else _idx_header(start, path)
    if not is_packed(path):
        return _view(mapped(path), header, path)
    check_unpacked(path, path.stat().st_size, header.size)
    # Asking for a byte more reaches the end, where the checksum is verified.
    content = first_bytes(path, header.length + header.size + 1)
    return _view(np.frombuffer(content, np.uint8), header, path)


def _member(path: Path, archive: Any, name: str) -> np.ndarray:
    info, source = archive.zip.getinfo(f"{name}.npy"), f"{name!r} in {path}"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UsageError(f"{source} is not compressed as NumPy does it; save it again.")
    with archive.zip.open(info) as member:
        header = _npy_header(member.read(_MAX_HEADER), source)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            _check_size(header, info.file_size, source)
            check_unpacked(source, min(info.compress_size, path.stat().st_size), info.file_size)
            return archive[info.filename]
        # numpy.load maps no member of an .npz. One starts after 30 bytes, a name and a field.
        entry = mapped(path)[info.header_offset :]
        start = 30 + sum(struct.unpack("<HH", entry[26:30].tobytes()))
        array = _view(entry[start : start + info.file_size], header, source)
        while member.read(CHUNK_BYTES):  # The end is where the checksum is verified.
            pass
        return array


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


def _check_size(header: _Header, available: int, source: object) -> None:
    widest = math.prod(filter(None, header.shape)) * max(header.dtype.itemsize, 8)
    spare = available - header.length - header.size if widest <= np.iinfo(np.intp).max else -1
    if spare:
        problem = "but more follow" if spare > 0 else "which the file is too small to hold"
        raise UsageError(
            f"The header of {source} announces {header.dtype.name} values of shape {header.shape}, "
            f"{header.size:,} bytes, {problem}; fetch it again."
        )


def _view(content: np.ndarray, header: _Header, source: object) -> np.ndarray:
    _check_size(header, len(content), source)
    return content[header.length :].view(header.dtype).reshape(header.shape, order=header.order)


def _npy_header(start: bytes, source: object) -> _Header:
    file, npy = io.BytesIO(start), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):  # Of files that Python 2 wrote.
            first = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, fortran, dtype = read(file)
        if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise ValueError(f"the shape is {shape}")
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise UsageError(f"{source} has a damaged header ({cause}); fetch it again.") from None
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        what = "pickled objects, which could run code" if dtype.hasobject else f"{dtype} values"
        raise UsageError(f"{source} holds {what}; save a plain array of numbers or strings.")
    return _Header(dtype, shape, file.tell(), "F" if fortran else "C")


def _idx_header(start: bytes, source: object) -> _Header:
    if len(start) < 4 or start[:3] not in _IDX_DTYPES or start[3] > _MAX_DIMENSIONS:
        raise UsageError(
            f"{source} is not a .npy, .npz or IDX file: it "
            f"{f'starts with {start[:6]!r}' if start else 'is empty'}. Write it with numpy.save."
        )
    if len(start) < (length := 4 + 4 * start[3]):
        raise UsageError(f"{source} ends inside its header; fetch it again.")
    shape = struct.unpack(f">{start[3]}I", start[4:length])
    return _Header(np.dtype(_IDX_DTYPES[start[:3]]), shape, length)
