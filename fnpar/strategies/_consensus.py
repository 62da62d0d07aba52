"""One value for all replicas, from values that may differ. Equal ones keep their bits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from fnpar import collectives, rules
from fnpar._trees import PyTree, flatten
from fnpar.collectives import Axes
from fnpar.rules import all_weights
from fnpar.strategies._base import is_inexact


def consensus(tree: PyTree, weight: jax.Array | None, axes: Axes) -> PyTree:
    """One value for all: floats' weighted mean, and the first active one's other arrays.

    What is averaged is the distance from one replica's floats, so equal values keep their bits.
    """
    leaves, structure = flatten(tree)
    first: Any = 0
    heaviest: Any = 0
    if weight is not None:
        weights = all_weights(weight, axes)
        first, heaviest = (weights > 0).argmax(), weights.argmax()
    floats = [x for x in leaves if is_inexact(x)]
    origins = collectives.broadcast(floats, axes.name, root=heaviest)
    means = iter(mean_around(origins, floats, weight, axes))

    def agree(x: Any) -> Any:
        if is_inexact(x):
            return next(means)
        return collectives.broadcast(x, axes.name, root=first) if isinstance(x, jax.Array) else x

    return structure.unflatten(map(agree, leaves))


def mean_around(origin: PyTree, tree: PyTree, weight: jax.Array | None, axes: Axes) -> PyTree:
    """The weighted mean of `tree`. It is the shared `origin` exactly where no replica differs."""
    distances = weighted_mean(jax.tree.map(distance, tree, origin), weight, axes)
    return jax.tree.map(offset, origin, distances)


def weighted_mean(tree: PyTree, weight: jax.Array | None, axes: Axes) -> PyTree:
    return rules.mean().combine(axes.varying(tree), (), axis_name=axes.name, weight=weight)[0]


def distance(x: jax.Array, origin: jax.Array) -> jax.Array:
    """In at least float32; and 0 between equal infinities."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return jnp.where(x == origin, 0, x.astype(wide) - origin.astype(wide))


def offset(origin: jax.Array, distance: jax.Array) -> jax.Array:
    return jnp.where(distance == 0, origin, (origin + distance).astype(origin.dtype))
