"""TOML from users' files, in time and memory that grow only with its length."""

import re
import tomllib
from typing import Any

# tomllib keeps every prefix of a dotted key, which for one of 400 kB takes hundreds of gigabytes.
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_PART}[ \t]*+\.[ \t]*+){{64}}", re.MULTILINE)


def loads(text: str) -> dict[str, Any]:
    """As `tomllib.loads`. Too deep a key raises `RecursionError`, as too deep a list does."""
    if _LONG_KEY.search(text):
        raise RecursionError("a dotted key has over 64 parts")
    return tomllib.loads(text)
