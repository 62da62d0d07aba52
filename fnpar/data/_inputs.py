"""A model's inputs, which are one array or nested dicts of them, with one example in each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import Array, parts, summary_of

if TYPE_CHECKING:
    from fnpar.sparse import Bags

Inputs = Array | dict[str, Any]

IDS = "ids"  # In a dict of inputs, the key of those that are looked up in tables.


def as_keys(numbers: np.ndarray) -> np.ndarray:
    """64-bit numbers with a last axis of their high and low halves, since JAX would narrow them."""
    return np.stack([numbers >> 32, numbers], -1).astype(np.uint32)


def are_keys(ids: Any) -> bool:
    return ids.dtype == np.uint32 and ids.shape[1:][-1:] == (2,)


def are_ids(ids: Any) -> bool:
    return hasattr(ids, "dtype") and ids.dtype.kind in "iu" and ids.ndim <= 2 + are_keys(ids)


def table_ids(
    inputs: Mapping[str, Any], *, combine: Literal["mean", "sum"] = "mean"
) -> dict[str, Bags]:
    """The ids in a batch's inputs by their names, as a `fnpar.sparse.Table` takes them.

    Each gives one row for an example. It works on the host and in a step.

    Args:
        inputs: A dict with arrays of `[examples]` or `[examples, bag_size]` ids under `"ids"`. Row
            numbers are integers. Keys are uint32, with a further axis for their high and low
            halves. The id -1, which as a key has all bits set, is padding and reads zeros.
        combine: How the rows of a bag become one.
    """
    from fnpar import sparse

    def bags(x: Any) -> Bags:
        ids = sparse.Keys(x[..., 0], x[..., 1]) if are_keys(x) else x
        return sparse.bags(ids if ids.shape[1:] else ids[:, None], padding=-1, combine=combine)

    return {name: bags(x) for name, x in inputs[IDS].items()}


def each(function: Callable[[Any], Any], inputs: Inputs) -> Any:
    """As `jax.tree.map`, since reading data needs no JAX."""
    if isinstance(inputs, dict):
        return {name: each(function, value) for name, value in inputs.items()}
    return function(inputs)


def leaves(inputs: Any) -> list[Any]:
    if type(inputs) is dict and inputs and all(isinstance(name, str) for name in inputs):
        return [leaf for value in inputs.values() for leaf in leaves(value)]
    return [inputs]


def shapes(inputs: Inputs, kind: type = list) -> Any:
    """That of one example, in the place of each array."""
    return each(lambda x: kind(x.shape[1:]), inputs)


def count(inputs: Inputs) -> int:
    return len(leaves(inputs)[0])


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
