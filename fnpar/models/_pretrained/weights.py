"""From the tensors of safetensors files to a model's parameters, and back."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from fnpar._deferred import Deferred, Index
from fnpar._errors import UsageError
from fnpar.models._pretrained.source import Source, Stored

_OUTPUT = "lm_head.weight"
_STRIP = 32
_ROWS = 4096  # Of two tied tensors, so many rows are compared at a time.


class Link(NamedTuple):
    """Where a parameter is stored: as the tensor `name` of `shape`, reshaped or `transposed`.

    A stack of `layers` is one tensor for each, whose number takes the place of {} in `name`.
    """

    name: str
    shape: tuple[int, ...]
    layers: int | None = None
    transposed: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name.format(layer) for layer in range(self.layers or 1)]


Linker = Callable[[tuple[Any, ...], tuple[int, ...]], Link]
"""From a parameter's path and shape to its place. The token embedding has the path ("tokens",)."""


def filled(
    build: Callable[..., nnx.Module],
    source: Source,
    linker: Linker,
    *,
    prefix: str,
    buffers: str,
    defer: bool,
) -> Any:
    """What `build(rngs=...)` gives, with the values of `source`, which must have just its tensors.

    Args:
        prefix: What a name may start with, or not, and mean the same.
        buffers: A regular expression for the names of stored tensors that are not weights.
        defer: Whether the values are `Deferred`, and not float32 NumPy arrays.
    """
    # Unlike `nnx.eval_shape`, this needs no mesh for the annotations.
    shapes = jax.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    model, stored = nnx.clone(shapes), _by_name(source, prefix, buffers)
    params = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    links = {path: linker(path, param.get_value().shape) for path, param in params.items()}
    wanted = {name.removeprefix(prefix): x.shape for x in links.values() for name in x.names}
    embedding = links["tokens",].name.removeprefix(prefix)
    # Of two tied tensors, a file may have either or both.
    twin = None if _OUTPUT in wanted else stored.pop(_OUTPUT, None)
    if twin:
        stored.setdefault(embedding, twin)
    _require_just(wanted, stored, source)
    if twin and twin is not stored[embedding]:
        _require_tied(twin, stored[embedding])
    for path, param in params.items():
        tensors = [stored[name.removeprefix(prefix)] for name in links[path].names]
        shape = param.get_value().shape
        value = Deferred(shape, np.float32, functools.partial(_read, tensors, links[path], shape))
        param.set_value(value if defer else value.whole())
    return model


def tensors_of(model: nnx.Module, linker: Linker) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `filled`. Each is a view, of the type that the model has."""
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
        values = np.asarray(variable.get_value())
        link = linker(path, values.shape)
        for name, x in zip(link.names, values if link.layers else [values], strict=True):
            yield name, x.T if link.transposed else x.reshape(link.shape)


def _read(
    tensors: list[Stored], link: Link, shape: tuple[int, ...], index: Index, dtype: Any
) -> np.ndarray:
    """The part `index` of a parameter of `shape`, for which no more is read than that."""
    result = np.empty([part.stop - part.start for part in index], dtype)
    targets = [result]
    if link.layers:
        tensors, targets, index, shape = tensors[index[0]], list(result), index[1:], shape[1:]
    for tensor, target in zip(tensors, targets, strict=True):
        if link.transposed:
            values = tensor.read(index[::-1]).T
        elif tensor.shape == shape:
            values = tensor.read(index)
        else:
            values = tensor.read(()).reshape(shape)[index]
        with np.errstate(over="ignore", invalid="ignore"):
            _copy(values, target)
        if not np.isfinite(target).all():
            raise UsageError(
                f"{tensor.name} in {tensor.path} has values that are not finite in "
                f"{target.dtype}; use another copy, or a wider type."
            )
    return result


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    """A transposed matrix goes in strips that stay in the cache, which is four times as fast."""
    strip = _STRIP if values.flags.fnc else max(values.shape[-1], 1)
    for start in range(0, values.shape[-1], strip):
        target[..., start : start + strip] = values[..., start : start + strip]


def _by_name(source: Source, prefix: str, buffers: str) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for tensor in source.tensors():
        name = tensor.name.removeprefix(prefix)
        if name in stored:
            raise UsageError(
                f"{name} is there twice, in {stored[name].path} and in {tensor.path}; save the "
                "model again, into an empty folder."
            )
        if not re.fullmatch(buffers, name):
            tensor.require_floats()
            stored[name] = tensor
    return stored


def _require_just(
    wanted: dict[str, tuple[int, ...]], stored: dict[str, Stored], source: Source
) -> None:
    for names, problem in (
        (wanted.keys() - stored.keys(), "lack {}, which its config.json calls for"),
        (stored.keys() - wanted.keys(), "have {}, for which its config.json has no place"),
    ):
        if names:
            listed = min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            raise UsageError(
                f"The weights of {source.name} {problem.format(listed)}; use the files of one "
                "language model."
            )
    for name, shape in wanted.items():
        if (tensor := stored[name]).shape != shape:
            raise UsageError(
                f"{tensor.name} in {tensor.path} has shape {tensor.shape}, but config.json calls "
                f"for {shape}; use the config.json that came with the weights."
            )


def _require_tied(output: Stored, embedding: Stored) -> None:
    length = embedding.shape[0]
    parts = [(slice(start, min(start + _ROWS, length)),) for start in range(0, length, _ROWS)]
    if output.shape != embedding.shape or not all(
        np.array_equal(output.read(part), embedding.read(part), equal_nan=True) for part in parts
    ):
        raise UsageError(
            f"{output.name} in {output.path} differs from the token embedding, but config.json "
            "says that they are one matrix; use the config.json that came with the weights."
        )
