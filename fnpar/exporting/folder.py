"""An export's folder, which appears whole or not at all and replaces only another export."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fnpar._errors import UsageError
from fnpar.exporting import manifest

_OURS = {manifest.FILE, manifest.FUNCTION, manifest.WEIGHTS, manifest.DATA, manifest.CONFIG}


def destination(name: str | os.PathLike[str]) -> Path:
    """The real path, provided that writing an export there would lose nothing but an export."""
    manifest.libraries("Exporting")
    name = os.fspath(name)
    if not name or "://" in name:
        raise UsageError(f"Cannot export to {name!r}; give a folder on this machine.")
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    if not folder.exists():
        return folder
    if not folder.is_dir():
        raise UsageError(f"{name} is a file; choose another folder for the export.")
    if entries := sorted(folder.iterdir()):
        try:
            manifest.read(folder)
        except UsageError:
            raise UsageError(
                f"{name} is neither empty nor an export that this fnpar can read, so it is left "
                "as it is; choose another folder."
            ) from None
        if stray := next((x.name for x in entries if x.name not in _OURS or x.is_dir()), None):
            raise UsageError(
                f"Replacing the export {name} would lose {stray!r}, which is not part of it; move "
                "that away, or choose another folder."
            )
    return folder


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block ends well."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".fnpar-", dir=folder.parent)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}. Choose another.") from None
    with drafts:
        # The earlier export waits outside it, so as to outlast even a failure to put it back.
        draft, old = Path(drafts.name, "draft"), Path(f"{drafts.name}-old")
        draft.mkdir()
        yield draft
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            if destination(folder).exists():
                folder.rename(old)
            draft.rename(folder)
        except BaseException:
            if old.exists() and not folder.exists():
                old.rename(folder)
            raise
        shutil.rmtree(old, ignore_errors=True)
