"""The files that a folder, a pattern or a list stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fnpar._errors import UsageError
from fnpar.data._files import PathLike, opened

Paths = PathLike | Sequence[PathLike]

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|_SUCCESS|dataset_infos?\.json", re.I)


def find_shards(path: Paths, validation_path: Paths | None) -> list[list[Path]]:
    """The files to train on, and then those to hold out if any are named.

    A folder or a pattern to train on may take in the files to hold out, which are then left out.
    """
    train = list_files(path)
    if validation_path is None:
        return [train]
    held = list_files(validation_path)
    taken = {file.resolve() for file in held}
    return [[file for file in train if file.resolve() not in taken] or train, held]


def list_files(paths: Paths) -> list[Path]:
    """A list keeps its order. The files of a folder or a pattern come in that of their names."""
    if not isinstance(paths, str | os.PathLike):
        if not paths:
            raise UsageError("The list of files is empty; name at least one.")
        return [file for path in paths for file in list_files(path)]
    path = Path(paths).expanduser()
    if os.path.isdir(path):
        found = [x for x in _matching("**", path) if not _ABOUT_THE_DATA.fullmatch(x.name)]
    elif not os.path.lexists(path) and re.search(r"[*?[]", str(path)):
        found = _matching(str(path), Path())
    else:
        with opened(path):
            return [path]
    if not found:
        raise UsageError(f"There is no file in {paths}; check the path.")
    return found


def name_of(files: Sequence[Path]) -> str:
    return str(files[0]) + (f" with {len(files) - 1:,} more" if len(files) > 1 else "")


def _matching(pattern: str, folder: Path) -> list[Path]:
    """As in a shell, hidden files and folders do not match."""
    paths = (folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True)))
    return [path for path in paths if not os.path.isdir(path)]
