"""From a function and a tree of weights to named arrays and a program for any batch size."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree

_PLATFORMS = ("cpu", "cuda", "tpu")
# Code such as `len(x)` needs the batch's size as a number, and fails in many ways without one.
_UNTRACEABLE = (
    jax.errors.InconclusiveDimensionOperation,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    AssertionError,
    RuntimeError,
)

Forward = Callable[[PyTree, PyTree], PyTree]
Arrays = dict[str, np.ndarray]


def names(weights: PyTree) -> list[str]:
    """What the leaves are called in an export."""
    taken = {"__metadata__": None}  # Which safetensors keeps for itself.
    for path, _ in jax.tree.leaves_with_path(weights):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "weights"
        if path and isinstance(path[-1], jax.tree_util.GetAttrKey):
            name = name.removesuffix(".value")  # The box of a Flax variable.
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)[1:]


def arrays_of(weights: PyTree) -> Arrays:
    """A flat dict, which a loader can build without the model's classes. Keys become their bits."""
    leaves = (jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(weights))
    return {name: _on_host(name, x) for name, x in zip(names(weights), leaves, strict=True)}


def lower(
    forward: Forward, weights: PyTree, arrays: Arrays, example: PyTree
) -> jax.export.Exported:
    """`forward` as a function of `arrays`, for all platforms, with the batch's size left open."""
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    exporter = jax.export.export(jax.jit(_of_arrays(forward, weights)), platforms=_PLATFORMS)
    with _without_source_paths():
        return exporter(shapes, _batch_like(example, batch))


def for_any_batch(
    forward: Forward, weights: PyTree, arrays: Arrays, example: PyTree
) -> tuple[jax.export.Exported, Forward]:
    """What `lower` gives for `forward`, or else for its map over examples; and which it was."""
    leaves = jax.tree.leaves(example)
    if not leaves or not all(getattr(leaf, "shape", ()) for leaf in leaves):
        raise UsageError(
            "example must be a batch of inputs: arrays or jax.ShapeDtypeStructs, whose first axis "
            "counts the examples."
        )

    def one_by_one(weights: PyTree, inputs: PyTree) -> PyTree:
        batches_of_one = jax.tree.map(lambda x: x[:, None], inputs)
        outputs = jax.vmap(forward, (None, 0))(weights, batches_of_one)
        return jax.tree.map(lambda x: x.squeeze(1), outputs)

    whole = _of_arrays(forward, weights)
    jax.eval_shape(whole, arrays, _batch_like(example, 2))  # A plain mistake is raised as it is.
    try:
        return lower(forward, weights, arrays, example), forward
    except _UNTRACEABLE as error:
        reason = str(error).strip().partition("\n")[0]
    try:
        exported = lower(one_by_one, weights, arrays, example)
    except _UNTRACEABLE as error:
        raise UsageError(
            f"jax.export cannot export the model for {', '.join(_PLATFORMS)}: {error}\nUse only "
            "portable JAX operations in it, and no callback or custom call."
        ) from error
    if not _agree(whole, _of_arrays(one_by_one, weights), arrays, example):
        raise UsageError(
            f"The model cannot be traced for every batch size at once ({reason}), and its outputs "
            "for an example depend on the rest of the batch. Put it in evaluation mode, and write "
            "x.shape[0] for len(x)."
        )
    return exported, one_by_one


def _of_arrays(forward: Forward, weights: PyTree) -> Forward:
    olds, structure = jax.tree.flatten(weights)

    def flat(arrays: PyTree, inputs: PyTree) -> PyTree:
        leaves = [
            jax.random.wrap_key_data(arrays[name], impl=jax.random.key_impl(old))
            if _is_key(old)
            else arrays[name]
            for name, old in zip(names(weights), olds, strict=True)
        ]
        return forward(jax.tree.unflatten(structure, leaves), inputs)

    return flat


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note in each operation the file that it came from, and exports get passed on."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _on_host(name: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise UsageError(
            f"The weight {name} is split over several processes; gather it, or restore a "
            "checkpoint in one process and export there."
        )
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise UsageError(
            f"The weight {name} is a {type(leaf).__name__}, but every leaf must be an array; let "
            "forward close over the rest."
        )
    # safetensors stores an array's memory as it lies, whatever its strides.
    array = np.asarray(leaf)
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def _batch_like(example: PyTree, size: Any) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (size, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)
        ),
        example,
    )


def _agree(first: Forward, second: Forward, weights: Arrays, example: PyTree) -> bool:
    """On a batch of made-up inputs, to the precision of bfloat16."""
    random = np.random.default_rng(0)

    def made_up(like: jax.ShapeDtypeStruct) -> np.ndarray:
        values = random.normal(size=like.shape)
        inexact = jnp.issubdtype(like.dtype, jnp.inexact)
        return (values if inexact else values > 0).astype(like.dtype)

    inputs = jax.tree.map(made_up, _batch_like(example, 3))
    results = jax.jit(lambda *args: (first(*args), second(*args)))(weights, inputs)

    def close(*pair: jax.Array) -> bool:
        a, b = (np.asarray(x, np.float64) for x in pair)
        tolerance = 0.02 * np.abs(a[np.isfinite(a)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance, equal_nan=True)

    return jax.tree.all(jax.tree.map(close, *results))
