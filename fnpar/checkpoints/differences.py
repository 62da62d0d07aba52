"""Whether a saved step fits a template, and if not, where the two differ."""

from __future__ import annotations

from collections.abc import Sequence

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints.contents import TABLES, Item, home, train_states
from fnpar.checkpoints.manifest import Leaf, Manifest

_OTHER_TABLE = (
    "A table cannot grow or change its width, since an id's place depends on its size. Give it the "
    "saved size, or start in another folder with a warm start whose `tables` leaves it out. For "
    "row numbers, `Table(init=array)` can carry over the rows of the old table's `to_numpy()`."
)
_SHOWN = 5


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
                "from the parameters alone, with `fnpar.warm_start`."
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
        stored = (
            x for x in saved.leaves.get(name, ()) if not item.only or home(x["path"], item.only)
        )
        theirs = {tuple(leaf["path"]): leaf for leaf in stored}
        arrays[name] = []
        for ours in item.leaves:
            leaf = theirs.pop(tuple(ours["path"]), None)
            if leaf is None:
                differences.append(f"{ours['name']}: not in the checkpoint, {_type(ours)} here")
            elif _type(leaf) != _type(ours):
                differences.append(f"{ours['name']}: {_type(leaf)} saved, {_type(ours)} here")
                remedy = _OTHER_TABLE if name == TABLES else remedy
            else:
                arrays[name].append(leaf["array"])
        differences += [
            f"{leaf['name']}: {_type(leaf)} saved, none here" for leaf in theirs.values()
        ]
        if name == "params" and not differences:
            remedy = (
                "The parameters do fit: restore with the optimizer and the other state that were "
                "saved, or start in another folder from the parameters, with `fnpar.warm_start`."
            )
    if not differences:
        return arrays
    raise UsageError(f"The checkpoint {where} does not fit:{listed(differences)}\n{remedy}")


def listed(lines: Sequence[str]) -> str:
    """The first few, each on an indented line of a message."""
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN], *more))


def _type(leaf: Leaf) -> str:
    return f"{leaf['dtype']}{leaf['shape']}"


def _list_states(names: list[str]) -> str:
    return "one TrainState" if names == [""] else f"TrainStates at {', '.join(names)}"
