"""Rules that send every value: mean, sum and Adasum."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fnpar import collectives, kernels
from fnpar._trees import PyTree
from fnpar.collectives._axes import Axes, AxisName
from fnpar.collectives._leaves import positive_int, require_floats, require_groups
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule, all_weights, ratio, scaled


def mean() -> Rule:
    """The mean of the replicas' trees, weighted by `w / sum(w)`. Costs one all-reduce."""

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        if weight is None:
            return collectives.mean(tree, axis_name), state
        tree, weights = _by_largest_weight(tree, weight, axis_name)
        undiluted = ratio(weights.max() * len(weights), weights.sum())
        return scaled(collectives.mean(tree, axis_name), undiluted), state

    return Rule(name="mean", combine=combine)


def sum() -> Rule:
    """The sum of the replicas' trees, each scaled by `w / max(w)`. Costs one all-reduce."""

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        if weight is not None:
            tree, _ = _by_largest_weight(tree, weight, axis_name)
        return collectives.sum(tree, axis_name), state

    return Rule(name="sum", combine=combine)


def adasum(
    *, kernel: KernelChoice = "auto", group_size: int = 1, bucket_bytes: int | None = None
) -> Rule:
    """Adasum of the replicas' trees, each scaled by `w / max(w)`. Costs an all-reduce's bytes.

    With a `group_size`, each group's weighted mean is scaled by the group's total weight over the
    largest total. The arguments are those of `fnpar.collectives.adasum`.
    """
    kernels.resolve(kernel)
    positive_int("group_size", group_size)
    if bucket_bytes is not None:
        positive_int("bucket_bytes", bucket_bytes)

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        if weight is not None:
            tree, _ = _by_largest_weight(tree, weight, axis_name, group_size)
        combined = collectives.adasum(
            tree, axis_name, kernel, group_size=group_size, bucket_bytes=bucket_bytes
        )
        return combined, state

    name = "adasum" if group_size == 1 else f"adasum(group_size={group_size})"
    return Rule(name=name, combine=combine, kernel=kernel)


def _by_largest_weight(
    tree: PyTree, weight: jax.Array, axis_name: AxisName, group_size: int = 1
) -> tuple[PyTree, jax.Array]:
    """`tree` scaled by its weight over the heaviest group's mean weight, and all the weights."""
    axes = Axes.of(axis_name)
    # Scaling would make these two mistakes invisible to the collective.
    require_floats(tree, "A weighted rule", complex_too=True)
    axes.require_varying(tree)
    require_groups(group_size, axes.size)
    weights = all_weights(weight, axes)
    largest = weights.reshape(-1, group_size).mean(1).max()
    return scaled(tree, ratio(jnp.asarray(weight, jnp.float32), largest)), weights
