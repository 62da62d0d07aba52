"""Files that a kill cannot leave half written."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from fnpar.checkpoints import is_local
from fnpar.loop.logs.ownership import is_own_line


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Replaces the file, so that at any moment it holds either the old content or the new."""
    if not is_local(path):  # An object appears only when it is complete.
        path.write_bytes(content)
        return
    draft = path.with_name(f".{path.name}.part")
    with open(draft, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


class LogFile:
    """JSON Lines, each with a `step`, with none torn or repeated however often the run is killed.

    Opening it drops a torn last line, and what an earlier attempt wrote beyond the step
    `resume_at`, but no line that someone else has added. Calling `sync` before each checkpoint
    ensures that the lines up to it are there.
    """

    def __init__(self, path: epath.Path, *, resume_at: float = math.inf) -> None:
        earlier = path.read_bytes() if path.exists() else b""
        kept = _length_up_to(earlier, resume_at, path.name)
        *whole, torn = earlier[kept:].split(b"\n")
        lines = whole if torn.startswith(b"{") and not torn.endswith(b"}") else [*whole, torn]
        foreign = [line + b"\n" for line in lines if not is_own_line(path.name, line)]
        self._path, self.dropped_lines = path, sum(is_own_line(path.name, x) for x in whole)
        # An object store cannot append, so there the whole file is written at each `sync`.
        self._file = open(path, "ab") if is_local(path) else io.BytesIO(earlier)  # noqa: SIM115
        self._file.seek(self._file.truncate(kept))
        self._file.writelines(foreign)
        self._file.flush()

    def write(self, record: Mapping[str, Any]) -> None:
        with naming(self._path):
            self._file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        if isinstance(self._file, io.BytesIO):
            return write_atomically(self._path, self._file.getvalue())
        with naming(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with naming(self._path):
                self._file.close()


@contextlib.contextmanager
def naming(path: epath.Path) -> Iterator[None]:
    """Adds the log's name and a remedy to an error in writing it."""
    try:
        yield
    except OSError as error:
        remedy = f"{error.strerror}; make room, and the run resumes from its last checkpoint"
        raise OSError(error.errno, remedy, str(path)) from None


def _length_up_to(content: bytes, step: float, log: str) -> int:
    """The length of `content` through our last whole line that is not beyond `step`."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        try:
            if is_own_line(log, line := content[start:end]) and json.loads(line)["step"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass
        end = start
    return end
