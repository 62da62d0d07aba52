"""How a state divides into the items of a step, and whether a step fits a template."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints.manifest import Leaf, Manifest, Member
from fnpar.step import TrainState, is_state, place

_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Item:
    """The arrays of one Orbax checkpoint within a step."""

    values: list[Any]
    leaves: list[Leaf]
    tree: PyTree  # Only dicts and lists, with each value's position in its place.
    only: str | None = None  # The one field that it holds, if it does not hold all.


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
    return [
        Member(name=name, step=int(s.step), strategy=s.strategy.name, replicas=s.replicas)
        for name, s in members.items()
    ]


def split(state: PyTree, only: str | None = None) -> dict[str, Item]:
    """The parameters, and all other leaves, or those of the field `only`."""
    pairs = zip(jax.tree.leaves_with_path(state), _homes(state, only), strict=True)
    rest = [pair for pair, home in pairs if home == "state"]
    return {
        "params": params_item(jax.tree.map(lambda s: s.params, state, is_leaf=is_state)),
        "state": Item(
            [value for _, value in rest],
            [_leaf("state", path, value, str(i)) for i, (path, value) in enumerate(rest)],
            {str(i): i for i in range(len(rest))},
            only,
        ),
    }


def join(template: PyTree, items: dict[str, list[Any]], only: str | None = None) -> PyTree:
    """The inverse of `split`, for the items' values."""
    values = {name: iter(item) for name, item in items.items()}
    pairs = zip(jax.tree.leaves(template), _homes(template, only), strict=True)
    leaves = [next(values[home]) if home else leaf for leaf, home in pairs]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def params_item(params: PyTree) -> Item:
    """Lays the parameters out as Orbax itself would, so that it reads them with their own keys."""
    pairs = jax.tree.leaves_with_path(params)
    positions = jax.tree.unflatten(jax.tree.structure(params), range(len(pairs)))
    # Orbax names an array by joining its keys with dots, which can give two arrays one name.
    for spell in (_key, lambda key: _key(key).replace("%", "%25").replace(".", "%2E") or "%"):
        names = [".".join(map(spell, path)) if path else "value" for path, _ in pairs]
        if len(set(names)) == len(names) and all(names):
            break
    return Item(
        [value for _, value in pairs],
        [_leaf("params", *pair, name) for pair, name in zip(pairs, names, strict=True)],
        {"value": 0} if isinstance(positions, int) else _plain(positions, spell),
    )


def check_members(saved: Manifest, state: PyTree, *, resize: bool, where: object) -> None:
    members = train_states(state)
    names = [member["name"] for member in saved.members]
    if sorted(names) != sorted(members):
        raise UsageError(
            f"The checkpoint {where} holds {_list_states(names)}, but the state to restore is "
            f"{_list_states(list(members))}. Restore into the same tree, or use another folder."
        )
    for member in saved.members:
        ours, whose = members[member["name"]], member["name"] and f" for state{member['name']}"
        if member["strategy"] != ours.strategy.name:
            raise UsageError(
                f"The checkpoint {where} has the strategy {member['strategy']}{whose}, but this "
                f"run has {ours.strategy.name}. Use the same strategy, or start in another folder "
                "from the parameters alone, with `restore_params`."
            )
        if member["replicas"] != ours.replicas and not resize:
            raise UsageError(
                f"The checkpoint {where} has {member['replicas']} replicas{whose}, but this run "
                f"has {ours.replicas}, which is another computation. Keep "
                f"replicas={member['replicas']}, or pass resize=True to carry the state over."
            )


def match(saved: Manifest, items: dict[str, Item], *, where: object) -> dict[str, list[str]]:
    """The stored array for each value of `items`, or an error that names the first differences."""
    arrays: dict[str, list[str]] = {}
    differences, remedy = [], "Restore into the model that was saved, or use another folder."
    for name, item in items.items():
        stored = (x for x in saved.leaves[name] if not item.only or x["path"][0] == item.only)
        theirs = {tuple(leaf["path"]): leaf for leaf in stored}
        arrays[name] = []
        for ours in item.leaves:
            leaf = theirs.pop(tuple(ours["path"]), None)
            if leaf is None:
                differences.append(f"{ours['name']}: not in the checkpoint, {_type(ours)} here")
            elif _type(leaf) != _type(ours):
                differences.append(f"{ours['name']}: {_type(leaf)} saved, {_type(ours)} here")
            else:
                arrays[name].append(leaf["array"])
        differences += [
            f"{leaf['name']}: {_type(leaf)} saved, none here" for leaf in theirs.values()
        ]
        if name == "params" and not differences:
            remedy = (
                "The parameters do fit: restore with the optimizer and the other state that were "
                "saved, or start in another folder from the parameters, with `restore_params`."
            )
    if not differences:
        return arrays
    if len(differences) > _SHOWN:
        differences[_SHOWN:] = [f"and {len(differences) - _SHOWN} more"]
    listing = "".join(f"\n  {line}" for line in differences)
    raise UsageError(f"The checkpoint {where} does not fit:{listing}\n{remedy}")


def _homes(state: PyTree, only: str | None) -> list[str | None]:
    """The item that holds each leaf, if any does."""
    fields = (
        _key(path[0])
        for member in train_states(state).values()
        for path, _ in jax.tree.leaves_with_path(member)
    )
    return ["params" if f == "params" else "state" if only in (None, f) else None for f in fields]


def _leaf(root: str, path: Sequence[Any], value: Any, array: str) -> Leaf:
    name = root + jax.tree_util.keystr(tuple(path))
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        raise UsageError(
            f"{name} is a {type(value).__name__}; every leaf must be an array or a "
            "jax.ShapeDtypeStruct."
        )
    keys = [_key(key) for key in path]
    return Leaf(name=name, path=keys, shape=list(value.shape), dtype=str(value.dtype), array=array)


def _key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _plain(node: PyTree, spell: Callable[[Any], str]) -> PyTree:
    if node is None or isinstance(node, int):
        return node
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return [_plain(child, spell) for _, child in children]
    return {spell(key): _plain(child, spell) for (key,), child in children}


def _type(leaf: Leaf) -> str:
    return f"{leaf['dtype']}{leaf['shape']}"


def _list_states(names: list[str]) -> str:
    return "one TrainState" if names == [""] else f"TrainStates at {', '.join(names)}"
