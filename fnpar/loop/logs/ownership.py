"""Telling a run's own logs from other files of their names, which must not be written to."""

from __future__ import annotations

import itertools
import re

from etils import epath

from fnpar._errors import UsageError

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"

# How every line has begun since the first release, with 0 for a number and for an event's name.
_OPENINGS = {
    METRICS: b'{"step": 0, "examples": 0, "seconds": 0, "skipped": ',
    EVENTS: b'{"event": "0", "step": 0, "time": 0, "replicas": ',
}
_VALUE = re.compile(rb'\d[\d.e-]*|(?<="event": ")[a-z_]+')
_OPENING_BYTES = 200


def is_own_line(log: str, line: bytes) -> bool:
    """It may be cut short by a kill, or end in the zeros that a loss of power leaves."""
    form, opening = _VALUE.sub(b"0", line[:_OPENING_BYTES].partition(b"\0")[0]), _OPENINGS[log]
    return form.startswith(opening) or opening.startswith(form)


def require_own_logs(folder: epath.Path) -> None:
    for log in _OPENINGS:
        if (path := folder / log).exists():
            if path.is_dir():
                raise not_ours(path)
            with path.open("rb") as file:
                if not is_own_line(log, file.read(_OPENING_BYTES)):
                    raise not_ours(path)


def not_ours(path: epath.Path) -> UsageError:
    return UsageError(
        f"{path} is not as fnpar writes it, and the run would write over it. Move it away, or "
        "choose another folder."
    )


def keep_ended_log(folder: epath.Path) -> str | None:
    """Renames the metrics of a run that has ended, for one that starts anew. Returns the name."""
    metrics, events = folder / METRICS, folder / EVENTS
    if not (metrics.exists() and metrics.stat().length and events.exists()):
        return None
    if not re.search(rb'"event": "(finish|stop|early_stop)"[^\n]*\n\Z', events.read_bytes()):
        return None
    names = (f"metrics-superseded-{number}.jsonl" for number in itertools.count(1))
    name = next(name for name in names if not (folder / name).exists())
    metrics.rename(folder / name)
    return name
