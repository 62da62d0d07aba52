"""`manifest.json`: what a step holds, and the checksums of all its other files."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any, TypedDict

from etils import epath

from fnpar import _formats

FILE = "manifest.json"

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
    leaves: dict[str, list[Leaf]]  # By item: "params" and "state".
    files: dict[str, File]

    def encode(self) -> bytes:
        body = (
            b'", ' + json.dumps({"format": _formats.CHECKPOINT, **vars(self)}).encode()[1:] + b"\n"
        )
        return _OPENING + hashlib.sha256(body).hexdigest().encode() + body

    @classmethod
    def read(cls, folder: epath.Path) -> Manifest:
        try:
            content = (folder / FILE).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Damage(f"{FILE} is missing") from None
        if content[:_BODY] != _OPENING + hashlib.sha256(content[_BODY:]).hexdigest().encode():
            raise Damage(f"{FILE} does not match its checksum")
        fields = json.loads(content)
        _formats.require_known(f"The checkpoint {folder}", fields["format"], _formats.CHECKPOINT)
        if str(fields["step"]) != folder.name:
            raise Damage(f"it holds step {fields['step']}")
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
