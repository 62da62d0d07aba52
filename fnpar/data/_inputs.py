"""A model's inputs, which are one array or nested dicts of them, with one example in each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fnpar.data._rows import Array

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
