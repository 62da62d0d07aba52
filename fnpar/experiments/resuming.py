"""What a config may change when it resumes a run, and what the first launch has frozen."""

from __future__ import annotations

import os
import re

from etils import epath

from fnpar._errors import UsageError
from fnpar.experiments.config import Config, Table
from fnpar.experiments.wording import show
from fnpar.loop import jsonable

_BATCH = "data.batch_size_per_replica"
_RESIZABLE = ("run.replicas", _BATCH)
_PLACE = re.compile(r"[._](path|file|dir|directory|folder|tokenizer)s?$")


def continue_from(
    earlier: Table, config: Config, *, folder: epath.Path, resize: bool, new_data: bool
) -> Config:
    """`config` with the earlier launch's choices filled in, provided that it is the same run."""
    config = config.model_copy(deep=True)
    config.run.replicas = config.run.replicas or earlier.get("run.replicas")
    config.schedule.steps = config.schedule.steps or earlier.get("schedule.steps")
    for key in {"keep_last", "keep_every", "keep_best"} - config.run.model_fields_set:
        setattr(config.run, key, earlier.get(f"run.{key}"))
    changes = _changes(earlier, jsonable(config.flat()), ignoring=_RESIZABLE if resize else ())
    of_data = {key for key in changes if key.startswith("data.") and key != _BATCH}
    if new_data:
        changes = {key: change for key, change in changes.items() if key not in of_data}
    if changes:
        remedy = "Change it back, or start a new run with another --out."
        if set(changes) <= set(_RESIZABLE):
            remedy = f"Pass --resize to go on at the new size. Otherwise: {remedy.lower()}"
        elif set(changes) <= of_data:
            remedy = f"Pass --new-data to go on with other data. Otherwise: {remedy.lower()}"
        listed = "; ".join(changes.values())
        raise UsageError(f"{folder} holds a run with another config: {listed}. {remedy}")
    return config


def require_same(
    before: Table, now: Table, folder: epath.Path, *, ignoring: tuple[str, ...] = ()
) -> None:
    """As for resuming, but the length may not change either: results are to be compared."""
    if changes := _changes(before, now, ignoring, ("run.epochs", "run.steps", "run.microbatches")):
        raise UsageError(
            f"{folder} holds results for another config: {'; '.join(changes.values())}. Change "
            "it back, or start a new comparison with another --out."
        )


def identity(config: Config) -> Table:
    """For the checkpoints, since the folder's config.toml may be the very file that was edited."""
    sections: Table = {name: {} for name in Config.model_fields}
    for key, value in config.flat(defaults=False).items():
        section, _, name = key.partition(".")
        if _fixed(key) and section != "data" and key not in _RESIZABLE:
            sections[section][name] = value
    return sections


def places(before: Table, now: Table) -> list[str]:
    """The keys that say where the data is. They may change, since it is known by its content."""
    return [
        key
        for key, value in now.items()
        if key.startswith("data.") and key != "data.name" and key in before
        if _PLACE.search(key) or (isinstance(value, str) and os.path.exists(value))
    ]


def _changes(
    before: Table, now: Table, ignoring: tuple[str, ...], also: tuple[str, ...] = ()
) -> dict[str, str]:
    """How each key that is fixed, or among `also`, has changed, unless it starts as `ignoring`."""
    changes, free = {}, places(before, now)
    for key in before | now:
        matters = (_fixed(key) or key in also) and not key.startswith(ignoring)
        if matters and key not in free and before.get(key) != now.get(key):
            old, new = (show(x[key]) if key in x else "unset" for x in (before, now))
            changes[key] = f"{key} was {old}, now {new}"
    return changes


def _fixed(key: str) -> bool:
    """Whether the key decides what the steps compute. The others say where, when and how."""
    free = key.startswith(("run.", "mesh.", "early_stopping.")) or key in ("format", "model.remat")
    free |= key.startswith("strategy.") and key.endswith(
        (".kernel", ".bucket_bytes", ".shard_optimizer")
    )
    return key in ("run.replicas", "run.seed") or not free
