"""What keeps Adasum stable at one replica's settings, where one step stands for many.

Orthogonal moves add up, which does two kinds of harm. Early on, their sum rivals the weights, so it
is capped. And a momentum that lags by ten of one replica's steps now lags by ten long ones, so the
step leads: it goes on a little in the direction in which it has just changed.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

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

_LEAD = 4.0


class Guarded(NamedTuple):
    """Stands in for the rule's state in a run that has the safeguard."""

    rule: PyTree
    recent: PyTree
    """A moving average of the rule's results, in which the last one counts half."""
    excess: jax.Array | None
    """How much a resize in this period has added to each layer's squared move; None at period 1."""


class Dots(NamedTuple):
    values: jax.Array
    """For each layer, a column: the squares of the result, the average and the parameters, and
    the product of the first two."""
    layers: list[int]
    """How many belong to each leaf."""

    def longest(self) -> jax.Array:
        """The result's largest square, which is not finite if any of it is not."""
        with jax.named_scope(WHOLE_LEAVES):
            return self.values[0].max(initial=0)


@dataclasses.dataclass(frozen=True)
class Safeguard:
    trust: float
    stacked: Mask

    def init(self, rule: PyTree, params: PyTree, *, has_period: bool) -> Guarded:
        layers = sum(count_layers(jax.tree.leaves(params), stacked_leaves(self.stacked, params)))
        excess = jnp.zeros(layers, jnp.float32) if has_period else None
        return Guarded(rule, jax.tree.map(jnp.zeros_like, params), excess)

    def report(self, moved: PyTree, weight: jax.Array | None) -> jax.Array:
        """What the others must know of this replica: its weight, and each layer's squared move."""
        pairs = list(zip(jax.tree.leaves(moved), stacked_leaves(self.stacked, moved), strict=True))
        with jax.named_scope(WHOLE_LEAVES):
            squares = sum_over_layers(
                [_dot(x, x, is_stack) for x, is_stack in pairs], [mark for _, mark in pairs]
            )
        own = jnp.float32(1) if weight is None else weight
        return jnp.concatenate([x.reshape(-1) for x in (own, *squares)])

    def resize(self, state: Guarded, moves: PyTree, weights: jax.Array, common: PyTree) -> Guarded:
        """For new replicas that all go on from `common`, the sum of the old ones' `moves`."""
        assert state.excess is not None
        added = self.report(common, None)[1:] - _typical(jax.vmap(self.report)(moves, weights))
        return state._replace(excess=state.excess + added.astype(jnp.float32))

    def dots(self, combined: PyTree, state: Guarded, params: PyTree) -> Dots:
        """What it must know of the rule's result `combined`."""
        marks = stacked_leaves(self.stacked, combined)
        leaves = map(jax.tree.leaves, (combined, state.recent, params))
        with jax.named_scope(WHOLE_LEAVES):
            dots = sum_over_layers(list(map(_dots, *leaves, marks)), marks)
            return Dots(jnp.concatenate(dots, 1), [x.shape[1] for x in dots])

    def __call__(
        self, combined: PyTree, state: Guarded, dots: Dots, reports: jax.Array
    ) -> tuple[PyTree, Guarded]:
        """The step and the state. `reports` has every replica's `report`."""
        leaves, structure = flatten(combined)
        with jax.named_scope(WHOLE_LEAVES):
            typical = _typical(reports)
            if state.excess is not None:
                typical = jnp.maximum(typical - state.excess, 0)
            # Or XLA would work the factors out again for every value that they multiply.
            factors = jax.lax.optimization_barrier(_factors(dots.values, typical, self.trust))
            own = jax.lax.split(factors, dots.layers, 1)
            steps = map(_mixed, leaves, jax.tree.leaves(state.recent), own)
            step = structure.unflatten(map(typed_like, steps, leaves))
        recent = jax.tree.map(lambda a, b: a / 2 + b / 2, state.recent, combined)
        return step, Guarded(state.rule, recent, jax.tree.map(jnp.zeros_like, state.excess))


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


def _dot(a: jax.Array, b: jax.Array, is_stack: bool) -> jax.Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    product = a.astype(wide) * b.astype(wide)
    return product.sum(tuple(range(is_stack, a.ndim))).reshape(len(a) if is_stack else 1)


@functools.partial(jax.jit, static_argnums=3)  # So that parameters of one shape are traced once.
def _dots(now: jax.Array, before: jax.Array, weights: jax.Array, is_stack: bool) -> jax.Array:
    pairs = (now, now), (before, before), (weights, weights), (now, before)
    return jnp.stack([_dot(a, b, is_stack) for a, b in pairs])


@jax.jit
def _mixed(now: jax.Array, before: jax.Array, factors: jax.Array) -> jax.Array:
    first, second = factors.reshape(2, *factors.shape[1:][: now.ndim], *[1] * (now.ndim - 1))
    return (first * now + second * before).astype(now.dtype)
