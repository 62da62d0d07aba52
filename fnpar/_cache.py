"""Where fnpar keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fnpar")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("FNPAR_CACHE") or usual)))
