"""The JSON files in the folder of a run or a comparison."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
import pydantic
from etils import epath

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.loop import write_atomically

REWRITTEN = "Move it away, and the run writes its own."


def write(path: epath.Path, record: Any) -> None:
    """Of several processes, the first does it for all."""
    if jax.process_index() == 0:
        write_atomically(path, (json.dumps(record, indent=2) + "\n").encode())


@contextlib.contextmanager
def reading(path: os.PathLike[str], version: int, remedy: str) -> Iterator[Any]:
    """The file's content. If the block finds a field missing or wrong, the file is damaged."""
    try:
        record = json.loads(epath.Path(path).read_bytes())
        _formats.require_known(path, record["format"], version)
        yield record
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        if isinstance(error, pydantic.ValidationError):
            problem = "{loc[0]}: {msg}".format(**error.errors()[0])
        raise UsageError(f"{path} is damaged, or is not fnpar's ({problem}). {remedy}") from None
