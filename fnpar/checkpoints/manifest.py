"""`manifest.json`: what a step holds, and the checksums of all its other files."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np
from etils import epath

from fnpar import _formats
from fnpar._errors import UsageError

FILE = "manifest.json"
ITEMS = ("params", "state", "tables")  # The folders beside it. The first two are Orbax's.

# Every version starts with these bytes, a digest of all that follows it, and the version. That is
# how a newer format is told from a flipped bit in the version's number.
_OPENING = b'{"sha256": "'
_BODY = len(_OPENING) + 64


class Damage(Exception):
    """A step's bytes are not those that were saved. Reading again will not help."""


class Leaf(TypedDict):
    name: str  # As messages print it.
    path: list[str]  # What identifies it, whichever container types hold it.
    shape: list[int]
    dtype: str
    array: str  # Its name in Orbax's store.


class Member(TypedDict):
    """One `TrainState` of the tree that was saved."""

    name: str
    step: int
    strategy: str
    replicas: int


class File(TypedDict):
    bytes: int
    crc32c: list[int]


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    members: list[Member]
    extra: Any
    metrics: dict[str, float]
    leaves: dict[str, list[Leaf]]  # By item.
    files: dict[str, File]
    format: int = _formats.CHECKPOINT
    # The rest is new in format 2.
    run: str | None = None  # The same in a step and in those that went on from it.
    launch: str | None = None  # The process that wrote it.
    model: str | None = None  # A digest of the strategies' names and the parameters' types.
    keep_last: int | None = None
    kept: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # Steps, by reason.
    # The folders that later steps may share, each with the digests of its arrays.
    parts: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)

    def brief(self) -> Manifest:
        return dataclasses.replace(self, extra=None, leaves={}, files={}, parts={})

    def files_of(self, parts: Iterable[str]) -> dict[str, File]:
        starts = tuple(f"{part}/" for part in parts)
        return {name: file for name, file in self.files.items() if name.startswith(starts)}

    def encode(self) -> bytes:
        body = (
            b'", ' + json.dumps({"format": _formats.CHECKPOINT, **vars(self)}).encode()[1:] + b"\n"
        )
        return _OPENING + hashlib.sha256(body).hexdigest().encode() + body

    @classmethod
    def read(cls, folder: epath.Path, *, any_name: bool = False) -> Manifest:
        try:
            content = (folder / FILE).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Damage(f"{FILE} is missing") from None
        if content[:_BODY] != _OPENING + hashlib.sha256(content[_BODY:]).hexdigest().encode():
            raise Damage(f"{FILE} does not match its checksum")
        fields = json.loads(content)
        _formats.require_known(f"The checkpoint {folder}", fields["format"], _formats.CHECKPOINT)
        if not any_name and str(fields["step"]) != folder.name:
            raise Damage(f"it holds step {fields['step']}")
        return cls(**{x.name: fields[x.name] for x in dataclasses.fields(cls) if x.name in fields})


def looks_ours(folder: epath.Path) -> bool:
    """Whether `folder` has a manifest that fnpar wrote, be it sound or not."""
    path = folder / FILE
    return path.is_file() and path.read_bytes().startswith(_OPENING)


def as_json(extra: Any) -> Any:
    """A copy, because the caller may change `extra` before it is written."""

    def as_python(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            return value.tolist()
        raise TypeError(f"it contains a {type(value).__name__}")

    try:
        return json.loads(json.dumps(extra, default=as_python))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`extra` cannot be stored as JSON: {error}. Use dicts, lists, strings and numbers."
        ) from None


def as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError):
            raise UsageError(
                f"The metric {name!r} is {value!r}; a checkpoint's metrics must be single numbers."
            ) from None
    return {name: value for name, value in numbers.items() if math.isfinite(value)}
