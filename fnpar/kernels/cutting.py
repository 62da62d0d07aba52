"""Cuts out what an all-to-all sends on a CPU.

There XLA needs a buffer for each receiver, and would compile a kernel for each and wake threads
to run it. One native call fills them all.
"""

from __future__ import annotations

import jax
import numpy as np
from jax import lax

from fnpar.kernels import library
from fnpar.kernels.choice import KernelChoice, native_platforms
from fnpar.kernels.operations import dispatch


def cut(rows: jax.Array, receivers: int, columns: range, *, kernel: KernelChoice) -> jax.Array:
    """A run of a matrix's columns, as `[receivers, rows of each, columns]`."""
    platforms = ("cpu",) if "cpu" in native_platforms(kernel) else ()
    options = ("receivers", receivers), ("columns", columns)
    return dispatch(_custom_call, platforms, _portable, options, (rows,))


def _custom_call(platform: str, rows: jax.Array, *, receivers: int, columns: range) -> jax.Array:
    result = jax.ShapeDtypeStruct((1, len(rows) // receivers, len(columns)), rows.dtype)
    name = library.target(platform, "cut")
    call = jax.ffi.ffi_call(name, [result] * receivers, vmap_method="sequential")
    # XLA cancels this against its own slices.
    return lax.concatenate(call(rows, start=np.int64(columns.start)), 0)


def _portable(rows: jax.Array, *, receivers: int, columns: range) -> jax.Array:
    return rows[:, columns.start : columns.stop].reshape(receivers, -1, len(columns))
