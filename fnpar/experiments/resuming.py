"""What a config may change when it resumes a run, and what the first launch has frozen."""

from __future__ import annotations

import math
from typing import Any

from etils import epath

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.experiments import records
from fnpar.experiments.config import Config, Table, parse_config, parse_tables
from fnpar.experiments.wording import show
from fnpar.loop import jsonable

_RESIZABLE = ("run.replicas", "data.batch_size_per_replica")


def read_earlier(folder: epath.Path) -> Table | None:
    """The keys and values of the run in `folder`, or None if no run has begun there."""
    path, checkpoints = folder / "config.toml", folder / "checkpoints"
    if not path.exists():
        if checkpoints.is_dir() and any(x.name[0] != "." for x in checkpoints.iterdir()):
            raise UsageError(
                f"{folder} has checkpoints but no config.toml to compare with; choose another "
                "folder with --out."
            )
        return None
    tables = parse_tables(path.read_bytes(), str(path))
    if "format" not in tables:
        raise UsageError(
            f"{path} was not written by fnpar train, which would replace it; choose another "
            "folder with --out."
        )
    try:
        return jsonable(parse_config(tables).flat())
    except UsageError as error:
        raise UsageError(f"Cannot resume from {path}. {error}") from None


def continue_from(earlier: Table, config: Config, *, folder: epath.Path, resize: bool) -> Config:
    """`config` with the first launch's choices filled in, provided that it is the same run."""
    config = config.model_copy(deep=True)
    config.run.replicas = config.run.replicas or earlier.get("run.replicas")
    config.schedule.steps = config.schedule.steps or earlier.get("schedule.steps")
    changes = _changes(earlier, jsonable(config.flat()), ignoring=_RESIZABLE if resize else ())
    if changes:
        remedy = "Change it back, or start a new run with another --out."
        if set(changes) <= set(_RESIZABLE):
            remedy = f"Pass --resize to go on at the new size. Otherwise: {remedy.lower()}"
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


def require_same_data(folder: epath.Path, description: Table) -> None:
    """A model must not go on learning from inputs that are encoded another way."""
    path = folder / "data.json"
    if not path.exists():
        return
    with records.reading(path, _formats.DATA, records.REWRITTEN) as earlier:
        known = [key for key in description if key in earlier and key != "format"]
        changed = [key for key in known if not _alike(earlier[key], description[key])]
    if changed:
        raise UsageError(
            f"{folder} holds a run on other data: {', '.join(changed)} no longer match {path}. "
            "Restore the data, or start afresh with another --out."
        )


def _changes(
    before: Table, now: Table, ignoring: tuple[str, ...], also: tuple[str, ...] = ()
) -> dict[str, str]:
    """How each key that is fixed, or among `also`, has changed, unless it starts as `ignoring`."""
    changes = {}
    for key in before | now:
        matters = (_fixed(key) or key in also) and not key.startswith(ignoring)
        if matters and before.get(key) != now.get(key):
            old, new = (show(x[key]) if key in x else "unset" for x in (before, now))
            changes[key] = f"{key} was {old}, now {new}"
    return changes


def _fixed(key: str) -> bool:
    """Whether the key decides what the steps compute. The others say where, when and how."""
    free = key.startswith(("run.", "mesh.", "early_stopping.")) or key == "model.remat"
    free |= key.startswith("strategy.") and key.endswith((".kernel", ".bucket_bytes"))
    return key in ("run.replicas", "run.seed") or not free


def _alike(a: Any, b: Any) -> bool:
    """Equal, but for the rounding on another machine, and for keys that only `b`'s format has."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() <= b.keys() and all(_alike(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
    return bool(a == b)
