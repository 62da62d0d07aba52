"""The sparse tables of a warm start, from a checkpoint of fnpar's."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnpar._errors import UsageError
from fnpar.checkpoints import arrays, contents, differences, manifest
from fnpar.checkpoints.warm.source import Source
from fnpar.sparse import TableState, is_stored
from fnpar.step import TrainState, place

Later = Callable[[int | None, bool], TableState]
"""Takes the step to start at, and whether to delete the arrays that it replaces first."""


def find(source: Source, state: TrainState, name: str, *, optimizer: bool) -> Later:
    """Checks that the checkpoint has a sound table of that name and form, and loads no rows."""
    folder = source.folder
    source.verify(contents.TABLES)
    saved = manifest.Manifest.read(folder, any_name=True) if manifest.looks_ours(folder) else None
    leaves = saved.leaves.get(contents.TABLES, []) if saved else []
    start = next((x["path"][:-2] for x in leaves if x["path"][-3:] == _values(name)), None)
    if not saved or start is None or sum(x["path"][-3:] == _values(name) for x in leaves) > 1:
        raise UsageError(
            f"The checkpoint {folder} does not have exactly one table named {name!r}. Leave it out "
            "with tables=[the names to read], or give its values as Table(init=array)."
        )
    table = state.tables[name]
    wanted = table.stored if optimizer else dataclasses.replace(table.stored, optimizer={})
    lone = dataclasses.replace(state, tables={name: dataclasses.replace(table, stored=wanted)})
    theirs = [
        leaf | {"path": leaf["path"][len(start) - 2 :]}
        for leaf in leaves
        if leaf["path"][: len(start)] == start
        and (optimizer or leaf["path"][len(start) + 1] != "optimizer")
    ]
    item = {contents.TABLES: contents.split(lone)[contents.TABLES]}
    outline: Any = {contents.TABLES: theirs}
    found = differences.match(dataclasses.replace(saved, leaves=outline), item, where=folder)
    files = arrays.find_pieces(folder, saved.files)
    updates = int(source.read([(("state", *start, "updates"), np.int64(0))])[0])

    def read(step: int | None, donate: bool) -> TableState:
        templates, structure = jax.tree.flatten(wanted)
        if donate:
            contents.delete(templates)
        pairs = zip(found[contents.TABLES], templates, strict=True)
        stored = jax.tree.unflatten(structure, [files[x].read(like) for x, like in pairs])
        new = at_step(table, updates if optimizer else step or 0)
        if not optimizer:
            stored = dataclasses.replace(stored, optimizer=table.stored.optimizer)
            if stored.seen is not None:  # Scores keep their ages.
                stored = dataclasses.replace(
                    stored, seen=_shifted(stored.seen, (step or 0) - updates)
                )
        return dataclasses.replace(new, stored=stored)

    return read


def at_step(table: TableState, step: int | None) -> TableState:
    """With its schedule there, and with copies of all but its rows."""

    def copied(node: Any) -> Any:
        if is_stored(node):
            return node
        is_count = node is table.updates and step is not None
        return place(np.array(step if is_count else node, node.dtype), node.sharding)

    return jax.tree.map(copied, table, is_leaf=is_stored)


def _values(name: str) -> list[str]:
    return [name, "stored", "values"]


@functools.partial(jax.jit, donate_argnums=0)
def _shifted(seen: jax.Array, by: int) -> jax.Array:
    return seen + by
