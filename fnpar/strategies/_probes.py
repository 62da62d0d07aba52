"""What can be told about any transformation, a user's too, by tracing it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from fnpar._trees import PyTree

_COMPARISONS = {"lt", "le", "gt", "ge", "max", "min", "clamp"}
_FAR = 1024.0


def keeps_values(function: Callable[[PyTree], PyTree], params: PyTree) -> bool:
    """Whether the result may hold the values of the parameters, and not only their shapes."""
    jaxpr = jax.make_jaxpr(function)(params).jaxpr
    return not _following_inputs(jaxpr).isdisjoint(map(id, jaxpr.outvars))


def within_bounds(optimizer: Any, updates: PyTree, params: PyTree) -> PyTree:
    """`updates`, cut short at zero wherever `optimizer` keeps the parameters nonnegative.

    Such a constraint has no state to know it by. It shows in a step from far below zero.
    """
    if isinstance(owner := getattr(optimizer.init, "__self__", None), optax.MultiSteps):
        return within_bounds(owner.inner_opt, updates, params)  # Its own first step is empty.

    def after_step(start: PyTree) -> PyTree:
        grads = optax.tree.full_like(start, 0.7)
        for extra_args in ({}, {"value": jnp.float32(1)}):
            with contextlib.suppress(Exception):  # Without its arguments, it may fail in any way.
                moved, _ = optimizer.update(grads, optimizer.init(start), start, **extra_args)
                return optax.apply_updates(start, moved)
        return start

    if params is None or not _compares_inputs(jax.make_jaxpr(after_step)(params).jaxpr):
        return updates

    def cut(update: jax.Array, param: jax.Array, below: jax.Array, above: jax.Array) -> jax.Array:
        crosses = (below == 0) & (above != 0) & (param + update < 0)
        return jnp.where(crosses, -param.astype(update.dtype), update)

    ends = (after_step(optax.tree.full_like(params, x)) for x in (-_FAR, _FAR))
    return jax.tree.map(cut, updates, params, *ends)


def _following_inputs(jaxpr: core.Jaxpr) -> set[int]:
    """The ids of the variables that are computed from the inputs, except by way of a norm."""
    found = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if ranks := [_rank(x) for x in equation.invars if id(x) in found]:
            found.update(id(x) for x in equation.outvars if _rank(x) or 0 in ranks)
    return found


def _rank(variable: Any) -> int:
    return len(getattr(variable.aval, "shape", ()))


def _compares_inputs(jaxpr: core.Jaxpr) -> bool:
    found = _following_inputs(jaxpr)
    return any(_compares(e) for e in jaxpr.eqns if not found.isdisjoint(map(id, e.invars)))


def _compares(equation: core.JaxprEqn) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return equation.primitive.name in _COMPARISONS or any(map(_compares, inner))
