"""Writing an export."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from typing import Any

import jax

from fnpar import __version__, _formats
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.data import Dataset, describe
from fnpar.exporting import lowering, manifest
from fnpar.exporting.folder import destination, drafting
from fnpar.exporting.lowering import Forward
from fnpar.exporting.tables import served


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
            and a row number that is out of range reads NaN.
        example: A batch of inputs, or its `jax.ShapeDtypeStruct`; or a dict or tuple of those. The
            length of the first axis is left open.
        directory: Where to write: a folder, or `gs://BUCKET/FOLDER`.
        dataset: The training data, whose preprocessing and class names `fnpar predict` needs.
    """
    files = {}
    if dataset is not None:
        files[manifest.DATA] = (json.dumps(describe(dataset), indent=2) + "\n").encode()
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
    target, safetensors = destination(folder), manifest.libraries("Exporting")
    flat, arrays = lowering.flatten(forward, served(weights))
    exported = lowering.lower(flat, arrays, example)
    try:
        program = exported.serialize()
    except ValueError as error:
        raise UsageError(
            f"The model's inputs and outputs must be arrays, or dicts, lists and tuples of them. "
            f"JAX says: {error}"
        ) from None
    (named, inputs), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    with drafting(target) as draft:
        (draft / manifest.FUNCTION).write_bytes(program)
        try:
            safetensors.numpy.save_file(arrays, draft / manifest.WEIGHTS)
        except safetensors.SafetensorError as error:  # It stands for a full disk too.
            raise OSError(f"Could not write the weights of {target}: {error}") from error
        shutil.copymode(draft / manifest.FUNCTION, draft / manifest.WEIGHTS)  # It may be private.
        for name, content in files.items():
            (draft / name).write_bytes(content)
        fields = {
            "kind": manifest.KIND,
            "format": _formats.EXPORT,
            "versions": {"fnpar": __version__, "jax": jax.__version__},
            "source": source,
            "platforms": exported.platforms,
            "files": {path.name: manifest.measure(path) for path in sorted(draft.iterdir())},
            "inputs": _signature(inputs),
            "outputs": _signature(jax.tree.unflatten(exported.out_tree, exported.out_avals)),
            "weights": _signature(named),
        }
        (draft / manifest.FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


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
