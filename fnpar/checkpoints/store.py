"""The folder of steps. Each change to it takes effect at one instant, so a kill tears nothing.

On a file system that instant is a rename. Object stores cannot rename a folder at once, so there a
marker beside a step hides it while it is being written or removed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import checksums, manifest
from fnpar.checkpoints.paths import absolute, is_local

_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = re.compile(r"\.unfinished-([0-9]+)(-[0-9a-f]+)?")
_DAMAGED = re.compile(r"damaged-[0-9]+(-[0-9]+)?")


class Store:
    def __init__(self, directory: epath.PathLike) -> None:
        self.directory, self.renames = absolute(directory), is_local(directory)

    def folder(self, step: int) -> epath.Path:
        return self.directory / str(step)

    def candidates(self) -> list[int]:
        """Everything that is named like a step, be it sound or not, oldest first."""
        names = self._names()
        return sorted(int(n) for n in names if _STEP.fullmatch(n) and _marker(n) not in names)

    def steps(self) -> list[int]:
        return [step for step in self.candidates() if (self.folder(step) / manifest.FILE).exists()]

    def unreadable(self) -> dict[int, str]:
        """The steps whose manifests are damaged, each with its damage."""
        found = {}
        for step in self.candidates():
            try:
                manifest.Manifest.read(self.folder(step))
            except manifest.Damage as damage:
                found[step] = str(damage)
        return {step: found[step] for step in self.candidates() if step in found}  # Not if deleted.

    def damaged(self) -> list[str]:
        return sorted(filter(_DAMAGED.fullmatch, self._names()))

    def begin(self, step: int) -> epath.Path:
        """Makes the folder in which to write `step`, where no reader will look."""
        self.sweep()
        if step in self.candidates():  # A stray: the caller has ruled out a real step.
            self.set_aside(step, "damaged")
        if self.renames:
            # Unique, because a process of a killed job may still be writing in its own.
            draft = self.directory / f"{_marker(step)}-{secrets.token_hex(4)}"
        else:
            draft = self.folder(step)
            (self.directory / _marker(step)).touch()
        draft.mkdir(parents=True, exist_ok=True)
        return draft

    def flush(self, paths: Iterable[epath.Path]) -> None:
        """Returns when the files and folders would survive a loss of power."""
        if self.renames:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(_flush, paths))

    def commit(self, draft: epath.Path, step: int) -> None:
        if not self.renames:
            return (self.directory / _marker(step)).unlink()
        self.flush([draft / manifest.FILE, draft])
        os.rename(draft, self.folder(step))
        _flush(self.directory)

    def delete(self, step: int) -> None:
        hidden = self.directory / _marker(step)
        if self.renames:
            os.rename(self.folder(step), f"{hidden}-{secrets.token_hex(4)}")
            _flush(self.directory)
        else:
            hidden.touch()
        self.sweep()

    def set_aside(self, step: int, reason: str) -> epath.Path:
        """Moves a step to a name that is never restored and never deleted."""
        taken = self._names()
        names = (f"{reason}-{step}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        source, aside = self.folder(step), self.directory / next(n for n in names if n not in taken)
        if self.renames or not source.is_dir():
            source.rename(aside)
            return aside
        aside.mkdir()
        for name, size in checksums.entries(source):
            if size is None:
                (aside / name).mkdir()
            else:
                (source / name).copy(aside / name)
        self.delete(step)
        return aside

    def sweep(self) -> None:
        """Removes what unfinished saves and deletions left. What cannot go now goes next time."""
        for match in filter(None, map(_UNFINISHED.fullmatch, self._names())):
            with contextlib.suppress(OSError):
                if match[2]:
                    (self.directory / match[0]).rmtree()
                else:
                    self.folder(int(match[1])).rmtree(missing_ok=True)
                    (self.directory / match[0]).unlink()

    def _names(self) -> set[str]:
        try:
            return {path.name for path in self.directory.iterdir()}
        except FileNotFoundError:
            return set()
        except NotADirectoryError:
            raise UsageError(
                f"{self.directory} cannot hold checkpoints, because a file is in its way. Choose "
                "a folder."
            ) from None


def _marker(step: int | str) -> str:
    return f".unfinished-{step}"


def _flush(path: epath.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
