"""Writing an export."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.export

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.data import Dataset, describe
from fnpar.exporting import lowering, manifest, tables
from fnpar.exporting.folder import destination, drafting, save_weights
from fnpar.exporting.lowering import Forward


def export(
    forward: Forward,
    weights: PyTree,
    example: PyTree,
    directory: str | os.PathLike[str],
    *,
    dataset: Dataset | None = None,
) -> None:
    """Writes a model as a folder that JAX runs without fnpar, on a CPU, a GPU or a TPU.

    The folder appears whole or not at all, and replaces only an earlier export. In a job of several
    processes, call this on one.

    Args:
        forward: `forward(weights, inputs)` gives a batch's outputs. An array that it closes over
            becomes a constant of the program.
        weights: Any pytree of arrays, such as `state.for_evaluation().params`. It may hold
            `state.tables`, for `forward` to call `lookup` on. Their optimizer's state is left out,
            and `fnpar predict` names a row number that is out of range.
        example: A batch of inputs, or its `jax.ShapeDtypeStruct`; or a dict or tuple of those. The
            length of the first axis is left open.
        directory: Where to write: a folder, or `gs://BUCKET/FOLDER`.
        dataset: The training data, whose preprocessing and class names `fnpar predict` needs.
    """
    files = {} if dataset is None else {manifest.DATA: manifest.as_json(describe(dataset))}
    write(forward, weights, example, directory, files=files, source=None)


def write(
    forward: Forward,
    weights: PyTree,
    example: PyTree,
    folder: str | os.PathLike[str],
    *,
    files: Mapping[str, bytes],
    source: Mapping[str, Any] | None,
) -> None:
    """As `export`, given further files, and what to record of the weights' origin."""
    target, checked = destination(folder), tables.of_row_numbers(weights)
    weights = tables.served(weights)
    arrays = lowering.arrays_of(weights)
    exported, forward = lowering.for_any_batch(forward, weights, arrays, example)
    files = {**files, manifest.FUNCTION: _serialized(exported)}
    if checked:
        check = lowering.lower(tables.checking(forward), weights, arrays, example)
        files[manifest.CHECK] = _serialized(check)
    (named, inputs), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    fields = {
        "source": source,
        "platforms": exported.platforms,
        "inputs": _signature(inputs),
        "outputs": _signature(jax.tree.unflatten(exported.out_tree, exported.out_avals)),
        "weights": _signature(named),
        "tables": checked,
    }
    with drafting(target) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        save_weights(arrays, draft / manifest.WEIGHTS)
        manifest.write(draft, fields, jax=jax.__version__)


def _serialized(exported: jax.export.Exported) -> bytes:
    try:
        return bytes(exported.serialize())
    except ValueError as error:
        raise UsageError(
            "The model's inputs and outputs must be arrays, or dicts, lists and tuples of them. "
            f"JAX says: {error}"
        ) from None


def _signature(tree: PyTree) -> list[dict[str, Any]]:
    """The leaves in the order of the program's arguments. None stands for the batch's size."""
    return [
        {
            "name": jax.tree_util.keystr(path, simple=True, separator="."),
            "shape": [size if isinstance(size, int) else None for size in leaf.shape],
            "dtype": str(leaf.dtype),
        }
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
