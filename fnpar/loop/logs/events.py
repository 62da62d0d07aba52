"""`events.jsonl`: when a run started, restarted and ended, and on what."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from etils import epath

from fnpar.cluster import watchdog
from fnpar.collectives import Traffic
from fnpar.loop.logs.files import LogFile
from fnpar.loop.logs.ownership import EVENTS
from fnpar.step import TrainState, exchange_cost

Event = Literal["start", "growth", "stop", "early_stop", "finish"]
CountTraffic = Callable[[TrainState], Traffic]


def log_event(
    directory: epath.Path,
    event: Event,
    step: int,
    states: Sequence[TrainState],
    traffic: CountTraffic | None = None,
) -> None:
    """Every process calls this, and process 0 writes."""
    line: dict[str, Any] = {
        "event": event,
        "step": step,
        "time": round(time.time(), 3),
        "replicas": states[0].replicas,
        "devices": states[0].mesh.size,
        "processes": jax.process_count(),
    }
    if event in ("start", "growth") and (sent := _bytes_per_step(states, traffic)) is not None:
        line["bytes_per_step"] = sent
    if jax.process_index() == 0:
        with contextlib.closing(LogFile(directory / EVENTS)) as file:
            file.write(line)


def _bytes_per_step(states: Sequence[TrainState], traffic: CountTraffic | None) -> int | None:
    if states[0].mesh.size == 1:  # Nothing is sent, which spares tracing the exchange.
        return 0
    if not traffic and any(state.tables for state in states):
        return None
    try:
        with watchdog.excused("counting the exchange's bytes"):
            return sum((traffic or exchange_cost)(state).bytes for state in states)
    except Exception:
        # The user's optimizer may fail in any way without the arguments that only the step gives.
        return None
