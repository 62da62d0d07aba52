"""The values of a config.json, each checked as it is asked for."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError


@dataclasses.dataclass(frozen=True)
class Settings:
    """`values` stand in the file `path`, under `prefix`. `model` is what messages call ours."""

    path: Path
    values: Mapping[str, Any]
    model: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        return dataclasses.replace(self, values={**defaults, **self.values})

    def require_spelling(self, keys: Collection[str]) -> None:
        for key in self.values.keys() - keys:
            if (meant := key.strip().lower()) in keys:
                raise UsageError(f"{self.path} has the key {key!r}; spell it {meant}.")

    def choice(self, key: str, *implemented: Any) -> Any:
        """One of the values that are implemented, of which the first is the default."""
        value = self.get(key, implemented[0])
        if value not in implemented:
            raise UsageError(
                f"{self._stated(key)}, but fnpar's {self.model} implements only "
                f"{' or '.join(map(show, implemented))}; use another model."
            )
        return implemented[implemented.index(value)]

    def integer(self, key: str, limit: int, *, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= limit:
            raise UsageError(
                f"{self._stated(key)}, but needs an integer from {least} to {limit:,}."
            )
        return value

    def number(self, key: str, *, default: float | None = None) -> float:
        value = default if self.get(key) is None else self.get(key)
        if not (value and type(value) in (int, float) and 0 < value < math.ldexp(1, 127)):
            raise UsageError(f"{self._stated(key)}, but needs a number above 0.")
        return float(value)

    def table(self, key: str) -> Settings:
        values = {} if self.get(key) is None else self.get(key)
        if not isinstance(values, dict):
            raise UsageError(f"{self._stated(key)}, but needs an object, or null.")
        return dataclasses.replace(self, values=values, prefix=f"{self.prefix}{key}.")

    def _stated(self, key: str) -> str:
        name = self.prefix + key
        return f"{self.path} has " + (
            f"{name} = {show(self.get(key))}" if key in self else f"no {name}"
        )


def show(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
