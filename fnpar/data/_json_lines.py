"""JSON Lines: a JSON object on each line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError
from fnpar.data._files import first_bytes

# After any byte-order mark. The NULs of UTF-16 and UTF-32 have been taken out.
_OBJECT = re.compile(rb'[\s\xbb\xbf\xef\xfe\xff]*+(?:\[\s*+)?\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:')
_KINDS = {list: "a list", str: "a string", dict: "an object", bool: "true or false"}


def is_json(path: Path) -> bool:
    """Whether a file starts as JSON with objects does, or is named as JSON Lines."""
    named = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    return bool(_OBJECT.match(first_bytes(path, 4096).replace(b"\0", b""))) or named


def records(lines: Iterable[str], source: object) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its line. Empty lines are passed over."""
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().lstrip("\ufeff")) or line == "\x1a":
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            cause = str(error)[:100]
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
            problem = f"this is not a whole JSON object ({cause})"
        else:
            if isinstance(record, dict):
                yield number, record
                continue
            problem = f"this is {kind_of(record)} in JSON, and not an object"
        remedy = "; `jq -c '.[]'` makes that of a JSON list" if line.startswith("[") else ""
        raise UsageError(
            f"{source}, line {number}: {problem}. JSON Lines has one object on each line{remedy}."
        )


def kind_of(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), "a number")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)
