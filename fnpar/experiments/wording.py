"""Phrases that the config's error messages share."""

from __future__ import annotations

import difflib
import json
import unicodedata
from collections.abc import Iterable
from typing import Any

from fnpar._errors import UsageError

_LISTED = 20


def show(value: Any) -> str:
    """A config value much as TOML spells it, cut short if it is long."""
    if isinstance(value, dict):
        return "a table"
    quoted = isinstance(value, str | bool | list)
    text = json.dumps(value, default=str, ensure_ascii=False) if quoted else str(value)
    return printable(text if len(text) <= 80 else f"{text[:77]}...")


def printable(text: str) -> str:
    """A message may quote a file, whose control characters must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(
        unicodedata.normalize("NFKC", word).lower(), list(choices), n=1, cutoff=0.5
    )
    return matches[0] if matches else None


def unknown(problem: str, word: str, choices: Iterable[str]) -> UsageError:
    """The error for a `word` that is not among `choices`, naming the nearest of them."""
    choices = sorted(choices)
    guess = nearest(word, choices)
    message = f"{problem}; did you mean {guess}?" if guess else f"{problem}."
    if choices and (len(choices) <= _LISTED or not guess):
        message += f" The choices are {', '.join(choices)}."
    return UsageError(message)
