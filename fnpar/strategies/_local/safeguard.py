"""What keeps Adasum stable at one replica's settings, where one step stands for many.

Orthogonal moves add up, which does two kinds of harm. Early on, their sum rivals the weights, so it
is capped. And a momentum that lags by ten of one replica's steps now lags by ten long ones, so the
step leads: it goes on a little in the direction in which it has just changed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._trees import PyTree, flatten
from fnpar.collectives import (
    WHOLE_LEAVES,
    Axes,
    Mask,
    count_layers,
    on_cpu,
    stacked_leaves,
    sum_over_layers,
    typed_like,
)
from fnpar.rules import ratio
from fnpar.strategies._base import select, zero_unless
from fnpar.strategies._stacks import Stacks, layer_sums

_LEAD = 4.0
# The average only steers the step, so a leaf of this many values keeps it in half the memory.
_NARROW_FROM = 2**20
# To read a layer of this many values takes much longer than to poll three more numbers.
_DIVIDED_FROM = 2**18


class Guarded(NamedTuple):
    """Stands in for the rule's state in a run that has the safeguard."""

    rule: PyTree
    recent: PyTree
    """A moving average of the rule's results, in which the last one counts half."""
    excess: jax.Array | None
    """How much a resize in this period has added to each layer's squared move; None at period 1."""


class Dots(NamedTuple):
    """For each layer, a column: the squares of the rule's result and of the average, their product,
    and the square of the parameters. Every device holds these arrays, so they share the reading.
    """

    whole: jax.Array
    shares: jax.Array | None
    """To be polled: this device's part of the first three rows, where a layer is divided."""
    is_divided: Any
    """For each layer, known while tracing."""

    def completed(self, reports: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
        """All the columns, and the replicas' `reports` without the `shares` that ended them."""
        if self.shares is None:
            return self.whole, reports
        reports, shares = jnp.split(reports, [reports.shape[1] - len(self.shares)], 1)
        sums = shares[:: axes.rows].sum(0).reshape(3, -1).astype(self.whole.dtype)
        return self.whole.at[:3, np.flatnonzero(self.is_divided)].set(sums), reports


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
        self, combined: PyTree, state: Guarded, params: PyTree, axes: Axes, *, is_sharded: bool
    ) -> Dots:
        marks = stacked_leaves(self.stacked, combined)
        results, recent = jax.tree.leaves(combined), jax.tree.leaves(state.recent)
        cuts = [None if is_sharded else _cut(*x, axes) for x in zip(results, marks, strict=True)]
        is_cut = [cut is not None for cut in cuts]
        shares = None
        if large := list(np.flatnonzero(is_cut)):
            own = [[_own_slice(x[i], cuts[i], axes) for i in large] for x in (results, recent)]
            shares = layer_sums(_products, own, [marks[i] for i in large]).ravel()
            for i in large:
                results[i], recent[i] = results[i][..., :0], recent[i][..., :0]
        whole = _layer_sums(_all_products, [params, results, recent], marks, is_sharded)
        return Dots(whole, shares, np.repeat(is_cut, count_layers(results, marks)))

    def factors(self, dots: jax.Array, state: Guarded, reports: jax.Array) -> jax.Array:
        """For `step`, from the old state. `reports` has every replica's `report`."""
        with jax.named_scope(WHOLE_LEAVES):
            typical = _typical(reports)
            if state.excess is not None:
                typical = jnp.maximum(typical - state.excess, 0)
            now, before = _factors(dots, typical, self.trust)
            # The old average is twice the new one less the result. So it may be overwritten first.
            return jnp.stack([now - before, 2 * before])

    def step(
        self, combined: PyTree, state: Guarded, factors: jax.Array, keep: Any, *, is_sharded: bool
    ) -> tuple[PyTree, Guarded]:
        """The step for the rule's result `combined`, and the state after it, if `keep`.

        If not, the step is zero and the state stands.
        """
        leaves, structure = flatten(combined)
        trees = [leaves, jax.tree.leaves(state.recent)]
        stacks = Stacks.of(trees, stacked_leaves(self.stacked, combined), is_sharded=is_sharded)
        results, before = map(stacks.join, trees)
        recent = select(keep, list(map(_averaged, before, results)), before)
        # With its place hidden from XLA, one compiled kernel serves all leaves of a shape. And XLA
        # would work the factors out again for every value that they multiply.
        starts = list(np.cumsum([0, *stacks.layers[:-1]], dtype=np.uint32))
        with jax.named_scope(WHOLE_LEAVES):
            factors = jax.lax.optimization_barrier(stacks.by_stack(factors))
            every, starts = itertools.repeat(factors), jax.lax.optimization_barrier(starts)
            mixed = map(_mixed, results, recent, every, starts, stacks.layers)
            steps = stacks.part(zero_unless(keep, list(map(typed_like, mixed, results))))
        excess = select(keep, jax.tree.map(jnp.zeros_like, state.excess), state.excess)
        after = Guarded(state.rule, structure.unflatten(stacks.part(recent)), excess)
        return structure.unflatten(steps), after


def _no_average(x: jax.Array) -> jax.Array:
    is_narrowed = jnp.size(x) >= _NARROW_FROM and jnp.result_type(x) == jnp.float32
    return jnp.zeros_like(x, jnp.bfloat16 if is_narrowed else None)


def _cut(x: jax.Array, is_stack: bool, axes: Axes) -> int | None:
    """The dimension along which the devices divide the reading of a leaf, if that pays."""
    count, shape = axes.devices.size, jnp.shape(x)
    is_whole = axes.contiguous and 1 < count == jax.sharding.get_abstract_mesh().size
    if on_cpu() or not is_whole or math.prod(shape[is_stack:]) < _DIVIDED_FROM:
        return None  # A CPU would copy the slice before it reads it.
    return next((d for d in range(is_stack, len(shape)) if shape[d] % count == 0), None)


def _own_slice(x: jax.Array, dimension: Any, axes: Axes) -> jax.Array:
    size = x.shape[dimension] // axes.devices.size
    start = axes.devices.index() * size
    return jax.lax.dynamic_slice_in_dim(x, start, size, dimension, allow_negative_indices=False)


def _typical(reports: jax.Array) -> jax.Array:
    """The weighted mean of each layer's squared move."""
    shares = ratio(reports[:, :1], reports[:, 0].sum())
    return jnp.where(shares > 0, shares * reports[:, 1:], 0).sum(0)


def _factors(dots: jax.Array, typical: jax.Array, trust: float) -> jax.Array:
    """How much each layer's step takes of the result and of the recent ones, in two rows."""
    length, before, size = map(jnp.sqrt, (dots[0], dots[1], dots[3]))
    single, cosine = jnp.sqrt(typical), jnp.clip(ratio(dots[2], length * before), 0, 1)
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


def _products(now: jax.Array, before: jax.Array) -> tuple[jax.Array, ...]:
    return now * now, before * before, now * before


def _all_products(weights: jax.Array, now: jax.Array, before: jax.Array) -> tuple[jax.Array, ...]:
    return *_products(now, before), weights * weights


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
