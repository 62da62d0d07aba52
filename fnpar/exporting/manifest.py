"""`manifest.json`: what an export holds, and the checksums of its other files."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from etils import epath

from fnpar import __version__, _formats
from fnpar._errors import UsageError
from fnpar._extras import require

Folder: TypeAlias = Path | epath.Path  # The second in a bucket.

KIND = "fnpar-export"
TRANSFORMERS = "transformers"  # The value of "for" in an export that is not for JAX.
FILE, FUNCTION, WEIGHTS = "manifest.json", "forward.jax", "weights.safetensors"
DATA, CONFIG, CHECK = "data.json", "config.toml", "check.jax"
OPTIONAL = {DATA, CONFIG, CHECK}

_MAX_BYTES = 1 << 26


def libraries(purpose: str) -> ModuleType:
    """`safetensors` with its `numpy`, once it is known that JAX can serialize as well."""
    require("flatbuffers", extra="export", purpose=purpose)
    require("safetensors.numpy", extra="export", purpose=purpose)
    return sys.modules["safetensors"]


def measure(path: Folder) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    file: Any
    with path.open("rb") as file:
        while piece := file.read(1 << 24):  # In a bucket, each is a request.
            digest.update(piece)
            size += len(piece)
    return {"bytes": size, "sha256": digest.hexdigest()}


def as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def write(draft: Path, fields: Mapping[str, Any], **versions: str) -> None:
    """Once all other files are in `draft`."""
    opening = {
        "kind": KIND,
        "format": _formats.EXPORT,
        "versions": {"fnpar": __version__, **versions},
    }
    files = {path.name: measure(path) for path in sorted(draft.iterdir())}
    (draft / FILE).write_bytes(as_json({**opening, **fields, "files": files}))


def read(folder: Folder) -> dict[str, Any]:
    """The manifest of an export in a format that we know."""
    path = folder / FILE
    if not path.is_file():
        problem = f"has no {FILE}" if folder.is_dir() else "is not a folder"
        hint = f" Did you mean {folder / 'export'}?" * (folder / "export" / FILE).is_file()
        raise UsageError(f"{folder} {problem}; give a folder that fnpar export wrote.{hint}")
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES)
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{FILE} is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("kind") != KIND:
        raise UsageError(f"{path} is not an export's; give a folder that fnpar export wrote.")
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise damaged(folder, f"{FILE} has no format version")
    _formats.require_known(f"The export {folder}", version, _formats.EXPORT)
    return fields


def read_verified(folder: Folder) -> dict[str, Any]:
    """The manifest, provided that the other files are as it says."""
    fields = read(folder)
    if fields.get("for") == TRANSFORMERS:
        raise UsageError(
            f"{folder} is an export for transformers, which fnpar generate reads. For this "
            "command, export the run without --format."
        )
    listed = fields.get("files")
    if not isinstance(listed, dict) or set(listed) - OPTIONAL != {FUNCTION, WEIGHTS}:
        raise damaged(folder, f"{FILE} does not list its files")
    if DATA not in listed and (folder / DATA).exists():
        raise damaged(folder, f"{FILE} does not list {DATA}")
    for name, expected in listed.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        found, expected = measure(folder / name), expected if isinstance(expected, dict) else {}
        if found["bytes"] != expected.get("bytes"):
            raise damaged(folder, f"{name} has {found['bytes']} bytes, not {expected.get('bytes')}")
        if found["sha256"] != expected.get("sha256"):
            raise damaged(folder, f"{name} does not match its checksum")
    return fields


def damaged(folder: Folder, problem: str) -> UsageError:
    return UsageError(f"The export {folder} is damaged: {problem}. Copy it, or export it, again.")
