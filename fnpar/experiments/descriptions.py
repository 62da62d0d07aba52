"""A run's `data.json`: whether the data is still the same, and what it was at an earlier step."""

from __future__ import annotations

import contextlib
import math
import os
import re
from typing import Any

from etils import epath

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.data import IDS
from fnpar.experiments import folders, records, resuming
from fnpar.experiments.config import Config, Table
from fnpar.experiments.wording import show
from fnpar.loop import changed_fields, jsonable

FILE = "data.json"
NEW_DATA = "Restore the data, pass --new-data to go on with this data, or choose another --out."

_EARLIER = re.compile(r"data-until-(\d+)\.json")
# What gives a model's inputs and outputs their meaning. New data may differ in all the rest.
_MEANING = ("input_shape", "label_shape", "classes", "class_names")
_ENCODING = ("features", "labels", "tokenizer")
_STATISTICS = ("mean", "scale", "digits", "distinct", "shortest", "bag_size")


def require_same(folder: epath.Path, description: Table, config: Config, remedy: str) -> None:
    """A model must not go on learning from other examples, or from ones encoded another way."""
    if changed := _changes(folder, description, config):
        raise UsageError(
            f"{folder} holds a run on other data: {', '.join(changed)} no longer match "
            f"{folder / FILE}. {remedy}"
        )


def require_same_meaning(folder: epath.Path, description: Table) -> None:
    """What new data must keep for the run's model to go on with it."""

    def meaning(record: Table) -> Table:
        encoding, shape = record["preprocessing"] or {}, record["input_shape"]
        if isinstance(shape, dict) and IDS in shape:  # A bag of any size becomes one row.
            record = record | {"input_shape": shape | {IDS: sorted(shape[IDS])}}
        return {key: record[key] for key in _MEANING} | {x: encoding.get(x) for x in _ENCODING}

    if earlier := _read(folder):
        before, now = meaning(earlier), meaning(description)
        if changed := [x for x in now if not _alike(before[x], now[x], ignoring=_STATISTICS)]:
            raise UsageError(
                f"The new data has other {', '.join(changed)} than {folder / FILE}, so the run's "
                "model would misread it. Start a new run with another --out."
            )
        if (earlier["preprocessing"] or {}).get("kind") == "table":
            for old, new in zip(before["features"], now["features"], strict=True):
                _require_zeros(old, new)


def _require_zeros(old: Table, new: Table) -> None:
    """Ids that have lost their leading zeros would be other keys, and lose their rows."""
    if old["type"] == "key" and (new.get("shortest") or math.inf) < (old["digits"] or 0):
        raise UsageError(
            f"So far, zeros have filled the ids of {show(old['name'])} up to {old['digits']} "
            "digits, but the new data has shorter ones, which would not find their rows. Put the "
            "zeros back."
        )


def write(folder: epath.Path, description: Table, step: int) -> None:
    """If the data is scaled anew, the checkpoints up to `step` keep their own description."""
    earlier, kept = _read(folder, _name_at(folder, step)), folder / f"data-until-{step}.json"
    rescaled = earlier and not _alike(earlier["preprocessing"], description["preprocessing"])
    if step and rescaled and not kept.exists():
        records.write(kept, earlier)
    for until, name in _earlier(folder):
        if until > step:  # The run has gone back, and takes those steps again on this data.
            (folder / name).unlink()
    records.write(folder / FILE, description)


def at_step(folder: epath.Path, step: int) -> bytes:
    """The file that describes the data on which the run was at that step."""
    return (folder / _name_at(folder, step)).read_bytes()


def _name_at(folder: epath.Path, step: int) -> str:
    return next((name for until, name in _earlier(folder) if until >= step), FILE)


def _earlier(folder: epath.Path) -> list[tuple[int, str]]:
    """The descriptions of earlier data, each after its last step. Other files are passed over."""
    found = []
    for match in filter(None, (_EARLIER.fullmatch(path.name) for path in folder.iterdir())):
        reading = records.reading(folder / match[0], _formats.DATA, "")
        with contextlib.suppress(UsageError, OSError), reading as record:
            if "train_examples" in record:
                found.append((int(match[1]), match[0]))
    return sorted(found)


def _read(folder: epath.Path, name: str = FILE) -> Table | None:
    if not (folder / name).exists():
        return None
    with records.reading(folder / name, _formats.DATA, records.REWRITTEN) as earlier:
        return earlier | {key: earlier[key] for key in (*_MEANING, "preprocessing")}


def _changes(folder: epath.Path, description: Table, config: Config) -> list[str]:
    if (earlier := _read(folder)) is None:
        return []
    keys = [key for key in description if key in earlier and key not in ("format", "fingerprint")]
    changed = [key for key in keys if not _alike(earlier[key], description[key])]
    if "fingerprint" in earlier:
        return changed + [
            f"{split}{field}"
            for split, now in description["fingerprint"].items()
            for field in changed_fields(earlier["fingerprint"].get(split, now), now)
        ]
    # Format 1 has nothing but its name to tell a file by.
    before, now = folders.read_earlier(folder) or {}, jsonable(config.flat())
    return changed + [
        key for key in resuming.places(before, now) if _basename(before[key]) != _basename(now[key])
    ]


def _basename(path: Any) -> str:
    return os.path.basename(os.path.normpath(str(path)))


def _alike(before: Any, now: Any, ignoring: tuple[str, ...] = ()) -> bool:
    """Equal, but for keys that are new, and the rounding of what another machine has summed."""
    if isinstance(before, dict) and isinstance(now, dict):
        keys = before.keys() - set(ignoring)
        return all(key in now and _alike(before[key], now[key], ignoring) for key in keys)
    if isinstance(before, list) and isinstance(now, list | tuple):
        pairs = zip(before, now, strict=False)
        return len(before) == len(now) and all(_alike(a, b, ignoring) for a, b in pairs)
    if isinstance(before, float) and isinstance(now, float):
        return math.isclose(before, now, rel_tol=1e-6, abs_tol=1e-12)
    return bool(before == now)
