"""`events.jsonl`: when a run started, restarted and ended, and on what."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from typing import Any, Literal

import jax
from etils import epath

from fnpar.checkpoints import is_local
from fnpar.cluster import watchdog
from fnpar.loop.logs.folder import write_atomically
from fnpar.loop.logs.records import naming
from fnpar.step import TrainState, exchange_cost

Event = Literal["start", "stop", "early_stop", "finish"]


def log_event(directory: epath.Path, event: Event, step: int, states: Sequence[TrainState]) -> None:
    """Every process calls this, and process 0 writes."""
    line: dict[str, Any] = {
        "event": event,
        "step": step,
        "time": round(time.time(), 3),
        "replicas": states[0].replicas,
        "devices": states[0].mesh.size,
        "processes": jax.process_count(),
    }
    if event == "start" and (sent := _bytes_per_step(states)) is not None:
        line["bytes_per_step"] = sent
    if jax.process_index() == 0:
        append_line(directory / "events.jsonl", json.dumps(line).encode() + b"\n")


def append_line(path: epath.Path, line: bytes) -> None:
    """Adds `line` after the file's last whole line, in place of any that a kill has torn."""
    earlier = path.read_bytes() if path.exists() else b""
    whole = earlier.rfind(b"\n") + 1
    if not is_local(path):  # An object store cannot append.
        write_atomically(path, earlier[:whole] + line)
        return
    with naming(path), open(path, "ab") as file:
        file.truncate(whole)
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def _bytes_per_step(states: Sequence[TrainState]) -> int | None:
    if states[0].mesh.size == 1:  # Nothing is sent, which spares tracing the exchange.
        return 0
    try:
        with watchdog.excused("counting the exchange's bytes"):
            return sum(exchange_cost(state).bytes for state in states)
    except Exception:  # The optimizer may need arguments that only the user's step can give.
        return None
