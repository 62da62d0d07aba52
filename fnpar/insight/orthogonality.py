"""How orthogonal the inputs of an Adasum were: `|adasum(x)|^2 / sum |x_i|^2`, leaf by leaf.

With unequal weights, each `x_i` in the sum is scaled by its weight over the largest. That is its
factor in the Adasum of orthogonal inputs, so those give 1 whatever the weights.

The two terms are `w'Gw` and the trace of the Gram matrix G. Each replica finds its part of them
from its own input and the result, so they are the same for every schedule and kernel.
"""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp

from fnpar import collectives
from fnpar.collectives import Axes
from fnpar.insight.sketch import sketch, squared_norm
from fnpar.rules import all_weights, ratio
from fnpar.strategies import Exchange

_SKETCH_WIDTH = 256


def orthogonality(
    exchange: Exchange, group_size: int, weight: jax.Array, axes: Axes, seed: jax.Array
) -> jax.Array:
    """For each leaf; not finite where all inputs were zero. A group counts as its weighted mean."""
    given, result = map(jax.tree.leaves, exchange)
    groups = axes.size // group_size
    share = ratio(weight, all_weights(weight, axes).reshape(groups, -1).sum(1).max())
    inputs = collectives.sum(jnp.where(share > 0, share**2 * _squared_norms(given), 0), axes.names)
    if group_size > 1:
        # No replica has its group's mean. The sketches tell how its norm compares with theirs.
        sketches = [sketch([x], _SKETCH_WIDTH, seed) for x in given]
        own = jnp.where(share > 0, share * jnp.concatenate(sketches), 0)
        is_member = jnp.arange(groups)[:, None] == axes.index() // group_size
        means, apart = collectives.sum((jnp.where(is_member, own, 0), own**2), axes.names)
        together = jnp.sum(means**2, 0)
        edges = itertools.accumulate(map(len, sketches), initial=0)
        spans = itertools.starmap(slice, itertools.pairwise(edges))
        inputs *= jnp.stack([together[span].sum() / apart[span].sum() for span in spans])
    return jnp.where(jnp.isfinite(inputs), _squared_norms(result) / inputs, jnp.inf)


def _squared_norms(leaves: list[jax.Array]) -> jax.Array:
    return jnp.array([squared_norm(x) for x in leaves])
