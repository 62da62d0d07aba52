"""A run's folder, which takes one run at a time."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Self

from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import FolderLock
from fnpar.cluster import on_first_process
from fnpar.loop.feeds import Fingerprint
from fnpar.loop.logs.events import CountTraffic


class RunFolder:
    """Holds a run's folder, creating it if need be, from the first `with` to the last one's end.

    All processes enter it together. The nesting lets a caller hold the folder round `fit`.
    """

    on_start: Callable[[int, int], None] | None = None
    """`fit` calls it with the steps that it goes from and to, once it can refuse no more."""

    fingerprint: Fingerprint | None = None
    """That of the data, if the caller has it, which spares `fit` reading the data again."""

    traffic: CountTraffic | None = None
    """For the log, if the caller knows more of what a step sends than its state can tell."""

    def __init__(self, path: epath.PathLike) -> None:
        self._lock = FolderLock(path)
        self.path, self._depth = self._lock.path, 0

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __enter__(self) -> Self:
        if not self._depth:
            on_first_process(self._create)
            self._lock.__enter__()
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._lock.__exit__(*exception)

    def _create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.path} as a run's folder: {error.strerror or error}. Choose a "
                "folder that you can write to."
            ) from None
