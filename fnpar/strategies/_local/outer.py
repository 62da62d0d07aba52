"""DiLoCo's outer optimizer, whose rate suits the number of replicas."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnpar._trees import PyTree
from fnpar.strategies._local.state import LocalState

# Charles et al., arXiv:2503.09799, for models from 335M parameters.
_REPLICAS, _RATES = (1, 2, 4, 8), (0.4, 0.6, 0.6, 0.8)
_FIXED_RATE = 0.7


class ByReplicas(NamedTuple):
    """Tells a run with these rates from one in a checkpoint of format 1, which keeps its own."""

    mark: jax.Array


def diloco_outer(replicas: int) -> optax.GradientTransformation:
    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        rate = float(np.interp(replicas, _REPLICAS, _RATES))
        rate = rate if isinstance(state, ByReplicas) else _FIXED_RATE
        return optax.tree.scale(-rate, updates), state

    scale = optax.GradientTransformation(lambda _: ByReplicas(jnp.bool_(True)), update)
    return optax.chain(optax.trace(0.9, nesterov=True), scale)


def at_fixed_rate(state: PyTree) -> PyTree:
    """Any strategy's state as it would be in a run of DiLoCo that began at the fixed rate."""
    match state:
        case LocalState(outer=(momentum, ByReplicas())):
            return state._replace(outer=(momentum, optax.EmptyState()))
    return state
