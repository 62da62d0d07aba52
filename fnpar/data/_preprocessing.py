"""From a new file to a trained model's inputs, by the description of its training data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.data._arrays import array_inputs
from fnpar.data._files import PathLike
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import Array, parts, summary_of
from fnpar.data._tables import table_inputs
from fnpar.data._text import text_inputs

_READERS: dict[Any, Any] = {
    "table": table_inputs,
    "text": text_inputs,
    "tokens": text_inputs,
    "chat": text_inputs,
}


def read_inputs(path: PathLike, description: Mapping[str, Any]) -> Array:
    """The examples in a file, prepared as the training examples were, in the file's order.

    Args:
        path: A file of the kind that the model was trained on. Labels are not needed.
        description: What `describe` gave for the training data. If its preprocessing is None or
            the user's own, the file must be an array of inputs that are ready for the model.

    Returns:
        `[n, *input_shape]` in `input_dtype`; if that is large, a view that is indexed by rows.
    """
    path = Path(path).expanduser()
    try:
        _formats.require_known(
            "The data's description", description.get("format", 1), _formats.DATA
        )
        kind = (description["preprocessing"] or {}).get("kind")
        inputs = _READERS.get(kind, array_inputs)(path, description)
        if list(inputs.shape[1:]) != list(description["input_shape"]):
            raise ValueError(f"it leads to examples of shape {inputs.shape[1:]}")
        check_limits(inputs, description.get("input_limits", [None]), path)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The description of the training data is damaged ({error!r}); export the run again."
        ) from error
    if not len(inputs):
        raise UsageError(f"{path} holds no examples.")
    return inputs


def check_limits(inputs: Array, limits: Sequence[int | None], source: object) -> None:
    """Refuses a number that the model would look up beyond the rows of its embedding.

    `limits` has those rows for each place in a flattened example, or once for all places.
    """
    rows = np.array([np.inf if x is None else x for x in limits])
    if inputs.dtype.kind not in "iu" or rows.min() == np.inf:
        return
    if (known := summary_of(inputs)) and known.largest < rows.min():
        return
    for start, part in parts(inputs):
        values = part.reshape(len(part), -1)
        beyond = (values >= rows) | (values < -rows) | ((values == LEFT_OUT) & (rows < np.inf))
        if beyond.any():
            row, place = np.unravel_index(beyond.argmax(), beyond.shape)
            size = limits[place % len(limits)]
            raise UsageError(
                f"Example {start + row:,} of {source} has the token number {values[row, place]} at "
                f"position {place}, but the model's embedding has {size:,} rows, numbered from 0. "
                "Use a model with a larger vocabulary, or correct the data. fnpar's own language "
                "models have a row for each class of the labels."
            )
