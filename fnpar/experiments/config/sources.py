"""From a file or a shipped name, and `--set` overrides, to a config."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fnpar
from fnpar import _toml
from fnpar._errors import UsageError
from fnpar.data import decode
from fnpar.experiments.config.sections import Config, Table
from fnpar.experiments.config.validation import parse_config
from fnpar.experiments.wording import show, unknown

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 16
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """The config in a file or of a shipped name, with `overrides` such as "run.epochs=5"."""
    return parse_config(read_tables(find_config(name), overrides))


def shipped_configs() -> dict[str, Path]:
    """By name: the configs inside an installed package, or else those of the checkout."""
    package = Path(fnpar.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(name: str) -> Path:
    """The file of that name if there is one, or else the shipped config."""
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    shipped = shipped_configs()
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    path = Path(name)
    beside = [str(other) for other in path.parent.glob("*.toml")]
    raise unknown(f"{name} is neither a file nor a shipped config", name, [*shipped, *beside])


def read_tables(path: Path, overrides: Sequence[str] = ()) -> Table:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    tables = parse_tables(content, str(path))
    for override in overrides:
        _override(tables, override)
    _check_depth(tables, "--set")
    return tables


def parse_tables(content: bytes, source: str) -> Table:
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{source} is over 1 MiB, the limit for a config; is it the right file?")
    text = decode(content, source)
    try:
        tables = _toml.loads(text)
    except RecursionError:
        raise _too_deep(source) from None
    except ValueError as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        quoted = f" The line is {line[:120]!r}." if line else ""
        raise UsageError(f"{source} is not valid TOML: {error}.{quoted}") from None
    _check_depth(tables, source)
    return tables


def _check_depth(value: Any, source: str, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise _too_deep(source)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, source, depth + 1)


def _too_deep(source: str) -> UsageError:
    return UsageError(f"{source} nests tables or lists more than {_MAX_DEPTH} deep, the limit.")


def _override(tables: Table, override: str) -> None:
    key, equals, text = override.partition("=")
    *sections, name = parts = [part.strip() for part in key.split(".")]
    if not equals or not sections or not all(parts):
        raise UsageError(
            f"--set {show(override)} is not of the form section.key=value, such as run.epochs=5."
        )
    table = tables
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise UsageError(f"--set {key}: {section} is {show(table)}, and so has no keys.")
    table[name] = _parse_value(text)
    if sections == ["run"] and name in _OTHER_LENGTH:
        table.pop(_OTHER_LENGTH[name], None)


def _parse_value(text: str) -> Any:
    try:
        parsed = _toml.loads(f"value = {text}")
    except (ValueError, RecursionError):
        return text
    # A comment or a second key would drop part of what was typed.
    commented = "#" in text and not isinstance(parsed["value"], str | list | dict)
    return text if len(parsed) > 1 or commented else parsed["value"]
