"""Integer inputs that lie beyond the embedding in which a model looks them up."""

from __future__ import annotations

from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._inputs import IDS, Inputs
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import parts, summary_of


def check_limits(inputs: Inputs, limits: Any, source: object, *names: str) -> None:
    """Refuses a number that the model would look up beyond the rows of its embedding.

    For each array, `limits` has those rows for each place in a flattened example, or once for all.
    """
    if isinstance(inputs, dict):
        for name, value in inputs.items():
            check_limits(value, limits[name], source, *names, name)
        return
    rows, are_ids = np.array([np.inf if x is None else x for x in limits]), names[:1] == (IDS,)
    if inputs.dtype.kind not in "iu" or rows.min() == np.inf:
        return
    if (known := summary_of(inputs)) and known.largest < rows.min():
        return
    for start, part in parts(inputs):
        values = part.reshape(len(part), -1)
        beyond = (values >= rows) | (values < (-1 if are_ids else -rows))
        beyond |= (values == LEFT_OUT) & (rows < np.inf)
        if not beyond.any():
            continue
        row, place = np.unravel_index(beyond.argmax(), beyond.shape)
        example, size = f"Example {start + row:,} of {source}", limits[place % len(limits)]
        if are_ids:
            raise UsageError(
                f"{example} has the row number {values[row, place]} for {names[-1]!r}, but that "
                f"table has {size:,} rows, numbered from 0. Correct the data, or train with more "
                "tables.rows or with keys."
            )
        raise UsageError(
            f"{example} has the token number {values[row, place]} at position {place}"
            f"{''.join(f' of {x!r}' for x in names[::-1])}, but the model's embedding has {size:,} "
            "rows, numbered from 0. Use a model with a larger vocabulary, or correct the data. "
            "fnpar's own language models have a row for each class of the labels."
        )
