"""Adasum over a leading array axis, on one device."""

from __future__ import annotations

import functools

import jax
from jax.sharding import PartitionSpec

from fnpar import kernels
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.collectives._adasum import Leaves, reduce_stacked, without_derivative
from fnpar.collectives._buckets import default_bucket_bytes
from fnpar.collectives._counts import Counts, as_counts, member_factors, scale
from fnpar.collectives._layers import Mask, count_layers, stacked_leaves
from fnpar.collectives._leaves import as_arrays, require_floats, require_groups
from fnpar.collectives._slices import Reducer
from fnpar.collectives._stacks import Stacks
from fnpar.kernels import KernelChoice


def adasum_stacked(
    tree: PyTree,
    kernel: KernelChoice = "auto",
    *,
    group_size: int = 1,
    weights: jax.Array | None = None,
    stacked: Mask = None,
) -> PyTree:
    """`adasum` over the leading axis of every leaf, on one device.

    >>> import jax.numpy as jnp, fnpar
    >>> fnpar.collectives.adasum_stacked({"w": jnp.ones((4, 2))})["w"].tolist()
    [1.0, 1.0]

    Args:
        tree: Floating-point arrays, whose leading axes number the replicas.
        kernel: As for `adasum`.
        group_size: As for `adasum`.
        weights: A vector with each replica's `weight`, or None if all count alike.
        stacked: As for `adasum`. It describes one replica's tree, so the layers are along the
            second axis here, and a function is given the shapes without the first.
    """
    kernels.resolve(kernel)
    require_floats(tree, "Adasum")
    leaves, structure = as_arrays(tree)
    for path, leaf in named_leaves(structure.unflatten(leaves)):
        if not leaf.ndim or not len(leaf) or len(leaf) != len(leaves[0]):
            raise UsageError(
                f"Leaf {path} has shape {leaf.shape} and the first leaf {leaves[0].shape}, but all "
                "need the same leading axis, of one or more replicas. Stack the replicas' trees."
            )
    if not leaves:
        return tree
    replicas = len(leaves[0])
    require_groups(group_size, replicas)
    counts = None if weights is None else as_counts("weights", weights, (replicas,))
    shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves]
    layers = count_layers(shapes, stacked_leaves(stacked, structure.unflatten(shapes)))
    return structure.unflatten(_over_rows(leaves, counts, layers, group_size, kernel))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _over_rows(
    leaves: Leaves, counts: Counts, layers: tuple[int, ...], group_size: int, kernel: KernelChoice
) -> Leaves:
    def reduce(leaves: Leaves, counts: Counts) -> Leaves:
        shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves]
        stacks = Stacks.of(shapes, layers, default_bucket_bytes(1))
        rows = jax.vmap(stacks.join)(list(map(_whole, leaves)))
        if counts is not None:
            counts = _whole(counts)
            factors = member_factors(counts, group_size)[:, None]
            rows = [scale(x, factors) for x in rows]
        reducer = Reducer(kernel, layers=stacks.layers)
        return stacks.part(reduce_stacked(rows, counts, group_size, reducer))

    return without_derivative(reduce)(leaves, counts)


def _whole(leaf: jax.Array) -> jax.Array:
    """Gathers a leaf that is sharded over Explicit mesh axes; XLA does so for Auto ones."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return leaf
    return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec()))
