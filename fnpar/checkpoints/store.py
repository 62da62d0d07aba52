"""The folder of steps. Each change to it takes effect at one instant, so a kill tears nothing.

On a file system that instant is a rename. A bucket, mounted or not, cannot rename a folder at once,
so there a marker beside a step hides it while it is being written or removed.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import re
import secrets

from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import manifest, paths

_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = re.compile(r"\.unfinished-([0-9]+)(-[0-9a-f]{8})?")
_DAMAGED = re.compile(r"damaged-[0-9]+(-[0-9]+)?")
_OF_ORBAX = "_CHECKPOINT_METADATA"  # Its checkpointers add this to an item, and fnpar does not.


class Store:
    def __init__(self, directory: epath.PathLike) -> None:
        self.directory = paths.absolute(directory)
        self._signature = secrets.token_hex(8).encode()  # Of the markers that this one writes.

    @functools.cached_property
    def renames(self) -> bool:
        return paths.renames_folders(self.directory)

    def folder(self, step: int) -> epath.Path:
        return self.directory / str(step)

    def candidates(self) -> list[int]:
        """Everything that is named like a step, be it sound or not, oldest first."""
        names = self._names()
        return sorted(int(n) for n in names if _STEP.fullmatch(n) and _marker(n) not in names)

    def steps(self) -> list[int]:
        return [step for step in self.candidates() if (self.folder(step) / manifest.FILE).exists()]

    def is_foreign(self, step: int) -> bool:
        """Whether the step's folder holds another program's files, which must stay as they are."""
        folder = self.folder(step)
        try:
            names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        except (FileNotFoundError, NotADirectoryError):
            return False
        if manifest.looks_ours(folder):
            return False
        others = names - {manifest.FILE, *manifest.ITEMS}
        return bool(others) or any((folder / name / _OF_ORBAX).exists() for name in names)

    def require_no_foreign(self, since: int) -> None:
        """Refuses a folder in which another program's numbered folders are in the way."""
        for step in self.candidates():
            if step >= since and self.is_foreign(step):
                raise UsageError(
                    f"{self.folder(step)} was not written by fnpar, and is left as it is. Give "
                    "this run another folder. If Orbax wrote it, the run can start from it with "
                    "`fnpar.warm_start`, or with [warm_start] in a config."
                )

    def unreadable(self) -> dict[int, str]:
        """The steps whose manifests are damaged, each with its damage."""
        found = {}
        for step in self.candidates():
            try:
                manifest.Manifest.read(self.folder(step))
            except manifest.Damage as damage:
                if not self.is_foreign(step):
                    found[step] = str(damage)
        return {step: found[step] for step in self.candidates() if step in found}  # Not if deleted.

    def damaged(self) -> list[str]:
        return sorted(filter(_DAMAGED.fullmatch, self._names()))

    def scratch(self, step: int = 0) -> epath.Path:
        """A new hidden name. It is unique, because a killed job may still be writing in its own."""
        return self.directory / f"{_marker(step)}-{secrets.token_hex(4)}"

    def begin(self, step: int) -> epath.Path:
        """Makes the folder in which to write `step`, where no reader will look."""
        self.sweep()
        if step in self.candidates():  # A stray: the caller has ruled out a real step.
            self.set_aside(step, "damaged")
        if self.renames:
            draft = self.scratch(step)
        else:
            draft = self.folder(step)
            self._hide(step)
        draft.mkdir(parents=True)
        return draft

    def commit(self, draft: epath.Path, step: int) -> None:
        paths.flush([draft / manifest.FILE, draft])
        if self.renames:
            os.rename(draft, self.folder(step))
        elif self._has_hidden(step):
            (self.directory / _marker(step)).unlink()
        else:
            raise OSError(errno.EBUSY, "another run is saving in the same folder")
        paths.flush([self.directory])

    def discard(self, draft: epath.Path, step: int) -> None:
        """Removes a draft that failed. What cannot go now goes with the next sweep."""
        with contextlib.suppress(OSError):
            if self.renames:
                draft.rmtree()
            elif self._has_hidden(step):
                self._remove_hidden(step)

    def delete(self, step: int) -> None:
        if self.renames:
            os.rename(self.folder(step), hidden := self.scratch(step))
            paths.flush([self.directory])
        else:
            self._hide(step)
            hidden = self.folder(step)
        self.discard(hidden, step)

    def set_aside(self, step: int, reason: str) -> epath.Path:
        """Moves a step to a name that is never restored and never deleted."""
        taken = self._names()
        names = (f"{reason}-{step}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        source, aside = self.folder(step), self.directory / next(n for n in names if n not in taken)
        if self.renames or not source.is_dir():
            return source.replace(aside)
        aside.mkdir()
        for name, size in paths.entries(source):
            if size is None:
                (aside / name).mkdir()
            else:
                (source / name).copy(aside / name)
        self.delete(step)
        return aside

    def sweep(self) -> None:
        """Removes what unfinished saves and deletions left. Only the folder's one writer may."""
        for match in filter(None, map(_UNFINISHED.fullmatch, self._names())):
            with contextlib.suppress(OSError):
                if match[2]:
                    (self.directory / match[0]).rmtree()
                else:
                    self._remove_hidden(int(match[1]))

    def _hide(self, step: int) -> None:
        (marker := self.directory / _marker(step)).write_bytes(self._signature)
        paths.flush([marker, self.directory])

    def _has_hidden(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.directory / _marker(step)).read_bytes() == self._signature
        return False

    def _remove_hidden(self, step: int) -> None:
        if not self.is_foreign(step):
            self.folder(step).rmtree(missing_ok=True)
        (self.directory / _marker(step)).unlink()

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
