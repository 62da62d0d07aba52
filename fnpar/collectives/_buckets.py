"""Which leaves travel together, and how they are laid out in one buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

KIB = 1 << 10
MIB = 1 << 20

# The waves of all CPU devices together stay in a processor's cache. A short wave does not repay
# its round, and many take long to compile.
_CACHED_BYTES, _LEAST_WAVE_BYTES, _MOST_WAVES = 10 * MIB, 512 * KIB, 32


def on_cpu() -> bool:
    """Whether the enclosing mesh is of CPUs. It steers speed only, never a result's meaning."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def default_bucket_bytes(devices: int) -> int:
    """Packing trades copies for messages, which are cheap in one process and dear on a device.

    Buckets also grow with the pod, so that a device's slice stays large beside the Gram matrices.
    """
    on_host = MIB if jax.process_count() == 1 else 4 * MIB
    return max(on_host if on_cpu() else 32 * MIB, devices * 64 * KIB)


def assign(leaves: Sequence[jax.Array], bucket_bytes: int, ready: Sequence[int]) -> list[list[int]]:
    """Positions of the leaves in each bucket: one dtype, in the order in which they are `ready`.

    A leaf of over a quarter of a bucket goes alone, which spares it the copies in and out. Within
    a bucket, leaves of one size are neighbours, which the portable path works on together.
    """
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, leaf in sorted(enumerate(leaves), key=lambda x: ready[x[0]]):
        size = leaf.shape[-1] * leaf.dtype.itemsize
        if 4 * size > bucket_bytes:
            buckets.append([position])
            continue
        bucket, used = filling.get(leaf.dtype, ([], bucket_bytes))
        if used + size > bucket_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(position)
        filling[leaf.dtype] = bucket, used + size
    buckets.sort(key=lambda bucket: ready[bucket[-1]])
    return [sorted(bucket, key=lambda position: leaves[position].shape[-1]) for bucket in buckets]


def stripe(
    leaves: Sequence[jax.Array], parts: int, layers: Sequence[int]
) -> tuple[jax.Array, tuple[int, ...]]:
    """Cuts each `[rows, size]` leaf into `parts`, zero-padded, and packs part with part.

    Returns `[parts, rows, columns]` and each leaf's columns. Every part has a share of every leaf,
    so all devices run the same program on the part they are dealt. A leaf of several `layers` is
    cut layer by layer, so that each share is again that many layers of one size.
    """
    rows = len(leaves[0])
    cut = []
    for leaf, count in zip(leaves, layers, strict=True):
        x = fill_layers(leaf, count, parts)
        if count > 1:
            x = x.reshape(rows, count, parts, -1).swapaxes(1, 2)
        cut.append(x.reshape(rows, parts, -1))
    packed = lax.concatenate(cut, 2)
    by_part = packed.reshape(parts, 1, -1) if rows == 1 else packed.swapaxes(0, 1)
    return by_part, tuple(x.shape[2] for x in cut)


def waves(parts: jax.Array, devices: int) -> list[range]:
    """The runs of columns in which the CPU devices of one process deal out what `stripe` packed."""
    columns, wave_bytes = parts.shape[2], _CACHED_BYTES // devices
    is_planned = not jax.sharding.get_abstract_mesh().abstract_device  # For unknown devices.
    if jax.process_count() > 1 or is_planned or wave_bytes < _LEAST_WAVE_BYTES:
        return [range(columns)]
    width = math.ceil(columns / min(math.ceil(parts.nbytes / wave_bytes), _MOST_WAVES))
    return [range(columns)[start : start + width] for start in range(0, columns, width)]


def fill_layers(leaf: jax.Array, layers: int, multiple: int) -> jax.Array:
    """Adds zeros to each layer of a `[rows, size]` leaf, up to a multiple of `multiple` values."""
    if missing := -(leaf.shape[1] // layers) % multiple:
        return jnp.pad(leaf.reshape(len(leaf) * layers, -1), ((0, 0), (0, missing))).reshape(
            len(leaf), -1
        )
    return leaf


def unstripe(
    packed: jax.Array, widths: Sequence[int], sizes: Sequence[int], layers: Sequence[int]
) -> list[jax.Array]:
    """The leaves of the given sizes, from the `[parts, columns]` of one striped row."""

    def join(x: jax.Array, size: int, count: int) -> jax.Array:
        if count == 1:
            return x.reshape(-1)[:size]
        by_layer = x.reshape(len(x), count, -1).swapaxes(0, 1).reshape(count, -1)
        return by_layer[:, : size // count].reshape(-1)

    return [join(*leaf) for leaf in zip(split_columns(packed, widths), sizes, layers, strict=True)]


def split_columns(packed: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
    edges = itertools.accumulate(widths, initial=0)
    return [lax.slice_in_dim(packed, a, b, axis=-1) for a, b in itertools.pairwise(edges)]


def to_wire(x: jax.Array) -> jax.Array:
    """XLA widens bfloat16 to float32 in CPU collectives, but leaves integers alone."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_wire(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)
