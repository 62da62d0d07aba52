"""How a state divides into the items of a step."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree, is_per_replica
from fnpar.checkpoints.manifest import Leaf, Member
from fnpar.sparse import is_stored, is_table
from fnpar.step import TrainState, is_state, place, require_in_range

TABLES = "tables"
"""The item that holds the rows of sparse tables, if there are any."""


@dataclasses.dataclass(frozen=True)
class Item:
    """The arrays of one folder within a step."""

    values: list[Any]
    leaves: list[Leaf]
    tree: PyTree  # Only dicts and lists, with each value's position in its place.
    fields: list[str]  # The field of a `TrainState` that each value is in.
    only: Sequence[str] = ()  # The fields that it holds, if it does not hold all.


def train_states(state: PyTree) -> dict[str, TrainState]:
    """The `TrainState`s of a tree, by their paths."""
    found = {
        jax.tree_util.keystr(path): node
        for path, node in jax.tree.leaves_with_path(state, is_leaf=is_state)
    }
    for name, node in found.items() or [("", state)]:
        if not is_state(node):
            raise UsageError(
                f"A checkpoint holds a TrainState or a pytree of them, but state{name} is a "
                f"{type(node).__name__}. Put other arrays in a TrainState's `extras`, and JSON in "
                "`extra`; to load parameters alone, use `restore_params`."
            )
    return found


def on_mesh(state: PyTree) -> PyTree:
    """Puts on the mesh what `state.replace` was given from the host, as the next step would."""

    def move(leaf: Any, sharding: Any) -> Any:
        spans_mesh = getattr(getattr(leaf, "sharding", None), "mesh", None) is not None
        return leaf if spans_mesh else place(leaf, sharding)

    return jax.tree.map(
        lambda member: jax.tree.map(move, member, member.layout.shardings(member)),
        state,
        is_leaf=is_state,
    )


def live_arrays(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not x.is_deleted()]


def delete(values: list[jax.Array]) -> None:
    for value in values:
        if not value.is_deleted():  # It may be listed twice.
            value.delete()


def describe(state: PyTree) -> list[Member]:
    members = train_states(state)
    for leaf in jax.tree.leaves(state):
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise UsageError(
                "This state has shapes but no values. Save a state from `TrainState.create` or "
                "from a step, and do so outside the step."
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise UsageError(
                "This state was donated to a step, and its arrays are gone. Save the state that "
                "the step returned."
            )
    require_in_range(state)
    return [
        Member(name=name, step=int(s.step), strategy=s.strategy.name, replicas=s.replicas)
        for name, s in members.items()
    ]


def split(state: PyTree, only: Sequence[str] = ()) -> dict[str, Item]:
    """The parameters, the tables' rows, and all other leaves, or those of the fields `only`."""
    pairs, paths = jax.tree.leaves_with_path(state), _paths(state)
    rest = [i for i, path in enumerate(paths) if home(path, only) == "state"]
    rows = [i for i, path in enumerate(paths) if home(path, only) == TABLES]

    def other_fields(member: Any) -> dict[str, PyTree]:
        children = jax.tree.leaves_with_path(member, is_leaf=lambda child: child is not member)
        named = {_key(key): child for (key,), child in children if child is not None}
        if not named["tables"]:
            del named["tables"]
        return {field: child for field, child in named.items() if home([field], only) == "state"}

    positions = {old: new for new, old in enumerate(rest)}
    numbered = jax.tree.unflatten(jax.tree.structure(state), map(positions.get, range(len(pairs))))
    numbered = jax.tree.map(other_fields, numbered, is_leaf=is_state)
    own_shapes = jax.tree.map(lambda s: s.layout.unpadded_shapes(s), state, is_leaf=is_state)
    items = {
        "params": params_item(jax.tree.map(lambda s: s.params, state, is_leaf=is_state)),
        "state": _item(
            "state", [pairs[i] for i in rest], numbered, [paths[i][0] for i in rest], only
        ),
    }
    shapes = [x.shape for x in jax.tree.leaves(own_shapes)]
    for leaf, i in zip(items["state"].leaves, rest, strict=True):
        leaf["shape"] = list(shapes[i])  # A sharded optimizer's padding depends on the devices.
    return items | ({TABLES: _tables_item(state, [pairs[i] for i in rows], only)} if rows else {})


def _tables_item(state: PyTree, pairs: list[Any], only: Sequence[str]) -> Item:
    """Its leaves have the table's size for their length, since padding depends on the devices."""
    tables = {path: x for path, x in jax.tree.leaves_with_path(state, is_table) if is_table(x)}
    leaves = []
    for number, (path, value) in enumerate(pairs):
        end = next(i for i in range(len(path)) if path[:i] in tables)
        is_slots = _key(path[end + 1]) not in ("values", "optimizer")
        leaf = _leaf("state", path, value, str(number))
        leaf["shape"] = [tables[path[:end]].table.size, *(() if is_slots else value.shape[1:])]
        leaves.append(leaf)
    return Item([value for _, value in pairs], leaves, None, [TABLES] * len(pairs), only)


def join(template: PyTree, items: dict[str, list[Any]], only: Sequence[str] = ()) -> PyTree:
    """The inverse of `split`, for the items' values."""
    values = {name: iter(item) for name, item in items.items()}
    homes = (home(path, only) for path in _paths(template))
    pairs = zip(jax.tree.leaves(template), homes, strict=True)
    leaves = [next(values[home]) if home else leaf for leaf, home in pairs]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def params_item(params: PyTree) -> Item:
    pairs = jax.tree.leaves_with_path(params)
    numbered = jax.tree.unflatten(jax.tree.structure(params), range(len(pairs)))
    return _item("params", pairs, numbered, ["params"] * len(pairs))


def model_digest(members: list[Member], params: Item) -> str:
    """What two states of one run have in common, whatever their steps and replicas."""
    outline = [(member["name"], member["strategy"]) for member in members], params.leaves
    return hashlib.sha256(json.dumps(outline).encode()).hexdigest()[:16]


def _item(
    root: str, pairs: list[Any], numbered: PyTree, fields: list[str], only: Sequence[str] = ()
) -> Item:
    """Lays the values out as Orbax itself would, so that it reads them under their own keys."""
    # Orbax names an array by joining its keys with dots, which can give two arrays one name.
    for spell in (_key, lambda key: _key(key).replace("%", "%25").replace(".", "%2E") or "%"):
        tree = _plain(numbered, spell)
        tree = {"value": tree} if isinstance(tree, int) else tree
        names = {i: ".".join(keys_of(path)) for path, i in jax.tree.leaves_with_path(tree)}
        if len(set(names.values())) == len(pairs) and all(names.values()):
            break
    leaves = [_leaf(root, path, value, names[i]) for i, (path, value) in enumerate(pairs)]
    return Item([value for _, value in pairs], leaves, tree, fields, only)


def _paths(state: PyTree) -> list[tuple[str, ...]]:
    """The first keys of each leaf within its `TrainState`."""
    pairs = (x for one in train_states(state).values() for x in jax.tree.leaves_with_path(one))
    return [keys_of(path[:4]) for path, _ in pairs]


def home(path: Sequence[str], only: Sequence[str]) -> str | None:
    """The item that holds a leaf of a `TrainState`, if any does. `only` leaves out optimizers."""
    if path[0] == "params":
        return "params"
    is_rows = path[0] == "tables" and "stored" in path[2:3]
    if only and (path[0] not in only or (is_rows and path[3] in ("optimizer", "seen"))):
        return None
    return TABLES if is_rows else "state"


def _leaf(root: str, path: Sequence[Any], value: Any, array: str) -> Leaf:
    name = root + jax.tree_util.keystr(tuple(path))
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        raise UsageError(
            f"{name} is a {type(value).__name__}; every leaf must be an array or a "
            "jax.ShapeDtypeStruct."
        )
    keys = list(keys_of(path))
    return Leaf(name=name, path=keys, shape=list(value.shape), dtype=str(value.dtype), array=array)


def keys_of(path: Sequence[Any]) -> tuple[str, ...]:
    """A leaf's path, whichever types of container hold it."""
    return tuple(map(_key, path))


def _key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _plain(node: PyTree, spell: Callable[[Any], str]) -> PyTree:
    if node is None or isinstance(node, int):
        return node
    if is_stored(node):
        return None
    if is_per_replica(node):  # It shows as a leading axis.
        return _plain(node.value, spell)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return [_plain(child, spell) for _, child in children]
    return {spell(key): _plain(child, spell) for (key,), child in children}
