"""The shape that combines gradients and then steps one shared optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar._trees import PyTree
from fnpar.collectives import Axes, AxisName
from fnpar.rules import Rule, require_rule
from fnpar.strategies import _base as base
from fnpar.strategies import _refusals as refusals
from fnpar.strategies._average import Average
from fnpar.strategies._base import Exchange, Strategy, Update
from fnpar.strategies._finite import stays_finite
from fnpar.strategies._probes import TracedStep


class SynchronousState(NamedTuple):
    optimizer: PyTree
    rule: PyTree


Adjust = Callable[[TracedStep, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""`(step, updates, optimizer's state, rule's state)` gives the updates and state that count."""


def synchronous(optimizer: optax.GradientTransformation, rule: Rule) -> Strategy:
    """Combines the replicas' gradients by `rule`, and gives the result to one shared optimizer.

    Extra arguments for the optimizer are averaged first, or its copies would drift apart. A
    `value_fn`, `obj_fn` or `grad_fn`, for a line search, Sophia or SAM, becomes the replicas' mean.

    >>> import optax, fnpar
    >>> fnpar.strategies.synchronous(optax.sgd(0.1), fnpar.rules.adasum())
    <Strategy synchronous(adasum)>
    """
    return build(optimizer, rule, lambda step, updates, state, _: (updates, state))


def build(optimizer: optax.GradientTransformation, rule: Rule, adjust: Adjust) -> Strategy:
    shared = base.as_optimizer(optimizer)
    require_rule(rule)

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
        # The exchange does not wait for the verdict, which needs the whole backward pass.
        faulty = base.is_faulty(base.all_finite((grads, extra_args)), weight)
        culprit, active, _ = base.poll(faulty, weight, axes)
        if weight is not None:
            grads = base.zero_unless(weight > 0, grads)
        with jax.named_scope("fnpar/combine"):
            mixed, rule_state = rule.combine(grads, state.rule, axis_name=axis_name, weight=weight)
        extra_args = _shared_arguments(extra_args, weight, axes)

        def plain(grads: PyTree, old: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            updates, new = shared.update(grads, old, params, **extra_args)
            return updates, base.same_on_shards(base.select(True, new, old), old)

        def step() -> tuple[PyTree, PyTree]:
            updates, new = traced.run(mixed, state.optimizer, params)
            return adjust(traced, updates, new, rule_state)

        def skip() -> tuple[PyTree, PyTree]:
            return jax.tree.map(jnp.zeros_like, tried[0]), state.optimizer

        with jax.named_scope("fnpar/optimizer"):
            traced = TracedStep(plain, mixed, state.optimizer, params)
            tried = step()
            is_finite = stays_finite(mixed, tried[0], state.optimizer, tried[1])
            outcome = base.judge(culprit, active, is_finite, weight)
            if traced.is_cheap:  # The try is then never stored, and the branch works in place.
                updates, new = lax.cond(outcome.applied, step, skip)
            else:
                updates, new = base.select(outcome.applied, tried, skip())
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
    )


def _shared_arguments(own: dict[str, Any], weight: jax.Array | None, axes: Axes) -> dict[str, Any]:
    shared = base.consensus(own, weight, axes)
    for name in ("value_fn", "obj_fn"):
        if callable(own.get(name)):
            shared[name] = _mean_loss(own[name], own, weight, axes)
    if callable(gradient := own.get("grad_fn")):
        shared["grad_fn"] = lambda params, *args: base.weighted_mean(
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
            return base.weighted_mean(own(params), weight, axes)

        @mean.defjvp
        def derivative(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Any, Any]:
            found = jax.value_and_grad(own)(*axes.varying(primals))
            value, grads = base.weighted_mean(found, weight, axes)
            change = optax.tree.vdot(optax.tree.conj(grads), *tangents)
            return value, change.real.astype(value.dtype)

        return mean(params)

    return shared
