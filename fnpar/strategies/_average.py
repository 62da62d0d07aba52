"""The weights at which a schedule-free optimizer is evaluated: an average of its iterates `z`."""

from __future__ import annotations

import dataclasses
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
        return bool(_schedule_free(state))

    def params(self, state: PyTree, params: PyTree) -> PyTree:
        """The evaluation weights that belong to the training weights `params`."""
        seen, transpose = jax.vjp(self._iterates, params)
        (shift,) = transpose(list(map(_shift, _schedule_free(state), seen)))
        return jax.tree.map(lambda y, dy: y + dy.conj(), params, shift)

    def restart(self, state: PyTree, params: PyTree) -> PyTree:
        """The state in which `params` are both the training and the evaluation weights."""
        iterates = iter(self._iterates(params))

        def one(node: Any) -> Any:
            if not _is_schedule_free(node):
                return node
            z = jax.tree.map(
                lambda z, y: jnp.zeros_like(z) + y.astype(z.dtype), node.z, next(iterates)
            )
            return node._replace(z=z)

        return jax.tree.map(one, state, is_leaf=_is_schedule_free)

    def _iterates(self, params: PyTree) -> list[PyTree]:
        return [node.z for node in _schedule_free(self.init(params))]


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


def _is_schedule_free(node: Any) -> bool:
    return isinstance(node, ScheduleFreeState)


def _schedule_free(state: PyTree) -> list[Any]:
    return list(filter(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free)))
