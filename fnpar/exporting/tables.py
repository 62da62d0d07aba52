"""Sparse tables among an export's weights, with only what a lookup needs."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from fnpar._trees import PyTree
from fnpar.sparse import Table, is_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Served:
    weights: dict[str, Any]
    table: Table = dataclasses.field(metadata={"static": True})

    def lookup(self, ids: PyTree) -> PyTree:
        return self.table.lookup(self.weights, ids)


def served(weights: PyTree) -> PyTree:
    """`weights`, whose tables have lost their optimizer's state and look ids up on one device."""
    return jax.tree.map(
        lambda x: _Served(x.weights, x.table) if is_table(x) else x, weights, is_leaf=is_table
    )
