"""Adasum over named axes, and over a leading array axis."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from fnpar import kernels
from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.collectives._axes import Axes, AxisName
from fnpar.collectives._buckets import default_bucket_bytes
from fnpar.collectives._counts import Counts, as_counts, member_factors, scale
from fnpar.collectives._exchange import Leaves, combine, reduce_stacked
from fnpar.collectives._layers import Mask, count_layers, stacked_leaves
from fnpar.collectives._leaves import as_arrays, require_floats, require_groups
from fnpar.collectives._order import readiness
from fnpar.collectives._shards import on_shards
from fnpar.collectives._slices import Reducer
from fnpar.collectives._stacks import Stacks
from fnpar.kernels import KernelChoice


def adasum(
    tree: PyTree,
    axis_name: AxisName,
    kernel: KernelChoice = "auto",
    *,
    group_size: int = 1,
    bucket_bytes: int | None = None,
    weight: jax.Array | None = None,
    stacked: Mask = None,
) -> PyTree:
    """Combines the replicas' trees with Adasum (Maleki et al., arXiv:2006.02924), leaf by leaf.

        pair(a, b) = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b

    is the sum of orthogonal vectors and the mean of equal ones. Replicas pair as (0, 1), (2, 3)
    and so on, and the results pair again; the last of an odd count moves up a level as it is.
    Every replica gets the same bits, and a device sends about the bytes of an all-reduce.
    A coefficient is 1 if its norm is zero. For a power of two replicas, the result is Horovod's.

    Replicas may have unequal weights. With `r` and `s` a pair's two weights over the larger one,

        pair(a, b) = r a + s b - min(r, s) (a.b / 2) (a / a.a + b / b.b)

    and the result carries the larger weight up the tree. So equal inputs give that input whatever
    their weights, and orthogonal ones give their sum, each scaled by its weight over the largest.

    >>> import jax, jax.numpy as jnp, fnpar
    >>> jax.vmap(lambda x: fnpar.collectives.adasum(x, "i"), axis_name="i")(jnp.eye(2)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]

    Args:
        tree: This replica's floating-point arrays.
        axis_name: An axis of `shard_map`, `pmap` or `vmap`, or a tuple of them, major first.
        kernel: "native" for the custom call, "xla" for its portable twin, or "auto" for the
            first wherever it is available.
        group_size: Runs of this many replicas are averaged, and Adasum combines the averages.
            With `weight` the averages are weighted, and each weighs as much as its run together.
        bucket_bytes: Small leaves travel packed together up to this size; a leaf of over a quarter
            of it goes alone. The default depends on the platform and the device count.
        weight: This replica's count of real examples, or None if all count alike. A replica of
            weight 0 is ignored, whatever it holds. The weights travel in one small all-gather.
        stacked: Marks the leaves that hold a layer for each index of their leading axis, as a model
            that scans over its layers has them. Each such layer is combined as if it were a leaf.
            Like an Optax mask, this is a prefix of the tree whose leaves are booleans, such as
            `{"blocks": True, "embed": False}`, or a function that makes one from the tree. By
            default, it marks the NNX variables that have the metadata `stacked=True`.
    """
    kernels.resolve(kernel)
    require_floats(tree, "Adasum")
    axes = Axes.of(axis_name)
    axes.require_varying(tree)
    require_groups(group_size, axes.size)
    if bucket_bytes is not None:
        positive_int("bucket_bytes", bucket_bytes)
    leaves, structure = as_arrays(tree)
    axes = dataclasses.replace(axes, stacked=stacked_leaves(stacked, tree), ready=readiness(leaves))
    counts = None if weight is None else axes.all_rows(as_counts("weight", weight, ()))[:, 0]
    return structure.unflatten(_over_axes(leaves, counts, axes, group_size, bucket_bytes, kernel))


def adasum_of_leaves(leaves: Leaves, counts: Counts, axes: Axes, kernel: KernelChoice) -> Leaves:
    """`adasum`, for a caller that has checked the leaves and gathered every replica's weight."""
    kernels.resolve(kernel)
    axes = dataclasses.replace(axes, ready=readiness(leaves))
    return _over_axes(leaves, counts, axes, 1, None, kernel)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _over_axes(
    leaves: Leaves,
    counts: Counts,
    axes: Axes,
    group_size: int,
    bucket_bytes: int | None,
    kernel: KernelChoice,
) -> Leaves:
    def exchange(leaves: Leaves, counts: Counts) -> Leaves:
        on_device = functools.partial(
            combine, group_size=group_size, bucket_bytes=bucket_bytes, kernel=kernel
        )
        return on_shards(on_device, leaves, axes, counts)

    return _without_derivative(exchange)(leaves, counts)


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

    return _without_derivative(reduce)(leaves, counts)


def _whole(leaf: jax.Array) -> jax.Array:
    """Gathers a leaf that is sharded over Explicit mesh axes; XLA does so for Auto ones."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return leaf
    return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec()))


def _without_derivative(function: Callable[..., Leaves]) -> Callable[..., Leaves]:
    """Values cross the wire as bit patterns, whose derivative JAX would silently take as zero."""
    guarded = jax.custom_jvp(function)

    @guarded.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(
            "Adasum has no derivative here. Take gradients first and combine them afterwards, or "
            "wrap its input in jax.lax.stop_gradient."
        )

    return guarded
