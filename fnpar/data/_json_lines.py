"""JSON Lines: a JSON object on each line."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError
from fnpar.data._files import first_bytes

# After any byte-order mark. The NULs of UTF-16 and UTF-32 have been taken out.
_OBJECT = re.compile(rb'[\s\xbb\xbf\xef\xfe\xff]*+(?:\[\s*+)?\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:')
_MAX_LINE = 1 << 26
_KINDS = {list: "a list", str: "a string", dict: "an object", bool: "true or false"}


def is_json(path: Path) -> bool:
    """Whether a file starts as JSON with objects does, or is named as JSON."""
    named = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    return bool(_OBJECT.match(first_bytes(path, 4096).replace(b"\0", b""))) or named


def read_records(parts: Iterable[str], source: object) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in the text that `parts` make up, with its line. Empty lines are passed over."""
    for number, line in enumerate(_lines(parts, source), 1):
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


def _lines(parts: Iterable[str], source: object) -> Iterator[str]:
    rest, count = "", 0
    for part in parts:
        *whole, rest = (rest + part).split("\n")
        yield from whole
        count += len(whole)
        if len(rest) > _MAX_LINE:
            raise UsageError(
                f"{source}, line {count + 1}: this is longer than {_MAX_LINE:,} characters, the "
                "limit; JSON Lines has one object on each line."
            )
    yield rest


def keys_of(record: Mapping[str, Any]) -> str:
    keys = ", ".join(repr(key[:60]) for key in itertools.islice(record, 10))
    return f"the key{'s' * (len(record) > 1)} {keys}" if keys else "no keys"


def kind_of(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), "a number")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)
