"""What a rank tells its launcher beyond an exit code: JSON lines in a file of its choice.

The launcher's one request, for a pause, is an empty file beside that one.
"""

import contextlib
import json
import os
import sys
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


def declare_training() -> None:
    """Records that this rank has taken a step, and which modules a standby should import."""
    _write(modules=list(sys.modules))


def declare_can_pause() -> None:
    """Records that this rank trains, and would save on request and resume from there."""
    _write(can_pause=True)


def declare_paused() -> None:
    """Records that this rank leaves its loop for a pause, and takes the request away."""
    _write(paused=True)
    with contextlib.suppress(OSError):
        _request(os.environ[VARIABLE]).unlink()


def declare_signal(number: int) -> None:
    """Records a request to stop, which a pause at the same time must not hide."""
    _write(signal=number)


def is_pause_wanted() -> bool:
    return VARIABLE in os.environ and os.path.exists(_request(os.environ[VARIABLE]))


def ask_for_pause(path: Path, *, wanted: bool) -> None:
    """Makes or withdraws the request to the rank whose notes are at `path`."""
    with contextlib.suppress(OSError):
        _request(path).touch() if wanted else _request(path).unlink()


def _request(path: Path | str) -> Path:
    return Path(f"{path}.pause")


def _write(**note: Any) -> None:
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError), open(path, "a") as file:  # Notes are only advice.
            file.write(json.dumps({"version": _VERSION, **note}) + "\n")


def read(path: Path) -> dict[str, Any]:
    """A rank's notes so far. Where two have the same key, the earlier one counts."""
    merged: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # Torn by a kill.
                note = json.loads(line)
                if note["version"] == _VERSION:
                    merged = note | merged
    return merged


def take(path: Path) -> dict[str, Any]:
    """Reads and removes the notes of a rank that has ended."""
    found = read(path)
    with contextlib.suppress(OSError):
        path.unlink()
    ask_for_pause(path, wanted=False)
    return found
