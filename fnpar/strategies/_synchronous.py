"""The shape that combines gradients and then steps one shared optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fnpar._trees import PyTree
from fnpar.collectives import Axes, AxisName, on_cpu
from fnpar.rules import Rule, require_rule
from fnpar.strategies import _base as base
from fnpar.strategies import _polling as polling
from fnpar.strategies import _refusals as refusals
from fnpar.strategies import _sharded as sharded
from fnpar.strategies._average import Average
from fnpar.strategies._base import Exchange, Strategy, Update
from fnpar.strategies._consensus import consensus, weighted_mean
from fnpar.strategies._finite import guarded_step, magnitude


class SynchronousState(NamedTuple):
    optimizer: PyTree
    rule: PyTree


Adjust = Callable[..., tuple[PyTree, PyTree]]
"""`(step, updates, optimizer's state, by=rule's state)` gives the updates and state that count."""


def synchronous(
    optimizer: optax.GradientTransformation, rule: Rule, *, shard_optimizer: bool = False
) -> Strategy:
    """Combines the replicas' gradients by `rule`, and gives the result to one shared optimizer.

    Extra arguments for the optimizer are averaged first, or its copies would drift apart. A
    `value_fn`, `obj_fn` or `grad_fn`, for a line search, Sophia or SAM, becomes the replicas' mean.

    >>> import optax, fnpar
    >>> fnpar.strategies.synchronous(optax.sgd(0.1), fnpar.rules.adasum())
    <Strategy synchronous(adasum)>

    Args:
        shard_optimizer: Each of the N devices along "data" keeps 1/N of the optimizer's state, as
            in stage 1 of ZeRO. It gets only its slice of the rule's result, steps that, and the new
            parameters are gathered. Any optimizer gives what it gives unsharded, up to rounding:
            norms are added up over the slices, and what needs a whole leaf, as Muon does, gets it.
            The mean, the sum and Adasum send as much as before, and a few numbers for norms. Other
            rules are refused, as are `wire` and groups, since the gather would undo their saving.

            A leaf is split along one dimension that is at least N long. If none divides,
            `state.strategy_state` holds the leaf padded. A step and a checkpoint have it in its own
            shape, so a run may resume with the option changed.
    """
    is_sharded = sharded.require_flag(shard_optimizer)
    require_rule(rule)
    return build(optimizer, sharded.in_slices(rule) if is_sharded else rule, is_sharded=is_sharded)


def build(
    optimizer: optax.GradientTransformation,
    rule: Rule,
    adjust: Adjust | None = None,
    *,
    is_sharded: bool = False,
) -> Strategy:
    shared = base.as_optimizer(optimizer)

    def init(params: PyTree) -> SynchronousState:
        return SynchronousState(shared.init(params), rule.init(params))

    def check(state: SynchronousState, params: PyTree, replicas: int) -> None:
        refusals.require_usable(state, params)
        refusals.require_one_momentum(state.optimizer, rule)

    def update(
        grads: PyTree,
        state: SynchronousState,
        params: PyTree,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
        **extra_args: Any,
    ) -> Update:
        axes = Axes.of(axis_name)
        check(state, grads, axes.size)
        weight = base.check_inputs(grads, params, weight, axes)
        if weight is not None and not sharded.is_linear(rule):  # Those may be in slices already.
            grads = base.zero_unless(weight > 0, grads)
        size = magnitude(grads, is_sharded=is_sharded)
        size = size if weight is None else base.zero_unless(weight > 0, size)
        faulty = polling.is_faulty(jnp.isfinite(size) & base.all_finite(extra_args), weight)
        with jax.named_scope("fnpar/combine"):
            mixed, rule_state = rule.combine(grads, state.rule, axis_name=axis_name, weight=weight)
        # What bounds the replicas' gradients bounds their mean.
        is_mean = sharded.is_plain_mean(rule)
        found = None if is_mean and on_cpu() else magnitude(mixed, is_sharded=is_sharded)
        poll = polling.poll(faulty, weight, axes, size[None], after=found)
        extra_args = _shared_arguments(extra_args, weight, axes)
        with jax.named_scope("fnpar/optimizer"):
            updates, new, outcome = guarded_step(
                functools.partial(shared.update, **extra_args),
                (mixed, state.optimizer, params),
                poll.reports.sum() if is_mean else found,
                lambda is_finite: polling.judge(poll.culprit, poll.active, is_finite, weight),
                adjust and functools.partial(adjust, by=rule_state),
                is_sharded=is_sharded,
            )
        rule_state = base.select(outcome.applied, rule_state, state.rule)
        outcome = outcome._replace(exchange=Exchange(grads, mixed))
        return updates, SynchronousState(new, rule_state), outcome

    def resize(state: SynchronousState, replicas: int) -> SynchronousState:
        return state._replace(rule=rule.resize(state.rule, replicas))

    name = f"synchronous({rule.name})"
    return Strategy(
        name=name,
        init=init,
        update=update,
        resize=resize,
        rule=rule,
        average=Average(init),
        check=check,
        sharded=("optimizer",) * is_sharded,
    )


def _shared_arguments(own: dict[str, Any], weight: jax.Array | None, axes: Axes) -> dict[str, Any]:
    shared = consensus(own, weight, axes)
    for name in ("value_fn", "obj_fn"):
        if callable(own.get(name)):
            shared[name] = _mean_loss(own[name], own, weight, axes)
    if callable(gradient := own.get("grad_fn")):
        shared["grad_fn"] = lambda params, *args: weighted_mean(
            gradient(axes.varying(params), *args), weight, axes
        )
    return shared


def _mean_loss(
    loss: Callable[..., jax.Array], own_args: dict[str, Any], weight: jax.Array | None, axes: Axes
) -> Callable[..., jax.Array]:
    """The mean of the replicas' losses. Its derivative is stated, or each would get its own."""

    @functools.wraps(loss)  # Optax passes the extra arguments that the signature names.
    def shared(params: PyTree, **averaged: Any) -> jax.Array:
        own = functools.partial(loss, **{k: own_args.get(k, x) for k, x in averaged.items()})

        @jax.custom_jvp
        def mean(params: PyTree) -> jax.Array:
            return weighted_mean(own(params), weight, axes)

        @mean.defjvp
        def derivative(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Any, Any]:
            found = jax.value_and_grad(own)(*axes.varying(primals))
            value, grads = weighted_mean(found, weight, axes)
            change = optax.tree.vdot(optax.tree.conj(grads), *tangents)
            return value, change.real.astype(value.dtype)

        return mean(params)

    return shared
