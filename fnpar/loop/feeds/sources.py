"""The kinds of data that `fit` and `evaluate` take, and examples that are read one at a time."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, named_leaves

_KINDS = "a pytree of arrays, a source with __len__ and __getitem__, or an iterable of batches"


def is_stream(data: Any) -> bool:
    """Whether `data` gives batches in turn, and not examples by their index."""
    if not _is_opaque(data):
        return False
    # Those of PyTorch and Hugging Face have a `__getitem__` that does not give examples.
    iterable_only = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    if isinstance(data, Iterator) or iterable_only:
        return True
    return isinstance(data, Iterable) and not (hasattr(data, "shape") or _is_indexed(data))


def as_rows(data: Any) -> PyTree:
    """Random-access data as a pytree whose leaves have a `shape` and take an array of indices."""
    if type(data) is list:
        return data if _holds_columns(data) else Examples(data)
    if not _is_opaque(data):
        return data
    if isinstance(data, Mapping):
        return dict(data)
    if hasattr(data, "shape") and (hasattr(data, "dtype") or not _is_indexed(data)):
        return data
    if isinstance(data, str | bytes | os.PathLike):
        remedy = "Read the file first; fnpar.data has readers."
    elif hasattr(data, "iloc"):
        remedy = "Pass a dict of its columns, each by to_numpy()."
    elif _is_indexed(data):
        return Examples(data)
    else:
        remedy = "Pass what it returns." if callable(data) else "Convert it to one of them."
    raise UsageError(f"The data is of type {type(data).__name__}, but must be {_KINDS}. {remedy}")


def as_arrays(item: Any, what: str) -> PyTree:
    """An example or a batch as NumPy arrays: copies, since a reader may reuse its buffers."""

    def is_leaf(node: Any) -> bool:
        first = node
        while isinstance(first, list) and first:
            first = first[0]
        return isinstance(first, int | float | np.generic)

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return as_arrays(dict(leaf), what)
        name = f"{what}{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            raise UsageError(f"{name} spans several processes; give this process's rows alone.")
        try:
            array = np.asarray(leaf).copy()
        except ValueError:
            raise UsageError(f"{name} has rows of different lengths; pad them.") from None
        if array.dtype.kind in "OSUTMm" or array.dtype.names:
            raise UsageError(
                f"{name} is of type {getattr(leaf, 'dtype', type(leaf).__name__)}, but devices "
                "hold only numbers; encode it or leave it out."
            )
        return array

    arrays = jax.tree.map_with_path(convert, item, is_leaf=is_leaf)
    if not jax.tree.leaves(arrays):
        raise UsageError(
            f"{what} is {item!r}, which holds no arrays. A filtered Grain MapDataset has such "
            "gaps; pass its to_iter_dataset().batch(...) instead."
        )
    return arrays


def batch_shapes(rows: PyTree, size: int) -> PyTree:
    """Those of `size` of the rows, as devices hold them. Nothing is read."""

    def batched(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, *shape), jax.dtypes.canonicalize_dtype(dtype))

    if isinstance(rows, Examples):
        return jax.tree.map(lambda x: batched(x.shape, x.dtype), rows.first)
    if not all(hasattr(x, "dtype") for x in jax.tree.leaves(rows)):
        return None
    return jax.tree.map(lambda x: batched(x.shape[1:], x.dtype), rows)


def describe_form(arrays: PyTree) -> str:
    """Names, types and shapes, as in `['x'] float32[8, 3], ['y'] int32[8]`."""
    return ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in named_leaves(arrays))


class Examples:
    """A source of single examples as one array-like, whose rows are stacked pytrees.

    Example 0 sets the form, so that every batch on every process suits one compiled step.
    """

    def __init__(self, source: Any) -> None:
        if not len(source):
            raise UsageError("The data holds no examples; pass a source with at least one.")
        if len(source) >= sys.maxsize:
            raise UsageError(
                "The data is endless, so it cannot be shuffled or counted. Leave out its repeat(), "
                "or pass an iterator of its batches."
            )
        self._source, self.is_list = source, isinstance(source, list)
        self.first = self._read(0)
        self.shape = (len(source),)
        self.dtype = describe_form(self.first)

    def __getitem__(self, indices: np.ndarray) -> PyTree:
        models, structure = flatten(self.first)
        columns = [np.empty((len(indices), *x.shape), x.dtype) for x in models]
        for row, index in enumerate(indices.tolist()):
            example = self._read(index)
            leaves, own = flatten(example)
            if own != structure or not all(map(_fits, leaves, models)):
                raise UsageError(
                    f"Example {index} has {describe_form(example)}, but example 0 has "
                    f"{self.dtype}. Give all examples the same fields, types and shapes."
                )
            for column, leaf in zip(columns, leaves, strict=True):
                column[row] = leaf
        return structure.unflatten(columns)

    def _read(self, index: int) -> PyTree:
        try:
            example = self._source[index]
        except Exception as error:  # Whatever the user's source raises goes on, with a note.
            error.add_note(f"Raised by the data's example {index}.")
            raise
        return as_arrays(example, f"Example {index}")


def _fits(leaf: np.ndarray, model: np.ndarray) -> bool:
    """Whether `leaf` can stand in a column of `model`s and lose no more than a float's rounding."""
    if leaf.shape != model.shape:
        return False
    if leaf.dtype == model.dtype:
        return True
    if leaf.dtype.kind == "c":
        return model.dtype.kind == "c"
    with np.errstate(all="ignore"):
        cast = leaf.astype(model.dtype)
    if model.dtype.kind == "f":
        return np.array_equal(np.isfinite(cast), np.isfinite(leaf))
    return np.array_equal(cast, leaf)


def _is_opaque(data: Any) -> bool:
    """Whether JAX sees no container in `data`. It looks one level deep, whatever the size."""
    return not jax.tree_util.is_tree_node(type(data))


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _holds_columns(items: list[Any]) -> bool:
    """Tells `[inputs, labels]` from a list of examples, and refuses what could be either."""
    if not items or not all(getattr(x, "shape", ()) for x in items):
        return False
    if len({(tuple(x.shape), getattr(x, "dtype", None)) for x in items}) == 1:
        raise UsageError(
            f"The data is a list of {len(items)} arrays of shape {tuple(items[0].shape)}, which "
            "could be examples, batches or columns. Pass np.stack(data) for examples, iter(data) "
            "for batches, or tuple(data) for columns such as inputs and labels."
        )
    return True
