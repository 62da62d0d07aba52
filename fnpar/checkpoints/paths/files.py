"""Listing, linking, renaming and flushing, as far as each kind of storage can."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from fnpar.checkpoints.paths.buckets import BucketPath
from fnpar.checkpoints.paths.names import is_local


def entries(folder: epath.Path, within: str = "") -> Iterator[tuple[str, int | None]]:
    """The paths under `folder / within`, each with its size, or None if it is a folder.

    Hidden names are left out: file managers and NFS put such files anywhere. So are a bucket's
    folders, which are only parts of names.
    """
    if isinstance(below := folder / within, BucketPath):
        for name, info in sorted(below.objects().items()):
            if "/." not in f"/{name}":
                yield f"{within}/{name}".lstrip("/"), info["size"]
        return
    for entry in sorted(os.scandir(below), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            name = f"{within}/{entry.name}".lstrip("/")
            yield name, None if entry.is_dir() else entry.stat().st_size
            if entry.is_dir():
                yield from entries(folder, name)


def stamps(folder: epath.Path) -> dict[str, object]:
    """For each file under `folder`, something that changes when the file is written to."""
    if isinstance(folder, BucketPath):
        return {name: (x["size"], x.get("crc32c")) for name, x in folder.objects().items()}
    files = {name: size for name, size in entries(folder) if size is not None}
    return {name: (size, os.stat(folder / name).st_mtime_ns) for name, size in files.items()}


def clone(source: epath.Path, target: epath.Path, names: Iterable[str]) -> None:
    """Gives `target` these files of `source` without moving their bytes, or raises `OSError`."""

    def one(name: str) -> None:
        if isinstance(source, BucketPath):
            (source / name).copy(target / name)
        else:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(source / name, target / name)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(one, names))


def renames_folders(directory: epath.Path) -> bool:
    """Whether a folder in `directory` gets a new name at one instant, whatever it holds.

    A mounted bucket refuses that, or moves one object after another, up to some number. It is known
    by having no hard links.
    """
    if not is_local(directory):
        return False
    before, after = (directory / f".unfinished-0-{secrets.token_hex(4)}" for _ in range(2))
    try:
        before.mkdir(parents=True)
        (before / "file").write_bytes(b"")
        try:
            os.link(before / "file", before / "link")
            os.rename(before, after)
        except OSError:
            return False
        return True
    finally:
        for folder in (before, after):
            shutil.rmtree(folder, ignore_errors=True)


def flush(paths: Iterable[epath.Path]) -> None:
    """Returns when the files and folders would survive a loss of power."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_flush, filter(is_local, paths)))


def _flush(path: epath.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
