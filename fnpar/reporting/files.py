"""The files of a run's folder, read as far as they are sound."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fnpar import _formats, _toml

Record = dict[str, Any]

_NAMED_LINES = 5
_MAX_DEPTH = 16
_LARGEST = 1e150  # Sums and differences of what is below this stay finite.


def number(value: Any) -> float:
    """NaN for a null, and for whatever else is not a finite number."""
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def flatten(table: Mapping[str, Any], separator: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            yield key, value
        elif depth < _MAX_DEPTH:
            for inner, leaf in flatten(value, separator, depth + 1):
                yield f"{key}{separator}{inner}", leaf


def read_document(path: Path, notes: list[str], *, known_format: int) -> Record | None:
    """A JSON or TOML file's content; None if it is missing, or damaged, which `notes` is told."""
    text = _read_text(path)
    if text is None:
        return None
    try:
        content = _toml.loads(text) if path.suffix == ".toml" else json.loads(text)
        if not isinstance(content, dict):
            raise ValueError("it is not an object")
        if not is_count(content.get("format", 1)):
            raise ValueError("its format is not a whole number")
    except (ValueError, RecursionError) as error:
        notes.append(f"{path.name} is damaged: {error}.")
        return None
    _formats.require_known(path, content.pop("format", 1), known_format)
    return content


def read_lines(
    path: Path, notes: list[str], *, objection: Callable[[Record], str | None]
) -> Iterator[Record]:
    """A log's records. `notes` is told of the lines that are left out, and why."""
    lines = (_read_text(path) or "").split("\n")
    damaged = 0
    for index, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            problem = "is cut short" if index == len(lines) else "is not JSON"
        else:
            stepped = isinstance(record, dict) and is_count(record.get("step"))
            problem = (objection(record) or "") if stepped else 'has no whole "step"'
        if not problem:
            yield record
        elif (damaged := damaged + 1) <= _NAMED_LINES:
            notes.append(f"Line {index} of {path.name} {problem}, and is left out.")
    if damaged > _NAMED_LINES:
        notes.append(f"In all, {damaged:,} lines of {path.name} are left out.")


def _read_text(path: Path) -> str | None:
    if not path.is_file():
        return None
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
