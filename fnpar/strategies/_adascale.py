"""AdaScale: the mean gradient, at a rate that grows with how much the replicas' noise cancels."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fnpar import rules
from fnpar._checks import fraction
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import Axes, AxisName
from fnpar.rules import ratio
from fnpar.strategies import _refusals as refusals
from fnpar.strategies._average import lengthened_iterates
from fnpar.strategies._base import (
    WRAPPER,
    Strategy,
    Update,
    all_finite,
    as_optimizer,
    is_schedule,
    select,
    squared_norm,
)
from fnpar.strategies._probes import TracedStep, find_bounds, find_copies, within_bounds
from fnpar.strategies._sharded import in_slices, require_flag
from fnpar.strategies._synchronous import SynchronousState, build


class Gain(NamedTuple):
    """The two averages lack their bias correction, which would cancel in the gain."""

    variance: jax.Array
    """Of one replica's gradient, so that it holds for any number of replicas."""
    signal: jax.Array
    """The squared norm of the true gradient."""
    gain: jax.Array
    progress: jax.Array
    """The whole part of the sum of the gains: how many steps of one replica the run is worth."""
    fraction: jax.Array


def adascale(
    optimizer: optax.GradientTransformation,
    *,
    smoothing: float | None = None,
    clock: Literal["steps", "gain"] = "steps",
    shard_optimizer: bool = False,
) -> Strategy:
    """AdaScale (Johnson et al., arXiv:2007.05105): `mean`, with each update multiplied by

        gain = (variance + signal) / (variance / N + signal)

    for N replicas, from running estimates of the variance of one replica's gradient and of the
    squared norm of the true one. Keep the learning rate that suits one replica. It costs an
    all-reduce, and two numbers from each replica.

    >>> import optax, fnpar
    >>> fnpar.strategies.adascale(optax.sgd(0.02, momentum=0.9))
    <Strategy synchronous(adascale)>

    Args:
        smoothing: The decay of the running estimates; by default `max(1 - N / 1000, 0)`.
        clock: What the optimizer's schedules count. With "steps", a run of a fixed length ends
            where its schedule does. With "gain", as in the paper, each step counts as its gain:
            give one replica's schedule, and train until it has run out.
        shard_optimizer: As for `synchronous`.
    """
    if smoothing is not None:
        fraction("smoothing", smoothing)
    if clock not in ("steps", "gain"):
        raise UsageError(f'clock={clock!r} must be "steps" or "gain".')
    mean = in_slices(rules.mean()) if require_flag(shard_optimizer) else rules.mean()

    def init(params: PyTree) -> Gain:
        zero = jnp.float32(0)
        return Gain(zero, zero, jnp.float32(1), jnp.int32(0), zero)

    def combine(
        tree: PyTree, state: Gain, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, Gain]:
        combined, _ = mean.combine(tree, (), axis_name=axis_name, weight=weight)
        own = jnp.stack([squared_norm(tree), jnp.float32(1 if weight is None else weight)])
        squares, weights = Axes.of(axis_name).all_rows(own).T
        return combined, _advance(state, squares, weights, squared_norm(combined), smoothing)

    rule = dataclasses.replace(
        mean, name="adascale", init=init, combine=combine, by_slices=False, on_shards=False
    )

    def shape(replicas: int) -> Strategy:
        def lengthen(step: TracedStep, updates: PyTree, new: PyTree, by: Gain) -> tuple[Any, Any]:
            bounds = find_bounds(step)
            if replicas > 1:
                copies = find_copies(as_optimizer(optimizer).init, step)
                refusals.require_no_copies(step.state, copies, "AdaScale")
                refusals.require_no_projection(bounds, "AdaScale")
            scaled = jax.tree.map(lambda x: (x * by.gain).astype(x.dtype), updates)
            new = lengthened_iterates(step.state, new, by.gain)
            if clock == "gain":
                new = _at_time(new, by.progress)
            return within_bounds(bounds, scaled, step.params, updates), new

        return build(optimizer, rule, lengthen, is_sharded=shard_optimizer)

    plain = shape(1)

    def check(state: SynchronousState, params: PyTree, replicas: int) -> None:
        plain.check(state, params, replicas)
        refusals.require_fixed_rate(state, replicas, "AdaScale")
        if clock == "gain":
            refusals.require_one_clock(state.optimizer)

    def update(grads: PyTree, state: SynchronousState, params: PyTree, **others: Any) -> Update:
        check(state, grads, replicas := Axes.of(others["axis_name"]).size)
        if clock == "gain" and WRAPPER in others:
            raise UsageError(
                'The batch cannot grow, because clock="gain" sets the pace of the schedule by '
                'itself. Use clock="steps".'
            )
        return shape(replicas).update(grads, state, params, **others)

    return dataclasses.replace(plain, update=update, check=check)


def _advance(
    state: Gain, squares: jax.Array, weights: jax.Array, of_mean: jax.Array, smoothing: float | None
) -> Gain:
    """`state` after a step with these squared norms, of each replica's gradient and of the mean."""
    active = (weights > 0).sum()
    scale = ratio(weights.sum(), weights.max())  # The batch, in units of the fullest replica's.
    spread = ratio(jnp.where(weights > 0, weights * squares, 0).sum(), weights.sum()) - of_mean
    noise_of_mean = ratio(spread, active - 1.0)
    sample = (
        jnp.maximum(scale * noise_of_mean, 0),
        jnp.maximum(of_mean - noise_of_mean, 0),
    )
    decay = jnp.maximum(1 - active / 1000, 0) if smoothing is None else smoothing
    old = state.variance, state.signal
    new = tuple(decay * a + (1 - decay) * b for a, b in zip(old, sample, strict=True))
    variance, signal = select((active > 1) & all_finite(new), new, old)
    gain = jnp.maximum(ratio(variance + signal, ratio(variance, scale) + signal), 1)
    whole, rest = jnp.divmod(state.fraction + gain, 1)
    return Gain(variance, signal, gain, state.progress + whole.astype(jnp.int32), rest)


def _at_time(optimizer_state: PyTree, count: jax.Array) -> PyTree:
    def one(node: Any) -> Any:
        return node._replace(count=count.astype(node.count.dtype)) if is_schedule(node) else node

    return jax.tree.map(one, optimizer_state, is_leaf=is_schedule)
