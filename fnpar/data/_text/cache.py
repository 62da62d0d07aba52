"""What is made of a corpus, kept on disk so that it is made once.

Files are prepared in groups. A group's entry is named by the files' content and the settings, so it
is never stale, and it appears whole or not at all. Processes that share the folder share the work,
since each takes the groups that no other has locked.

A digest is remembered under the file's path, size and times. So a later start reads none of the
corpus, and yet notices a change to it or to an entry.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock

from fnpar._cache import cache_folder
from fnpar._errors import UsageError
from fnpar.cluster import watchdog
from fnpar.data._files import CHUNK_BYTES, MAX_TEXT_BYTES
from fnpar.data._text.progress import Progress
from fnpar.data._text.shards import name_of

_log = logging.getLogger("fnpar.data")

Advance = Callable[[int], None]
Build = Callable[[Sequence[Path], BinaryIO, Advance], Any]

_VERSION = 2  # Raise it when the same files and settings come to give another entry.
_GROUP_BYTES = 1 << 26
_QUICK_BYTES = 1 << 24
_ABANDONED_SECONDS = 86_400


class Entry(NamedTuple):
    """A group of files, the file that was made of them, and what its maker returned.

    `digests` are those of the group's content and of that file's.
    """

    files: Sequence[Path]
    made: Path
    facts: Any
    digests: tuple[str, str]


@contextlib.contextmanager
def prepared(
    files: Sequence[Path], settings: Any, build: Build, *, tokenizing: bool
) -> Iterator[list[Entry]]:
    """The entries for `files`. Open them within the block, since they may be temporary.

    Args:
        files: The corpus.
        settings: JSON with all else that the result depends on.
        build: Writes what it makes of some files, tells how many of their bytes it has read, and
            returns JSON.
        tokenizing: If not, a small corpus is quickly prepared, and nothing is kept.
    """
    folder = cache_folder()
    try:
        total = sum(file.stat().st_size for file in files)
        kept = (tokenizing or total > _QUICK_BYTES) and _is_usable(folder, total)
        with contextlib.ExitStack() as stack, watchdog.excused("preparing the data"):
            folder = folder if kept else Path(stack.enter_context(tempfile.TemporaryDirectory()))
            progress = Progress(
                f"{'Tokenizing' if tokenizing else 'Reading'} {name_of(files)}", total
            )
            cache = _Cache(folder, digest_of([_VERSION, settings]), build, progress, tokenizing)
            groups = list(_groups(files))
            first = [cache.entry(group, wait=False) for group in groups]
            entries = [
                x or cache.entry(group, wait=True) for x, group in zip(first, groups, strict=True)
            ]
            progress.close(f"The result is kept in {folder}." if kept else "")
            yield [entry for entry in entries if entry]
    except OSError as error:
        raise UsageError(
            f"Cannot prepare {name_of(files)} in {folder}: {error}. If that disk is full or "
            "read-only, set FNPAR_CACHE to a folder on another."
        ) from None


def _is_usable(folder: Path, total: int) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The tokens give the text away.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if total > MAX_TEXT_BYTES:
            raise
        _log.warning(
            f"Cannot write to {folder} ({error.strerror}), so the data is prepared at every start; "
            "set FNPAR_CACHE to another folder."
        )
        return False
    return True


def _groups(files: Sequence[Path]) -> Iterator[list[Path]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        if (size := size + file.stat().st_size) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class _Cache(NamedTuple):
    folder: Path
    settings: str
    build: Build
    progress: Progress
    slow: bool

    def entry(self, files: Sequence[Path], *, wait: bool) -> Entry | None:
        """None if another process is at work on it, and we are not to wait."""
        stamp, done = _stamp(files), self.progress.done
        with self._locked(stamp, wait=wait) as taken:
            if not taken:
                return None
            content = self._digest(files)
            made = self.folder / f"{digest_of([self.settings, content])}.bin"
            facts, digest = self._stored(made) or self._built(made, files, stamp)
        self.progress.advance(done + sum(x.stat().st_size for x in files) - self.progress.done)
        return Entry(files, made, facts, (content, digest))

    @contextlib.contextmanager
    def _locked(self, stamp: str, *, wait: bool) -> Iterator[bool]:
        """The lock only saves work, so a file system without locks does without."""
        lock = filelock.FileLock(self.folder / f"{stamp}.lock", fallback_to_soft=False)
        taken = True
        with contextlib.suppress(OSError):
            while not (taken := _acquired(lock, 1 if wait else 0)) and wait:
                self.progress.advance(0)
        try:
            yield taken or wait
        finally:
            lock.release()

    def _stored(self, made: Path) -> tuple[Any, str] | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            facts, check = json.loads(made.with_suffix(".json").read_bytes())
            if check == digest_of([facts, digest := self._digest([made], ours=True)]):
                return facts, digest
        return None

    def _built(self, made: Path, files: Sequence[Path], stamp: str) -> tuple[Any, str]:
        if self.slow:
            self.progress.announce()
        for draft in self.folder.glob("*.fnpar-draft"):  # Of processes that were killed.
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()
        with _replacing(made) as file:
            facts = self.build(files, file, self.progress.advance)
            file.flush()
            os.fsync(file.fileno())
            if _stamp(files) != stamp:
                raise UsageError(f"{name_of(files)} changed while it was read; start again.")
        digest = self._digest([made], ours=True)
        with _replacing(made.with_suffix(".json")) as file:
            file.write(json.dumps([facts, digest_of([facts, digest])]).encode())
        return facts, digest

    def _digest(self, files: Sequence[Path], *, ours: bool = False) -> str:
        memo = self.folder / f"{_stamp(files)}.digest"
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch(r"[0-9a-f]{64}", known := memo.read_text(errors="replace")):
                return known
        # A file that has just been written could change again within one tick of its clock.
        newest = max(file.stat().st_ctime_ns for file in files)
        settled = ours or time.time_ns() - newest > (5e7 if newest % 10**9 else 2e9)
        digests = []
        for path in files:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
                    self.progress.advance(0)
            digests.append(digest.hexdigest())
        if settled:
            with _replacing(memo) as note:
                note.write(digest_of(digests).encode())
        return digest_of(digests)


def _acquired(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.fnpar-draft")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _stamp(files: Sequence[Path]) -> str:
    stats = [(os.path.realpath(file), file.stat()) for file in files]
    return digest_of([(x, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for x, s in stats])


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
