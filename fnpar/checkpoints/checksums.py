"""CRC-32C of a step's files, in blocks that threads and processes share out.

The checksums are of the stored bytes, so they cover Orbax's own metadata, mean the same on any
number of devices, and need neither a gather nor a compilation.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google_crc32c
import jax
import numpy as np
from etils import epath

from fnpar.checkpoints.manifest import Damage, File
from fnpar.checkpoints.paths import entries, is_local

_BLOCK = 32 << 20  # Part of the format.
_PIECE = 4 << 20  # Still in the processor's cache when it is summed, and few turns at the GIL.


def measure(folder: epath.Path, sizes: Mapping[str, int]) -> dict[str, File]:
    files = {name: File(bytes=size, crc32c=[]) for name, size in sizes.items()}
    blocks = _blocks(files)
    for (name, _), checksum in zip(blocks, _checksums(folder, blocks), strict=True):
        files[name]["crc32c"].append(checksum)
    return files


def check_listing(folder: epath.Path, files: Mapping[str, File], but: tuple[str, ...] = ()) -> None:
    """Raises `Damage` unless the items that these files are in hold just them, at their sizes.

    The user's own files may lie beside the items. The folders `but`, which end in a slash, may hold
    anything.
    """
    found: dict[str, int | None] = {}
    for item in {name.partition("/")[0] for name in files}:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found |= {x: size for x, size in entries(folder, item) if not f"{x}/".startswith(but)}
    for name, file in files.items():
        if found.get(name) is None:
            raise Damage(f"{name} is missing")
        if found[name] != file["bytes"]:
            raise Damage(f"{name} has {found[name]} bytes instead of {file['bytes']}")
    parents = {name[:i] for name in files for i, letter in enumerate(name) if letter == "/"}
    if strays := found.keys() - files.keys() - parents:
        raise Damage(f"{min(strays)!r} does not belong in it")


def check_contents(folder: epath.Path, files: Mapping[str, File]) -> None:
    """Raises `Damage` if a block differs, among those that fall to this process."""
    blocks = _blocks(files)[jax.process_index() :: jax.process_count()]
    for (name, block), checksum in zip(blocks, _checksums(folder, blocks), strict=True):
        if checksum != files[name]["crc32c"][block]:
            raise Damage(f"{name} does not match its checksum")


def _blocks(files: Mapping[str, File]) -> list[tuple[str, int]]:
    return [(name, i) for name, file in files.items() for i in range(-(-file["bytes"] // _BLOCK))]


def _checksums(folder: epath.Path, blocks: Iterable[tuple[str, int]]) -> list[int]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return list(pool.map(lambda block: _checksum(folder / block[0], block[1]), blocks))


def _checksum(path: epath.Path, block: int) -> int:
    file: Any
    with path.open("rb") as file:
        file.seek(block * _BLOCK)
        if not is_local(path):
            return google_crc32c.value(file.read(_BLOCK))
        checksum, piece, left = 0, np.empty(_PIECE, np.uint8), _BLOCK
        while left and (count := file.readinto(piece[:left])):
            checksum = google_crc32c.extend(checksum, piece[:count])
            left -= count
        return checksum
