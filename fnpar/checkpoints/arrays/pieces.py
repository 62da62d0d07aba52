"""The arrays of sparse tables, which may fill the memory, as `.npy` files of some rows each.

Orbax takes an array's shards whole, and holds further copies of them on their way. Here a CPU holds
one piece beside the table. The order of a table's rows does not depend on the devices, but the
padding after the last row does, so any number of devices can read the pieces that they need.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import io
import math
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import lax

from fnpar.checkpoints.contents import TABLES, Item
from fnpar.sparse import on_large_pages

_PIECE_BYTES = 32 << 20
_THREADS = 4
_FILE = re.compile(rf"{TABLES}/process_\d+/(\d+)\.(\d+)-(\d+)\.npy")


class Writer:
    """As `writing.Writer`. A CPU has no room for a copy, so there the constructor writes."""

    def __init__(self, folder: epath.Path, item: Item) -> None:
        self._folder, self._pieces = folder / f"process_{jax.process_index()}", {}
        pairs = zip(item.leaves, item.values, strict=True)
        shards = [(leaf["array"], x) for leaf, value in pairs for x in value.addressable_shards]
        for _, shard in shards:
            shard.data.copy_to_host_async()
        for name, shard in shards:
            rows, first = np.asarray(shard.data), shard.index[0].start or 0
            for start in range(0, len(rows), step := _rows_at_once(rows)):
                piece = rows[start : start + step]
                self._pieces[f"{name}.{first + start}-{first + start + len(piece)}.npy"] = piece
        self._has_files = bool(shards)
        if any(shard.device.platform == "cpu" for _, shard in shards):
            self.wait()

    def wait(self) -> list[str]:
        def write(name: str) -> None:
            file: Any
            piece = np.ascontiguousarray(pieces[name])
            with (self._folder / name).open("wb") as file:
                np.lib.format.write_array_header_1_0(
                    file, np.lib.format.header_data_from_array_1_0(piece)
                )
                file.write(piece.data.cast("B"))  # `np.save` hides why a write failed.

        pieces, self._pieces = self._pieces, {}
        if pieces:
            self._folder.mkdir(parents=True, exist_ok=True)
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(write, pieces))
        return [f"{TABLES}/{self._folder.name}"] * self._has_files

    def finalize(self) -> None:
        """The files' names say where they belong, so there is nothing to join."""


@dataclasses.dataclass(frozen=True)
class Pieces:
    """The files of one array, by the rows that they hold."""

    files: dict[range, epath.Path]

    def read(self, template: Any) -> jax.Array:
        """In the template's length and sharding. Padding that was not saved is zero."""
        places = template.sharding.addressable_devices_indices_map(template.shape)
        shards = [
            self._shard(range(*index[0].indices(template.shape[0])), template, device)
            for device, index in places.items()
        ]
        return jax.make_array_from_single_device_arrays(template.shape, template.sharding, shards)

    def _shard(self, rows: range, template: Any, device: Any) -> jax.Array:
        count = _rows_at_once(template)
        if len(rows) <= count or device.platform != "cpu":
            return jax.device_put(self._rows(rows, template), device).block_until_ready()
        # A step could not overwrite a buffer that NumPy owns, and would copy it.
        with jax.set_mesh(None):
            sharding = jax.device_put(0, device).sharding  # Its class is deprecated in newer JAX.
            blank = functools.partial(jnp.zeros, (len(rows), *template.shape[1:]), template.dtype)
            shard = jax.jit(blank, out_shardings=sharding)()
            for start in range(0, len(rows), count):
                start = min(start, len(rows) - count)
                piece = self._rows(rows[start : start + count], template)
                shard = _overwritten(shard, piece, start).block_until_ready()
        return on_large_pages(shard)

    def _rows(self, rows: range, template: Any) -> np.ndarray:
        found = np.zeros((len(rows), *template.shape[1:]), template.dtype)

        def fill(held: range) -> None:
            start, stop = max(rows.start, held.start), min(rows.stop, held.stop)
            piece = np.load(io.BytesIO(self.files[held].read_bytes()))
            part = piece[start - held.start : stop - held.start]
            found[start - rows.start : stop - rows.start] = part

        needed = [x for x in self.files if max(rows.start, x.start) < min(rows.stop, x.stop)]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fill, needed))
        return found


def find(folder: epath.Path, names: Iterable[str]) -> dict[str, Pieces]:
    """Each array's pieces, among the files of those names in a step's folder."""
    files: dict[str, dict[range, epath.Path]] = collections.defaultdict(dict)
    for found in filter(None, map(_FILE.fullmatch, names)):
        files[found[1]][range(int(found[2]), int(found[3]))] = folder / found[0]
    return {array: Pieces(own) for array, own in files.items()}


@functools.partial(jax.jit, donate_argnums=0)
def _overwritten(shard: jax.Array, piece: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(shard, piece, start, 0)


def _rows_at_once(array: Any) -> int:
    return max(1, _PIECE_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
