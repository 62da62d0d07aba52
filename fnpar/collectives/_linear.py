"""The linear collectives: sum, mean, gather and broadcast."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives._axes import Axes, AxisName, names_replicas
from fnpar.collectives._exchange import Leaves, combine
from fnpar.collectives._leaves import as_arrays, require_floats
from fnpar.collectives._shards import on_shards
from fnpar.kernels import sum_rows

ASSUMED_WEIGHT = "fnpar_assumed_weight"
"""Marks a guess at the gradient's weight, which a step replaces where it can find the true one."""

# Jitted so that leaves of one shape are traced once.
_sum_rows = jax.jit(sum_rows)


def sum(tree: PyTree, axis_name: AxisName) -> PyTree:
    """The sum over all replicas of each leaf. 16-bit floats are added in float32; booleans count.

    >>> import jax, jax.numpy as jnp, fnpar
    >>> jax.vmap(lambda x: fnpar.collectives.sum(x, "i"), axis_name="i")(jnp.arange(3)).tolist()
    [3, 3, 3]
    """
    axes = Axes.linear(axis_name)
    axes.require_varying(tree)
    leaves, structure = as_arrays(tree)
    return structure.unflatten(
        total if leaf.dtype == bool else total.astype(leaf.dtype)
        for leaf, total in zip(leaves, on_shards(_wide_sum, leaves, axes), strict=True)
    )


def mean(tree: PyTree, axis_name: AxisName, *, weight: jax.Array | None = None) -> PyTree:
    """The mean over all replicas of each floating-point leaf.

    16-bit floats are added in float32, so float16 does not overflow.

    With `weight`, this replica's count of real examples, the mean is weighted. Outside a step of
    `fnpar.parallelize`, so is what its derivative sends back: give `distributed_optimizer` the same
    `weight`.
    """
    require_floats(tree, "mean", complex_too=True)
    axes = Axes.linear(axis_name)
    axes.require_varying(tree)
    leaves, structure = as_arrays(tree)
    if weight is None:
        return structure.unflatten(on_shards(_mean, leaves, axes))
    if axes.checked:
        raise UsageError(
            "mean(weight=) is differentiated one replica at a time, which a checked shard_map does "
            "not do. Pass check_vma=False to shard_map, or divide one sum by another."
        )
    weight = jnp.maximum(jnp.asarray(weight, jnp.float32), 0)
    return structure.unflatten(_weighted_mean(leaves, weight, Axes.of(axis_name)))


def all_gather(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Every replica's leaves, stacked along a new leading axis in the order of the replicas.

    Unlike `lax.all_gather`, it takes a tuple that mixes mesh and `vmap` axes.
    """
    axes = Axes.linear(axis_name)
    leaves, structure = as_arrays(tree)
    if axes.checked:
        gathered = lax.all_gather(axes.varying(leaves), axes.mesh, to="invarying")
        return structure.unflatten(gathered)
    return structure.unflatten(axes.all_rows(x).reshape(axes.size, *x.shape) for x in leaves)


def broadcast(tree: PyTree, axis_name: AxisName, *, root: int | jax.Array = 0) -> PyTree:
    """Replica `root`'s tree on every replica, bit for bit. Leaves may have any dtype."""
    axes = Axes.linear(axis_name)
    if not isinstance(root, jax.Array) and root not in range(axes.size):
        raise UsageError(f"root={root!r} must be a replica's index, from 0 to {axes.size - 1}.")
    leaves, structure = as_arrays(tree)
    return structure.unflatten(_broadcast(leaf, axes, root) for leaf in axes.varying(leaves))


def _is_narrow(x: jax.Array) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)


def _psum(leaves: Leaves, axes: Axes) -> Leaves:
    if names_replicas(axes.names):
        return lax.psum(leaves, axes.names)
    leaves = axes.varying(leaves)
    with jax.named_scope("fnpar/all_reduce"):
        for name in reversed(axes.mapped):
            leaves = [_sum_rows(lax.all_gather(leaf, name)) for leaf in leaves]
        # Even over one device: that is how a checked shard_map learns that the sum is invariant.
        return lax.psum(leaves, axes.mesh) if axes.checked else axes.devices.sum(leaves)


def _wide_sum(leaves: Leaves, axes: Axes) -> Leaves:
    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32 if _is_narrow(x) else jnp.int32 if x.dtype == bool else x.dtype)

    return _psum([widen(x) for x in leaves], axes)


def _mean(leaves: Leaves, axes: Axes) -> Leaves:
    if names_replicas(axes.names):
        return _wide_mean(leaves, axes)
    narrow = iter(_narrow_mean([x for x in leaves if _is_narrow(x)], axes))
    wide = iter(_wide_mean([x for x in leaves if not _is_narrow(x)], axes))
    return [next(narrow if _is_narrow(x) else wide) for x in leaves]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _weighted_mean(leaves: Leaves, weight: jax.Array, axes: Axes) -> Leaves:
    return _by_weight(leaves, weight, weight, axes)


def _by_weight(leaves: Leaves, factor: jax.Array, weight: jax.Array, axes: Axes) -> Leaves:
    *totals, count = _psum([*(jnp.where(factor != 0, x * factor, 0) for x in leaves), weight], axes)
    count = jnp.where(count > 0, count, 1)
    return [(total / count).astype(x.dtype) for x, total in zip(leaves, totals, strict=True)]


def _send_back(axes: Axes, weight: jax.Array, cotangents: Leaves) -> tuple[Leaves, None]:
    """A strategy weighs each replica's gradient, so what the others' losses send back to a replica
    must be weighed by their weights and divided by its own."""
    with jax.named_scope(ASSUMED_WEIGHT):
        given, cotangents = lax.optimization_barrier((weight, cotangents))
    share = jnp.where(given != 0, weight / given, 0)
    return [(x * share).astype(x.dtype) for x in _by_weight(cotangents, given, weight, axes)], None


_weighted_mean.defvjp(lambda x, weight, axes: (_weighted_mean(x, weight, axes), weight), _send_back)


def _wide_mean(leaves: Leaves, axes: Axes) -> Leaves:
    totals = _wide_sum(leaves, axes)
    return [(total / axes.size).astype(x.dtype) for x, total in zip(leaves, totals, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _narrow_mean(leaves: Leaves, axes: Axes) -> Leaves:
    """An all-reduce would add in the dtype that it sends, so slices are dealt out and averaged."""
    return combine(leaves, axes, group_size=axes.size, bucket_bytes=None, kernel="xla")


@_narrow_mean.defjvp
def _narrow_mean_jvp(axes: Axes, primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple:
    return _narrow_mean(primals[0], axes), _wide_mean(tangents[0], axes)


def _broadcast(x: jax.Array, axes: Axes, root: Any) -> jax.Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _broadcast(jax.random.key_data(x), axes, root)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(_broadcast(x.real, axes, root), _broadcast(x.imag, axes, root))
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _broadcast_bits(x, axes, root)
    return _sum_of_root(x, axes, root)


def _sum_of_root(x: jax.Array, axes: Axes, root: Any) -> jax.Array:
    (total,) = _psum([jnp.where(axes.index() == root, x, jnp.zeros_like(x))], axes)
    return total.astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _broadcast_bits(x: jax.Array, axes: Axes, root: Any) -> jax.Array:
    """Adding zeros to a float would lose a negative zero, and subnormals where XLA flushes them."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_sum_of_root(bits, axes, root), x.dtype)


@_broadcast_bits.defjvp
def _broadcast_bits_jvp(axes: Axes, primals: tuple, tangents: tuple) -> tuple:
    x, root = primals
    return _broadcast_bits(x, axes, root), _sum_of_root(tangents[0], axes, root)
