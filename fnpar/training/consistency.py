"""Checks that all processes run the same job, and that replicas have not drifted apart."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fnpar._trees import PyTree, named_leaves


def tree_sha256(tree: PyTree) -> str:
    """A hash of the leaves' paths, types, shapes and bytes, whatever devices they are on.

    Of a leaf that is sharded across processes, the bytes are left out.
    """
    digest = hashlib.sha256()
    for name, leaf in named_leaves(tree):
        digest.update(f"{name} {leaf.dtype} {leaf.shape}\n".encode())
        if leaf.is_fully_replicated or leaf.is_fully_addressable:
            digest.update(np.asarray(_without_key_type(leaf)).tobytes())
    return digest.hexdigest()


def check_drift(shared: PyTree, mesh: Mesh, step: int) -> None:
    """Raises on every process if the devices' copies of a replicated leaf differ in any bit.

    Each device reduces its copy to a checksum, so four bytes a leaf are exchanged.
    """
    leaves = [(name, x) for name, x in named_leaves(shared) if x.is_fully_replicated and x.size]
    if not leaves or mesh.size == 1:
        return
    checksums = np.asarray(_checksums([leaf for _, leaf in leaves], mesh))
    for (name, _), column in zip(leaves, checksums.T, strict=True):
        usual, votes = collections.Counter(column).most_common(1)[0]
        if votes < len(column):
            devices = list(mesh.devices.flat)
            odd, sound = np.argmax(column != usual), np.argmax(column == usual)
            raise RuntimeError(
                f"The replicas have drifted apart by step {step}: {name} on device {odd} of the "
                f"mesh (rank {devices[odd].process_index}) differs from the value on device "
                f"{sound} (rank {devices[sound].process_index}), which {votes} of {len(column)} "
                "devices hold. Either the step writes one replica's own value into shared state, "
                "or that device is faulty."
            )


@functools.partial(jax.jit, static_argnums=1)
def _checksums(leaves: Sequence[jax.Array], mesh: Mesh) -> jax.Array:
    """A matrix with a row for each device, in the mesh's order, and a column for each leaf."""

    def on_device(leaves: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.all_gather(jnp.stack([_checksum(x) for x in leaves]), mesh.axis_names)

    whole = PartitionSpec()
    return jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)(
        leaves
    )


def _checksum(leaf: jax.Array) -> jax.Array:
    values = _without_key_type(leaf).ravel()
    if jnp.issubdtype(values.dtype, jnp.inexact) or values.dtype.itemsize > 4:
        values = values.view(f"uint{8 * min(values.dtype.itemsize, 4)}")
    words = values.astype(jnp.uint32) + jnp.arange(values.size, dtype=jnp.uint32) * 0x01000193
    # MurmurHash3's finalizer: one to one, so a changed word always changes the sum, and mixing
    # well enough that two changes do not cancel.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words.sum(dtype=jnp.uint32)


def _without_key_type(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
