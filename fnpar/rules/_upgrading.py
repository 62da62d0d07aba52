"""The migration of compressors' states from format 1 of a checkpoint.

That has residuals flat or as matrices, and each owner's columns in one run.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PyTree
from fnpar.rules._stages import Residuals
from fnpar.rules._two_level import Levels


def upgraded(stored: PyTree, like: PyTree, grid: tuple[int, int, int] = (1, -1, 1)) -> PyTree:
    """A strategy's state of format 1 in the shapes of `like`. Both have their replica axis.

    If that axis is laid out as `grid`, those along the middle have run a rule together.
    """

    def one(node: Any, like: Any) -> Any:
        if isinstance(node, Levels):
            within = upgraded(node.within, like.within, (-1, node.size, 1))
            return Levels(within, upgraded(node.across, like.across, (1, -1, node.size)), node.size)
        if not isinstance(node, Residuals):
            return node.reshape(like.shape)
        sender, owner, columns = node.sender.value, node.owner.value, like.columns

        def dealt_anew(rooms: jax.Array) -> jax.Array:
            stripes = rooms[:, :, : -(-sender.shape[2] // len(rooms))].swapaxes(0, 1)
            if len(rooms) == 1:  # A lone replica owns nothing.
                return jnp.zeros((1, *columns.room), rooms.dtype)
            whole = stripes.reshape(len(stripes), -1)[:, : sender.shape[2]]
            return columns.dealt(whole.reshape(columns.part.shape), len(rooms))

        owner = jax.vmap(jax.vmap(dealt_anew, 1, 1))(owner.reshape(*grid, *owner.shape[1:]))
        return Residuals.of(
            sender.reshape(like.sender.value.shape), owner.reshape(like.owner.value.shape), columns
        )

    return jax.tree.map(one, stored, like, is_leaf=lambda x: isinstance(x, Levels | Residuals))
