"""A state's sparse tables: their part in an update, and their row numbers out of range."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar import collectives, sparse
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import STEP_AXES
from fnpar.rules import ratio
from fnpar.step.layout import place
from fnpar.step.programs import strays_so_far
from fnpar.step.state.fields import Fields

Changes = dict[str, sparse.Change]


def require_tables(state: Fields, given: Any) -> None:
    if given is None and state.tables:
        name = next(iter(state.tables))
        raise UsageError(
            f"The state has the table {name!r}, which would not be trained. Give apply_gradients "
            f"tables={{{name!r}: (ids, gradients of their rows)}}, or tables={{}} to leave it."
        )
    if given is not None and not (
        isinstance(given, Mapping) and given.keys() <= state.tables.keys()
    ):
        found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise UsageError(
            f"tables= must be a dict with some of the state's tables, {list(state.tables)}, but "
            f"has {found}. Tables are given to TrainState.create."
        )


def proposed(
    state: Fields, given: Mapping[str, Any], grads: PyTree, weight: Any
) -> tuple[Changes, PyTree, Any]:
    """This replica's changes, dense gradients and weight: with a NaN if a change is unusable.

    So any strategy skips the update as it would for a dense gradient, and names the replica.
    """
    changes = {name: sparse.change(state.tables[name], x) for name, x in given.items()}
    leaves, structure = flatten(grads)
    if changes and (sizes := [(jnp.size(x), i) for i, x in enumerate(leaves) if jnp.size(x)]):
        i = min(sizes)[1]
        leaves[i] = jnp.where(_are_sound(changes), leaves[i], jnp.nan)
    elif changes:
        weight = jnp.asarray(1 if weight is None else weight, jnp.float32)
        weight = jnp.where(_are_sound(changes) | (weight == 0), weight, jnp.nan)
    return changes, structure.unflatten(leaves), weight


def stepped(
    state: Fields, changes: Changes, kept: Any, weight: jax.Array, has_received: Any
) -> dict[str, sparse.TableState]:
    """Rows exist once, so at every step they get the mean over the replicas whose step counts.

    What a replica of weight 0 `has_received` from the others' losses is weighted already.
    """
    if not changes:
        return state.tables
    weight = jnp.where(kept & _are_sound(changes), weight, 0)
    total = collectives.sum(weight, STEP_AXES)
    share = ratio(jnp.where(has_received & _are_sound(changes), 1, weight), total)
    return state.tables | {
        name: sparse.stepped(state.tables[name], change, share, total > 0)
        for name, change in changes.items()
    }


def _are_sound(changes: Changes) -> jax.Array:
    return jnp.stack([change.is_sound for change in changes.values()]).all()


def with_row_numbers(tree: PyTree) -> list[sparse.TableState]:
    """The tables in a tree whose ids can be out of range."""
    nodes = jax.tree.leaves(tree, is_leaf=sparse.is_table)
    return [node for node in nodes if sparse.is_table(node) and node.stray is not None]


def noting_strays(tree: PyTree) -> PyTree:
    """At the end of a step: its tables keep note of any replica's row number out of range."""
    if not (tables := with_row_numbers(tree)):
        return tree
    notes = collectives.all_gather(strays_so_far(tables), STEP_AXES)
    before = jnp.stack([table.stray for table in tables])
    return _with_strays(tree, sparse.highest(jnp.concatenate([notes, before[None]])))


def require_in_range(tree: PyTree) -> None:
    """Raises if a step has noted a row number out of range in these states."""
    tables = with_row_numbers(tree)
    try:
        for table in tables:
            sparse.require_in_range(table, table.stray)
    except sparse.OutOfRange as error:
        blank = [place(np.zeros(3, np.uint32), table.stray.sharding) for table in tables]
        error.state = _with_strays(tree, blank)
        raise


def _with_strays(tree: PyTree, notes: Any) -> PyTree:
    rest = iter(notes)

    def noted(node: Any) -> Any:
        return dataclasses.replace(node, stray=next(rest)) if with_row_numbers(node) else node

    return jax.tree.map(noted, tree, is_leaf=sparse.is_table)
