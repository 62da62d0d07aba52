"""A run's records as TensorBoard's scalars."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from etils import epath

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.checkpoints import is_local
from fnpar.loop.logs.files import naming
from fnpar.loop.logs.records import Record, scalars

_SECONDS_BETWEEN_FLUSHES = 5.0
_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.fnpar")


def check_tensorboard(directory: epath.Path) -> None:
    if not is_local(directory):
        raise UsageError(
            f"tensorboard=True needs a folder on a file system, which {directory} is not. Log "
            "from a callback instead."
        )
    _load("tensorboardX")


class ScalarsFile:
    """One launch's event file, which is made when its first record comes.

    It writes the records of tensorboardX's `purge_step`, but not through its `SummaryWriter`, which
    keeps events queued after `flush`, blocks for ever once a write has failed, and renames tags.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._event = _load("tensorboardX.proto.event_pb2").Event
        self._writer: Any = None
        self._flush_at = 0.0

    def write(self, record: Record) -> None:
        event = self._event(step=record["step"], wall_time=time.time())
        for name, value in scalars(record).items():
            if name != "step":
                event.summary.value.add(tag=name, simple_value=value)
        with naming(self._folder):
            if self._writer is None:
                self._open(record["step"])
            self._writer.write(event.SerializeToString())
        if time.monotonic() >= self._flush_at:
            self.sync()

    def sync(self) -> None:
        if self._writer is not None:
            with naming(self._folder):
                self._writer.flush()
            self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES

    def close(self) -> None:
        if self._writer is not None:
            with naming(self._folder):
                self._writer.close()

    def _open(self, step: int) -> None:
        self._folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names, whatever this host's clock says.
        found = (_FILE.fullmatch(path.name) for path in self._folder.iterdir())
        stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
        path = self._folder / f"events.out.tfevents.{stamp}.fnpar"
        self._writer = _load("tensorboardX").RecordWriter(os.fspath(path))
        # A start has TensorBoard drop what it holds from that step on. It takes a folder's first
        # start for no restart, so the first launch needs one too.
        for content in ({"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}):
            event = self._event(step=step, wall_time=time.time(), **content)
            self._writer.write(event.SerializeToString())


def _load(module: str) -> Any:
    return require(module, extra="tensorboard", purpose="Logging for TensorBoard")
