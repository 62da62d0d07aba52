"""An export's folder, which appears whole or not at all and replaces only another export.

A bucket, mounted or not, cannot rename a folder. There the files are first stored under a hidden
name, and then moved in with the manifest last.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar.checkpoints import absolute, is_local, renames_folders
from fnpar.exporting import manifest
from fnpar.exporting.manifest import Folder

_OURS = {manifest.FILE, manifest.FUNCTION, manifest.WEIGHTS, *manifest.OPTIONAL}
_STAGE = ".fnpar-draft"


def folder_named(name: str | os.PathLike[str]) -> Folder:
    """A folder on this machine, as the user has spelt it, or one in a bucket."""
    return Path(name).expanduser() if is_local(name) else absolute(name)


def destination(name: str | os.PathLike[str]) -> Folder:
    """The real path, provided that writing an export there would lose nothing but an export."""
    manifest.libraries("Exporting")
    name = os.fspath(name)
    if not name:
        raise UsageError("Cannot export to ''; give a folder.")
    folder = folder_named(name).resolve() if is_local(name) else absolute(name)
    if not folder.exists():
        return folder
    if not folder.is_dir():
        raise UsageError(f"{name} is a file; choose another folder for the export.")
    entries = {path.name: path for path in sorted(folder.iterdir())}
    own = _OURS if entries.pop(_STAGE, None) or not entries else _listed(folder, name)
    if stray := next((x for x in entries if x not in own or entries[x].is_dir()), None):
        raise UsageError(
            f"Replacing the export {name} would lose {stray!r}, which is not part of it; move "
            "that away, or choose another folder."
        )
    return folder


def _listed(folder: Folder, name: str) -> set[str]:
    try:
        files = manifest.read(folder).get("files")
    except UsageError:
        raise UsageError(
            f"{name} is neither empty nor an export that this fnpar can read, so it is left "
            "as it is; choose another folder."
        ) from None
    return {manifest.FILE, *files} if isinstance(files, dict) else _OURS


def drafting(folder: Folder) -> contextlib.AbstractContextManager[Path]:
    """An empty local folder, whose files take the place of `folder`'s if the block ends well."""
    try:
        renames = renames_folders(absolute(folder.parent)) if is_local(folder) else False
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}. Choose another.") from None
    return _renaming(Path(folder)) if renames else _moving_in(folder)


def save_weights(arrays: Mapping[str, np.ndarray], path: Path, **options: Any) -> None:
    """Into a draft."""
    safetensors = manifest.libraries("Exporting")
    path.touch()
    mode = path.stat().st_mode  # The library may make the file private.
    try:
        safetensors.numpy.save_file(arrays, path, **options)
    except safetensors.SafetensorError as error:  # It stands for a full disk too.
        raise OSError(f"Could not write the weights {path.name}: {error}") from error
    path.chmod(mode)


@contextlib.contextmanager
def _renaming(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".fnpar-", dir=folder.parent) as drafts:
        # The earlier export waits outside it, so as to outlast even a failure to put it back.
        draft, old = Path(drafts, "draft"), Path(f"{drafts}-old")
        draft.mkdir()
        yield draft
        _flush(draft)
        try:
            if destination(folder).exists():
                folder.rename(old)
            draft.rename(folder)
        except BaseException:
            if old.exists() and not folder.exists():
                old.rename(folder)
            raise
        shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def _moving_in(folder: Folder) -> Iterator[Path]:
    target = absolute(destination(folder))
    stage = target / _STAGE
    stage.rmtree(missing_ok=True)
    stage.mkdir(parents=True)
    with contextlib.ExitStack() as undo:
        undo.callback(stage.rmtree, missing_ok=True)
        if is_local(stage):
            yield Path(stage)
            _flush(Path(stage))
        else:
            with tempfile.TemporaryDirectory(prefix="fnpar-") as draft:
                yield Path(draft)
                for path in Path(draft).iterdir():
                    with path.open("rb") as source, (stage / path.name).open("wb") as copy:
                        shutil.copyfileobj(source, copy, 1 << 24)
        undo.pop_all()  # From here on, the hidden folder marks an export that may be half replaced.
    names = {path.name for path in stage.iterdir()}
    for path in destination(folder).iterdir():
        if path.name not in names | {_STAGE}:
            path.unlink()
    for name in sorted(names, key=lambda name: name == manifest.FILE):
        (stage / name).replace(target / name)
    stage.rmtree(missing_ok=True)


def _flush(draft: Path) -> None:
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
