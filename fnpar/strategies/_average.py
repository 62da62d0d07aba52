"""The weights at which a schedule-free optimizer is evaluated: an average of its iterates `z`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from optax.contrib import ScheduleFreeState

from fnpar._trees import PyTree
from fnpar.rules import ratio


@dataclasses.dataclass(frozen=True)
class Average:
    """Works on a strategy's state outside a step, where `PerReplica` leaves have a replica axis.

    Wrappers mask, flatten or split the parameters before an optimizer sees them. `init` does the
    same on its way to `z`, so its transpose leads back.
    """

    init: Callable[[PyTree], PyTree]

    def is_kept(self, state: PyTree) -> bool:
        return has_iterates(state)

    def params(self, state: PyTree, params: PyTree) -> PyTree:
        """The evaluation weights that belong to the training weights `params`."""
        seen, transpose = jax.vjp(self._iterates, params)
        (shift,) = transpose(list(map(_shift, _schedule_free(state), seen)))
        return jax.tree.map(lambda y, dy: y + dy.conj(), params, shift)

    def restart(self, state: PyTree, params: PyTree, changed: PyTree = True) -> PyTree:
        """The state in which `params` are both the training and the evaluation weights.

        `changed` is a prefix of `params` whose booleans say which leaves this is to hold for.
        """
        marks = jax.tree.map(_marked, params, jax.tree.broadcast(changed, params))
        iterates = zip(self._iterates(params), self._iterates(marks), strict=True)

        def restarted(z: jax.Array, y: jax.Array, mark: jax.Array) -> jax.Array:
            return jnp.where(mark != 0, y.astype(z.dtype), z)

        return map_iterates(lambda z: jax.tree.map(restarted, z, *next(iterates)), state)

    def _iterates(self, params: PyTree) -> list[PyTree]:
        return [node.z for node in _schedule_free(self.init(params))]


def has_iterates(state: PyTree) -> bool:
    return bool(_schedule_free(state))


def map_iterates(function: Callable[..., PyTree], state: PyTree, *others: PyTree) -> PyTree:
    """Applies `function` to each `z` in an optimizer's state, and in other such states."""

    def one(node: Any, *others: Any) -> Any:
        if not _is_schedule_free(node):
            return node
        return node._replace(z=function(node.z, *(other.z for other in others)))

    return jax.tree.map(one, state, *others, is_leaf=_is_schedule_free)


def lengthened_iterates(old: PyTree, new: PyTree, gain: jax.Array) -> PyTree:
    """The state `new` for a step that is `gain` times as long, or its average would take that."""

    def one(new: jax.Array, old: jax.Array) -> jax.Array:
        return (new + (gain - 1) * (new - old)).astype(new.dtype)

    return map_iterates(functools.partial(jax.tree.map, one), new, old)


def _shift(state: Any, training: PyTree) -> PyTree:
    """From the training weights to the average, conjugated as a cotangent is.

    A replica counts as much as it has stepped, so one that never had examples is left out.
    """
    b1, steps = (x.real.astype(jnp.float32) for x in (state.b1, state.weight_sum))
    factors = (1 - b1) / b1 * ratio(steps, steps.sum())

    def one(y: jax.Array, z: jax.Array) -> jax.Array:
        parts = factors.reshape(factors.shape + (1,) * y.ndim) * (y - z)
        return parts.sum(tuple(range(factors.ndim))).conj().astype(y.dtype)

    return jax.tree.map(one, training, state.z)


def _marked(x: jax.Array, mark: bool) -> jax.Array:
    """A wrapper may keep the two parts of a complex number apart."""
    return jnp.full_like(x, mark * (1 + 1j if jnp.iscomplexobj(x) else 1))


def _is_schedule_free(node: Any) -> bool:
    return isinstance(node, ScheduleFreeState)


def _schedule_free(state: PyTree) -> list[Any]:
    return list(filter(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free)))
