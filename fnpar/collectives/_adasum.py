"""Adasum over named axes, and over a leading array axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from fnpar import kernels
from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.collectives._axes import Axes, AxisName
from fnpar.collectives._exchange import Leaves, combine, reduce_stacked
from fnpar.collectives._leaves import as_arrays, require_floats, require_groups
from fnpar.collectives._shards import on_shards
from fnpar.collectives._slices import Reducer
from fnpar.kernels import KernelChoice


def adasum(
    tree: PyTree,
    axis_name: AxisName,
    kernel: KernelChoice = "auto",
    *,
    group_size: int = 1,
    bucket_bytes: int | None = None,
) -> PyTree:
    """Combines the replicas' trees with Adasum (Maleki et al., arXiv:2006.02924), leaf by leaf.

        pair(a, b) = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b

    is the sum of orthogonal vectors and the mean of equal ones. Replicas pair as (0, 1), (2, 3)
    and so on, and the results pair again; the last of an odd count moves up a level as it is.
    Every replica gets the same bits, and a device sends about the bytes of an all-reduce.

    >>> import jax, jax.numpy as jnp, fnpar
    >>> jax.vmap(lambda x: fnpar.collectives.adasum(x, "i"), axis_name="i")(jnp.eye(2)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]

    Args:
        tree: This replica's floating-point arrays.
        axis_name: An axis of `shard_map`, `pmap` or `vmap`, or a tuple of them, major first.
        kernel: "native" for the custom call, "xla" for its portable twin, or "auto" for the
            first wherever it is available.
        group_size: Runs of this many replicas are averaged, and Adasum combines the averages.
        bucket_bytes: Small leaves travel packed together up to this size; a leaf of over a quarter
            of it goes alone. The default depends on the platform and the device count.
    """
    kernels.resolve(kernel)
    require_floats(tree, "Adasum")
    axes = Axes.of(axis_name)
    axes.require_varying(tree)
    require_groups(group_size, axes.size)
    if bucket_bytes is not None:
        positive_int("bucket_bytes", bucket_bytes)
    leaves, structure = as_arrays(tree)
    return structure.unflatten(_over_axes(leaves, axes, group_size, bucket_bytes, kernel))


def adasum_stacked(tree: PyTree, kernel: KernelChoice = "auto", *, group_size: int = 1) -> PyTree:
    """`adasum` over the leading axis of every leaf, on one device.

    >>> import jax.numpy as jnp, fnpar
    >>> fnpar.collectives.adasum_stacked({"w": jnp.ones((4, 2))})["w"].tolist()
    [1.0, 1.0]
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
    if leaves:
        require_groups(group_size, len(leaves[0]))
    return structure.unflatten(_over_rows(leaves, group_size, kernel))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _over_axes(
    leaves: Leaves, axes: Axes, group_size: int, bucket_bytes: int | None, kernel: KernelChoice
) -> Leaves:
    exchange = functools.partial(
        combine, group_size=group_size, bucket_bytes=bucket_bytes, kernel=kernel
    )
    return _without_derivative(lambda leaves: on_shards(exchange, leaves, axes))(leaves)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _over_rows(leaves: Leaves, group_size: int, kernel: KernelChoice) -> Leaves:
    def reduce(leaves: Leaves) -> Leaves:
        rows = [_whole(leaf).reshape(len(leaf), -1) for leaf in leaves if leaf.size]
        reduced = iter(reduce_stacked(rows, group_size, Reducer(kernel)))
        return [
            next(reduced).reshape(x.shape[1:]) if x.size else jnp.zeros(x.shape[1:], x.dtype)
            for x in leaves
        ]

    return _without_derivative(reduce)(leaves)


def _whole(leaf: jax.Array) -> jax.Array:
    """Gathers a leaf that is sharded over Explicit mesh axes; XLA does so for Auto ones."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return leaf
    return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec()))


def _without_derivative(function: Callable[[Leaves], Leaves]) -> Callable[[Leaves], Leaves]:
    """Values cross the wire as bit patterns, whose derivative JAX would silently take as zero."""
    guarded = jax.custom_jvp(function)

    @guarded.defjvp
    def refuse(*_: Any) -> Any:
        raise TypeError(
            "Adasum has no derivative here. Take gradients first and combine them afterwards, or "
            "wrap its input in jax.lax.stop_gradient."
        )

    return guarded
