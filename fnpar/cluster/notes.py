"""What a rank tells its launcher beyond an exit code: JSON lines in a file of its choice."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

VARIABLE = "FNPAR_NOTES"
_VERSION = 1


def declare_replicas(replicas: int, *, devices: int) -> None:
    """Lets `fnpar launch --min-processes` pick a size that the replicas split over.

    Args:
        replicas: The number of logical replicas.
        devices: The size of the mesh's "data" axis, over all processes.
    """
    _write(replicas=replicas, devices=devices)


def declare_failure(cause: str, *, blamed: list[int] | None = None, code: int = 1) -> None:
    """Records why this rank is about to exit.

    Args:
        cause: What went wrong.
        blamed: The ranks at fault, if they are others.
        code: What the launcher should take an exit code of 1 for.
    """
    _write(cause=cause, blamed=blamed, code=code, time=time.time())


def declare_agreed_stop() -> None:
    """Records that all ranks know of the stop, so that the others may take their time to end."""
    _write(agreed_stop=True)


def _write(**note: Any) -> None:
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError), open(path, "a") as file:  # Notes are only advice.
            file.write(json.dumps({"version": _VERSION, **note}) + "\n")


def take(path: Path) -> dict[str, Any]:
    """Reads and removes a rank's notes. Where two have the same key, the earlier one counts."""
    merged: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # Torn by a kill.
                note = json.loads(line)
                if note["version"] == _VERSION:
                    merged = note | merged
        path.unlink()
    return merged
