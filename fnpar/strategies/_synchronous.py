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


class SynchronousState(NamedTuple):
    optimizer: PyTree
    rule: PyTree


def synchronous(optimizer: optax.GradientTransformation, rule: Rule) -> Strategy:
    """Combines the replicas' gradients by `rule`, and gives the result to one shared optimizer.

    Extra arguments for the optimizer are averaged first, or its copies would drift apart. A loss
    given as `value_fn` or `obj_fn`, for a line search or Sophia, becomes the mean of all replicas'.

    >>> import optax, fnpar
    >>> fnpar.strategies.synchronous(optax.sgd(0.1), fnpar.rules.adasum())
    <Strategy synchronous(adasum)>
    """
    shared = base.as_optimizer(optimizer)
    require_rule(rule)

    def init(params: PyTree) -> SynchronousState:
        return SynchronousState(shared.init(params), rule.init(params))

    def check(state: SynchronousState, params: PyTree, replicas: int) -> None:
        refusals.require_usable(state, params)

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
        culprit, active = base.poll(base.is_faulty((grads, extra_args), weight), weight, axes)
        if weight is not None:
            grads = base.zero_unless(weight > 0, grads)
        with jax.named_scope("fnpar/combine"):
            mixed, rule_state = rule.combine(grads, state.rule, axis_name=axis_name, weight=weight)
        outcome = base.judge(culprit, active, base.as_moments_see(mixed, state.optimizer), weight)
        outcome = outcome._replace(exchange=Exchange(grads, mixed))
        losses = {
            name: _mean_loss(extra_args[name], extra_args, weight, axes)
            for name in ("value_fn", "obj_fn")
            if callable(extra_args.get(name))
        }
        extra_args = base.consensus(extra_args, weight, axes) | losses

        @jax.jit  # So that the optimizer is traced once.
        def step(grads: PyTree, old: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            updates, new = shared.update(grads, old, params, **extra_args)
            return updates, base.select(True, new, old)

        def skip(grads: PyTree, old: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            shapes, _ = jax.eval_shape(step, grads, old, params)
            return jax.tree.map(lambda x, like: jnp.zeros_like(x, like.dtype), grads, shapes), old

        # A branch updates the optimizer's state in place, where choosing afterwards would copy it.
        with jax.named_scope("fnpar/optimizer"):
            updates, new = lax.cond(outcome.applied, step, skip, mixed, state.optimizer, params)
        rule_state = base.select(outcome.applied, rule_state, state.rule)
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


def _mean_loss(
    loss: Callable[..., jax.Array], own_args: dict[str, Any], weight: jax.Array | None, axes: Axes
) -> Callable[..., jax.Array]:
    """The mean of the replicas' losses. Its derivative is stated, or each would get its own."""

    @functools.wraps(loss)  # Optax passes the extra arguments that the signature names.
    def shared(params: PyTree, **averaged: Any) -> jax.Array:
        own = functools.partial(loss, **{k: own_args.get(k, x) for k, x in averaged.items()})

        @jax.custom_jvp
        def mean(params: PyTree) -> jax.Array:
            return base.consensus(own(params), weight, axes)

        @mean.defjvp
        def derivative(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Any, Any]:
            found = jax.value_and_grad(own)(*axes.varying(primals))
            value, grads = base.consensus(found, weight, axes)
            change = optax.tree.vdot(optax.tree.conj(grads), *tangents)
            return value, change.real.astype(value.dtype)

        return mean(params)

    return shared
