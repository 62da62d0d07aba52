"""From a new file to a trained model's inputs, by the description of its training data."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.data._arrays import array_inputs
from fnpar.data._files import PathLike
from fnpar.data._inputs import Inputs, count, shapes
from fnpar.data._limits import check_limits
from fnpar.data._tables import table_inputs
from fnpar.data._text import text_inputs

_READERS: dict[Any, Any] = {
    "table": table_inputs,
    "text": text_inputs,
    "tokens": text_inputs,
    "chat": text_inputs,
}


def read_inputs(path: PathLike, description: Mapping[str, Any]) -> Inputs:
    """The examples in a file, prepared as the training examples were, in the file's order.

    Args:
        path: A file of the kind that the model was trained on. Labels are not needed.
        description: What `describe` gave for the training data. If its preprocessing is None or
            the user's own, the file must be an array of inputs that are ready for the model.

    Returns:
        `[n, *input_shape]` in `input_dtype`; if that is large, a view that is indexed by rows.
        Where those two are dicts, so is the result.
    """
    path = Path(path).expanduser()
    try:
        _formats.require_known(
            "The data's description", description.get("format", 1), _formats.DATA
        )
        kind = (description["preprocessing"] or {}).get("kind")
        if kind not in _READERS and isinstance(description["input_shape"], dict):
            raise UsageError(
                "The model takes several arrays that a function of your own has made, so fnpar "
                f"cannot read them from {path}; call the export from Python."
            )
        inputs = _READERS.get(kind, array_inputs)(path, description)
        if shapes(inputs) != description["input_shape"]:
            raise ValueError(f"it leads to examples of shape {shapes(inputs)}")
        if limits := description.get("input_limits"):
            check_limits(inputs, limits, path)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The description of the training data is damaged ({error!r}); export the run again."
        ) from error
    if not count(inputs):
        raise UsageError(f"{path} holds no examples.")
    return inputs
