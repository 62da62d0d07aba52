"""How orthogonal the inputs of an Adasum were: `|adasum(x)|^2 / sum |x_i|^2`, layer by layer.

With unequal weights, each `x_i` in the sum is scaled by its weight over the largest. That is its
factor in the Adasum of orthogonal inputs, so those give 1 whatever the weights.

The two terms are `w'Gw` and the trace of the Gram matrix G. Each replica finds its part of them
from its own input and the result, so they are the same for every schedule and kernel.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fnpar import collectives
from fnpar.collectives import Axes, split_columns, stacked_leaves
from fnpar.insight.sketch import sketches, squared_norms
from fnpar.rules import Rule, all_weights, ratio
from fnpar.strategies import Exchange

_SKETCH_WIDTH = 256


def orthogonality(
    exchange: Exchange, rule: Rule, weight: jax.Array, axes: Axes, seed: jax.Array
) -> jax.Array:
    """For each layer; not finite where all inputs were zero. A group is its weighted mean."""
    given, result = map(jax.tree.leaves, exchange)
    group_size, stacked = rule.adasum_group or 1, stacked_leaves(rule.stacked, exchange.given)
    groups = axes.size // group_size
    share = ratio(weight, all_weights(weight, axes).reshape(groups, -1).sum(1).max())
    norms = _squared_norms(given, stacked)
    inputs = collectives.sum(jnp.where(share > 0, share**2 * norms, 0), axes.names)
    if group_size > 1:
        # No replica has its group's mean. The sketches tell how its norm compares with theirs.
        parts = [
            sketches(x, mark, _SKETCH_WIDTH, seed) for x, mark in zip(given, stacked, strict=True)
        ]
        own = jnp.where(share > 0, share * jnp.concatenate([x.reshape(-1) for x in parts]), 0)
        is_member = jnp.arange(groups)[:, None] == axes.index() // group_size
        means, apart = collectives.sum((jnp.where(is_member, own, 0), own**2), axes.names)
        inputs *= _by_layer(jnp.sum(means**2, 0), parts) / _by_layer(apart, parts)
    return jnp.where(jnp.isfinite(inputs), _squared_norms(result, stacked) / inputs, jnp.inf)


def _squared_norms(leaves: list[jax.Array], stacked: tuple[bool, ...]) -> jax.Array:
    return jnp.concatenate(list(map(squared_norms, leaves, stacked)))


def _by_layer(values: jax.Array, parts: list[jax.Array]) -> jax.Array:
    """The sum of the values that stand for each row of `parts`."""
    pieces = split_columns(values, [x.size for x in parts])
    return jnp.concatenate(
        [x.reshape(like.shape).sum(1) for x, like in zip(pieces, parts, strict=True)]
    )
