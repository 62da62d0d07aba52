"""What keeps Adasum stable at one replica's settings, where one step stands for many.

Orthogonal moves add up, which does two kinds of harm. Early on, their sum rivals the weights, so it
is capped. And a momentum that lags by ten of one replica's steps now lags by ten long ones, so the
step leads: it goes on a little in the direction in which it has just changed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._trees import PyTree, flatten
from fnpar.collectives import (
    WHOLE_LEAVES,
    Mask,
    count_layers,
    stacked_leaves,
    sum_over_layers,
    typed_like,
)
from fnpar.rules import ratio
from fnpar.strategies._stacks import layer_sums

_LEAD = 4.0
# The average only steers the step, so a leaf of this many values keeps it in half the memory.
_NARROW_FROM = 2**20


class Guarded(NamedTuple):
    """Stands in for the rule's state in a run that has the safeguard."""

    rule: PyTree
    recent: PyTree
    """A moving average of the rule's results, in which the last one counts half."""
    excess: jax.Array | None
    """How much a resize in this period has added to each layer's squared move; None at period 1."""


@dataclasses.dataclass(frozen=True)
class Safeguard:
    trust: float
    stacked: Mask

    def init(self, rule: PyTree, params: PyTree, *, has_period: bool) -> Guarded:
        layers = sum(count_layers(jax.tree.leaves(params), stacked_leaves(self.stacked, params)))
        excess = jnp.zeros(layers, jnp.float32) if has_period else None
        return Guarded(rule, jax.tree.map(_no_average, params), excess)

    def report(self, moved: PyTree, weight: jax.Array | None) -> jax.Array:
        """What the others must know of this replica: its weight, and each layer's squared move."""
        squares = _layer_sums(_square, [moved], stacked_leaves(self.stacked, moved))
        own = jnp.float32(1) if weight is None else weight
        return jnp.concatenate([own[None], squares[0]])

    def resize(self, state: Guarded, moves: PyTree, weights: jax.Array, common: PyTree) -> Guarded:
        """For new replicas that all go on from `common`, the sum of the old ones' `moves`."""
        assert state.excess is not None
        added = self.report(common, None)[1:] - _typical(jax.vmap(self.report)(moves, weights))
        return state._replace(excess=state.excess + added.astype(jnp.float32))

    def dots(
        self, combined: PyTree, state: Guarded, params: PyTree, *, is_sharded: bool
    ) -> jax.Array:
        """For each layer, a column: the squares of the rule's result, the average and the
        parameters, and the product of the first two."""
        marks = stacked_leaves(self.stacked, combined)
        return _layer_sums(_products, [combined, state.recent, params], marks, is_sharded)

    def remembering(self, combined: PyTree, state: Guarded) -> Guarded:
        """The state after the rule's result `combined`."""
        recent = jax.tree.map(_averaged, state.recent, combined)
        return Guarded(state.rule, recent, jax.tree.map(jnp.zeros_like, state.excess))

    def factors(self, dots: jax.Array, state: Guarded, reports: jax.Array) -> jax.Array:
        """For `step`, from the old state. `reports` has every replica's `report`."""
        with jax.named_scope(WHOLE_LEAVES):
            typical = _typical(reports)
            if state.excess is not None:
                typical = jnp.maximum(typical - state.excess, 0)
            now, before = _factors(dots, typical, self.trust)
            # The old average is twice the new one less the result. So it may be overwritten first.
            factors = jnp.stack([now - before, 2 * before])
            # Or XLA would work the factors out again for every value that they multiply.
            return jax.lax.optimization_barrier(factors)

    def step(self, combined: PyTree, state: Guarded, factors: jax.Array) -> PyTree:
        """For the rule's result `combined`, from the state that is already `remembering` it."""
        leaves, structure = flatten(combined)
        counts = count_layers(leaves, stacked_leaves(self.stacked, combined))
        # With its place hidden from XLA, one compiled kernel serves all leaves of a shape.
        starts = jax.lax.optimization_barrier(list(np.cumsum([0, *counts[:-1]], dtype=np.uint32)))
        with jax.named_scope(WHOLE_LEAVES):
            recent, every = jax.tree.leaves(state.recent), itertools.repeat(factors)
            steps = map(_mixed, leaves, recent, every, starts, counts)
            return structure.unflatten(map(typed_like, steps, leaves))


def _no_average(x: jax.Array) -> jax.Array:
    is_narrowed = jnp.size(x) >= _NARROW_FROM and jnp.result_type(x) == jnp.float32
    return jnp.zeros_like(x, jnp.bfloat16 if is_narrowed else None)


def _typical(reports: jax.Array) -> jax.Array:
    """The weighted mean of each layer's squared move."""
    shares = ratio(reports[:, :1], reports[:, 0].sum())
    return jnp.where(shares > 0, shares * reports[:, 1:], 0).sum(0)


def _factors(dots: jax.Array, typical: jax.Array, trust: float) -> jax.Array:
    """How much each layer's step takes of the result and of the recent ones, in two rows."""
    length, before, size = jnp.sqrt(dots[:3])
    single, cosine = jnp.sqrt(typical), jnp.clip(ratio(dots[3], length * before), 0, 1)
    surplus, fall = jnp.maximum(length - single, 0), cosine * before - length
    # After a sharp fall, such as of the rate, a full lead would turn the step round.
    lead = jnp.minimum(_LEAD * cosine, jnp.where(fall > 0, length / fall, jnp.inf))
    lead *= ratio(surplus, length)
    ahead, behind = (1 + lead) * length, lead * before
    reach = jnp.sqrt((ahead - behind) ** 2 + 2 * (1 - cosine) * ahead * behind)
    limit = jnp.maximum(trust * size, single)
    return jnp.where(reach > limit, limit / reach, 1) * jnp.stack([1 + lead, -lead])


def _layer_sums(
    terms: Callable[..., Any], trees: list[PyTree], marks: Sequence[bool], is_sharded: bool = False
) -> jax.Array:
    """Over all shards of each layer."""
    leaves = list(map(jax.tree.leaves, trees))
    with jax.named_scope(WHOLE_LEAVES):
        sums = layer_sums(terms, leaves, marks, is_sharded=is_sharded)
        own = jax.lax.split(sums, count_layers(leaves[0], marks), 1)
        return jax.lax.concatenate(sum_over_layers(own, marks), 1)


def _square(x: jax.Array) -> tuple[jax.Array, ...]:
    return (x * x,)


def _products(now: jax.Array, before: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
    return now * now, before * before, weights * weights, now * before


@jax.jit  # So that parameters of one shape are traced once.
def _averaged(before: jax.Array, now: jax.Array) -> jax.Array:
    return (before / 2 + now / 2).astype(before.dtype)


@functools.partial(jax.jit, static_argnums=4)
def _mixed(
    now: jax.Array, recent: jax.Array, every: jax.Array, start: jax.Array, count: int
) -> jax.Array:
    factors = jax.lax.dynamic_slice_in_dim(every, start, count, 1)
    first, second = factors.reshape(2, *factors.shape[1:][: now.ndim], *[1] * (now.ndim - 1))
    return (first * now + second * recent).astype(now.dtype)
