"""An iterator's state as JSON, and back."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np

from fnpar._errors import UsageError


def encode(state: Any) -> Any:
    """An iterator's state as JSON, with the types that plain JSON would lose."""
    if isinstance(state, np.ndarray | np.generic) and not state.dtype.hasobject:
        np.save(file := io.BytesIO(), state, allow_pickle=False)
        kind = "array" if isinstance(state, np.ndarray) else "scalar"
        return {kind: base64.b64encode(file.getvalue()).decode()}
    if state is None or isinstance(state, str | int | float):
        return state
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, dict):
        return {"dict": [[encode(key), encode(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: [encode(item) for item in state]}
    raise UsageError(
        f"The iterator's get_state() holds a {type(state).__name__}, which a checkpoint cannot "
        "store. Use dicts, lists, tuples, strings, bytes, numbers and NumPy arrays."
    )


def decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "dict":
        return {decode(key): decode(value) for key, value in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(decode, content))
    raw = base64.b64decode(content)
    if kind == "bytes":
        return raw
    array = np.load(io.BytesIO(raw), allow_pickle=False)
    return array if kind == "array" else array[()]
