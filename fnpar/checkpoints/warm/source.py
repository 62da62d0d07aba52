"""An Orbax checkpoint of any making: one tree, a step of several items, or a folder of steps."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import arrays, checksums, manifest, paths
from fnpar.checkpoints.store import Store
from fnpar.cluster import on_first_process, together

Path = tuple[str, ...]

_STEP = re.compile(r"(?:[A-Za-z]+_)?([0-9]+)")  # Orbax allows a prefix, as Flax's `checkpoint_7`.


class Source:
    """All processes make one together.

    Attributes:
        folder: The folder of the one step that is read.
        step: The number in that folder's name, if there is one.
        leaves: What it holds, by path. In a step of several items, a path starts with the item.
    """

    def __init__(self, path: epath.PathLike) -> None:
        name, items, ours = on_first_process(lambda: _locate(paths.absolute(path)))
        self.folder = paths.absolute(name)
        step = self.folder.parent if items == [""] and not _number(self.folder) else self.folder
        self.step = int(number) if (number := _number(step)) else None
        self._whole, self._unverified = step, set(manifest.ITEMS if ours else ())
        if step.name.isdecimal():  # Of a renamed step, such as `damaged-3`, the sound items serve.
            for item in manifest.ITEMS:
                self.verify(item)
        self.leaves: dict[Path, arrays.Stored] = {}
        self._items: dict[Path, str] = {}

        def survey() -> None:
            for item in items:
                for keys, leaf in arrays.outline(self.folder / item).items():
                    keys = (item, *keys) if item else keys
                    self.leaves[keys], self._items[keys] = leaf, item

        together(survey, list)

    def read(self, wanted: Sequence[tuple[Path, Any]], *, park: bool = False) -> list[Any]:
        """For each path and template, what `arrays.placed` finishes. No path may come twice."""
        values: dict[Path, Any] = {}
        items = dict.fromkeys(self._items[path] for path, _ in wanted)
        for item in items:
            self.verify(item or self.folder.name)

        def read() -> None:
            for item in items:
                own = {path: like for path, like in wanted if self._items[path] == item}
                names = [self.leaves[path].name for path in own]
                found = arrays.read(self.folder / item, names, list(own.values()), park)
                values.update(zip(own, found, strict=True))

        together(read, list)
        return [values[path] for path, _ in wanted]

    def verify(self, item: str) -> None:
        """Raises if fnpar wrote the item, and it has changed since."""

        def check() -> None:
            try:
                listed = manifest.Manifest.read(self._whole, any_name=True).files
                files = {name: x for name, x in listed.items() if name.startswith(f"{item}/")}
                checksums.check_listing(self._whole, files)
                checksums.check_contents(self._whole, files)
            except manifest.Damage as damage:
                raise UsageError(f"The checkpoint {self._whole} is damaged: {damage}.") from None

        if item in self._unverified:
            together(check, list)
            self._unverified.remove(item)


def is_plain_orbax(store: Store, step: int | None) -> bool:
    """Whether the folder, or its step, has a checkpoint, and fnpar has written none there."""
    if step is None and not all(map(store.is_foreign, store.candidates())):
        return False
    with contextlib.suppress(UsageError):
        folder = store.directory if step is None else store.folder(step)
        return not _locate(folder)[2] and (step is None or store.is_foreign(step))
    return False


def _locate(folder: epath.Path) -> tuple[str, list[str], bool]:
    """The newest step at or under `folder`, its items, and whether fnpar wrote it."""
    if arrays.is_checkpoint(folder):
        return str(folder), [""], manifest.looks_ours(folder.parent)
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    steps = sorted((x for x in children if _number(x)), key=lambda x: int(_number(x)))
    for step in reversed(steps):
        if _is_complete(step):
            return _locate(step)
    if items := [x.name for x in children if "." not in x.name and arrays.is_checkpoint(x)]:
        return str(folder), items, manifest.looks_ours(folder)
    if (folder / "checkpoints").is_dir():
        return _locate(folder / "checkpoints")
    raise UsageError(
        f"There is no Orbax checkpoint in {folder}. Give a folder that has a file named _METADATA, "
        "or a step of such folders, or the folder of those steps."
    )


def _is_complete(step: epath.Path) -> bool:
    """Orbax renames a step when it is complete, and in a bucket adds a file."""
    if not step.is_dir() or (step.parent / f".unfinished-{step.name}").exists():
        return False
    done = (manifest.FILE, "commit_success.txt")
    return paths.is_local(step) or any((step / name).exists() for name in done)


def _number(folder: epath.Path) -> str:
    return found[1] if (found := _STEP.fullmatch(folder.name)) else ""
