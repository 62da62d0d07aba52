"""Sparse tables among an export's weights, with only what a lookup needs.

A program cannot raise an error, and reads NaN for a row number out of range. So an export with
such tables has a second one, which finds that number: the forward pass with only its checks left.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.interpreters import partial_eval

from fnpar import sparse
from fnpar._trees import PyTree
from fnpar.exporting.lowering import Forward


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Served:
    weights: dict[str, Any]
    table: sparse.Table = dataclasses.field(metadata={"static": True})
    number: int = dataclasses.field(default=0, metadata={"static": True})
    """Among the tables that are checked, from 1."""

    def lookup(self, ids: PyTree) -> PyTree:
        if self.number:
            note = sparse.stray_among(ids, self.table)
            checkify.check(note[0] == 0, "{}", note.at[0].multiply(self.number))
        return self.table.lookup(self.weights, ids)


def served(weights: PyTree) -> PyTree:
    """`weights`, whose tables have lost their optimizer's state and look ids up on one device."""
    return jax.tree.map(
        lambda x: _Served(x.weights, x.table) if sparse.is_table(x) else x,
        weights,
        is_leaf=sparse.is_table,
    )


def of_row_numbers(weights: PyTree) -> list[dict[str, Any]]:
    """The "name" and "rows" of each table whose ids can be out of range."""
    tables = filter(sparse.is_table, jax.tree.leaves(weights, is_leaf=sparse.is_table))
    return [{"name": x.name, "rows": x.table.rows} for x in tables if x.table.rows]


def checking(forward: Forward) -> Forward:
    """For served weights: a table's number, or else 0, and the halves of an id that it lacks."""

    def check(weights: PyTree, inputs: PyTree) -> jax.Array:
        nodes, structure = jax.tree.flatten(weights, is_leaf=lambda x: isinstance(x, _Served))
        places = (i for i, x in enumerate(nodes) if isinstance(x, _Served) and x.table.rows)
        for number, place in enumerate(places, 1):
            nodes[place] = dataclasses.replace(nodes[place], number=number)
        traced = jax.make_jaxpr(lambda: forward(jax.tree.unflatten(structure, nodes), inputs))()
        # Of the rest, `checkify` would refuse some, such as a loop under `vmap`.
        checks, _ = partial_eval.dce_jaxpr(traced.jaxpr, [False] * len(traced.out_avals))
        error, _ = checkify.checkify(lambda: jax.core.eval_jaxpr(checks, traced.consts))()
        notes = [x.reshape(-1, 3) for x in jax.tree.leaves(error) if x.dtype == jnp.uint32]
        return sparse.highest(jnp.concatenate([jnp.zeros((1, 3), jnp.uint32), *notes]))

    return check
