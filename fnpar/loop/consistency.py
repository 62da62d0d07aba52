"""Checks that all processes run the same job, and that replicas have not drifted apart."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnpar._trees import PyTree, named_leaves
from fnpar.step import Layout, checksum, without_key_type


def tree_sha256(tree: PyTree) -> str:
    """A hash of the leaves' paths, types, shapes and bytes, whatever devices they are on.

    Sharded leaves are gathered one at a time and dropped again, so every process must call this.
    """
    digest = hashlib.sha256()
    for name, leaf in named_leaves(tree):
        digest.update(f"{name} {leaf.dtype} {leaf.shape}\n".encode())
        if not leaf.is_fully_replicated:
            # Even within one process: NumPy's copy of an array lives as long as that array.
            whole = NamedSharding(leaf.sharding.mesh, PartitionSpec())
            leaf = jax.jit(without_key_type, out_shardings=whole)(leaf)
        digest.update(np.asarray(without_key_type(leaf)).tobytes())
    return digest.hexdigest()


def first_non_finite(tree: PyTree) -> str | None:
    """The path of a leaf that holds a NaN or an infinity. Every process must call this."""
    flags = jax.device_get(_are_finite(jax.tree.leaves(tree)))
    return next(
        (name for (name, _), ok in zip(named_leaves(tree), flags, strict=True) if not ok), None
    )


@jax.jit
def _are_finite(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(x).all() for x in leaves]


def check_drift(shared: PyTree, mesh: Mesh, step: int) -> None:
    """Raises on every process if devices that hold the same part of a leaf differ in any bit.

    Each device reduces its part to a checksum, so four bytes a leaf are exchanged.
    """
    named = [(name, x) for name, x in named_leaves(shared) if x.size]
    if not named or mesh.size == 1:
        return
    specs = tuple(getattr(x.sharding, "spec", PartitionSpec()) for _, x in named)
    with Layout.of(mesh, None).context():
        checksums = np.asarray(_checksums(tuple(x for _, x in named), specs, mesh))
    devices = list(mesh.devices.flat)
    for (name, leaf), spec, column in zip(named, specs, checksums.T, strict=True):
        for holders in _holders(leaf.shape, spec, mesh):
            sums = column[holders]
            usual, votes = collections.Counter(sums).most_common(1)[0]
            if votes < len(sums):
                odd, sound = holders[np.argmax(sums != usual)], holders[np.argmax(sums == usual)]
                raise RuntimeError(
                    f"The replicas have drifted apart by step {step}: {name} on device {odd} of "
                    f"the mesh (rank {devices[odd].process_index}) differs from the value on "
                    f"device {sound} (rank {devices[sound].process_index}), which {votes} of "
                    f"{len(sums)} devices hold. Either the step writes one replica's own value "
                    "into shared state, or that device is faulty."
                )


@functools.lru_cache(maxsize=256)
def _holders(shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh) -> list[list[int]]:
    """For each shard of an array, the positions in the mesh of the devices that hold it."""
    parts = NamedSharding(mesh, spec).devices_indices_map(shape)
    holders = collections.defaultdict(list)
    for position, device in enumerate(mesh.devices.flat):
        holders[tuple(part.start for part in parts[device])].append(position)
    return list(holders.values())


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checksums(
    leaves: Sequence[jax.Array], specs: Sequence[PartitionSpec], mesh: Mesh
) -> jax.Array:
    """A matrix with a row for each device, in the mesh's order, and a column for each leaf."""

    def on_device(leaves: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.all_gather(jnp.stack([checksum(x) for x in leaves]), mesh.axis_names)

    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec(), check_vma=False
    )(leaves)
