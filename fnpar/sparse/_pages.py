"""Large pages for a table on a CPU, where finding a random row's page takes longer than its use."""

from __future__ import annotations

import ctypes
import sys

import jax

from fnpar._trees import PyTree

_COLLAPSE = 25  # MADV_COLLAPSE, which changes no byte. A kernel before 6.1 declines it.
_PAGE, _LEAST_BYTES = 2 << 20, 16 << 20


def on_large_pages(arrays: PyTree) -> PyTree:
    """The same arrays. Steps overwrite them in place, so they stay on those pages."""
    real = [x for x in jax.tree.leaves(arrays) if not isinstance(x, jax.core.Tracer)]
    for array in real if sys.platform == "linux" else ():
        for shard in array.addressable_shards:
            if shard.device.platform == "cpu" and (size := shard.data.nbytes) >= _LEAST_BYTES:
                start = shard.data.block_until_ready().unsafe_buffer_pointer()
                first, end = -(-start // _PAGE) * _PAGE, (start + size) // _PAGE * _PAGE
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(first), ctypes.c_size_t(end - first), _COLLAPSE
                )
    return arrays
