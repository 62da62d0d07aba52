"""Reading an export: to run it on batches, or to renew it once JAX can no longer run it."""

from __future__ import annotations

import json
import math
import operator
import shlex
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.data import count
from fnpar.exporting import lowering, manifest
from fnpar.exporting.manifest import Folder
from fnpar.exporting.tables import served
from fnpar.sparse import require_none

_VALUES_IN_A_BATCH = 1 << 21
_LARGEST_BATCH = 1024
# What JAX, and flatbuffers below it, raise on a program that another version has laid out.
_UNREADABLE = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, struct.error)


class Model:
    """An export that maps its data's inputs to one array, with a row for each example."""

    def __init__(self, folder: Folder) -> None:
        fields = manifest.read_verified(folder)
        manifest.libraries("Reading an export")
        self._folder, self._fields = folder, fields
        program = self._program(manifest.FUNCTION)
        (_, inputs), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        outputs = jax.tree.unflatten(program.out_tree, program.out_avals)
        takes_file = hasattr(inputs, "shape") or (folder / manifest.DATA).exists()
        rows = jax.tree.leaves(inputs)[0].shape[:1]
        if not takes_file or getattr(outputs, "shape", ())[:1] != rows:
            raise UsageError(
                f"The export {folder} does not map one array to one array with a row for each "
                "example, which is all that fnpar predict handles; call it from Python."
            )
        self.output_shape: tuple[int, ...] = outputs.shape[1:]
        self.description = _description(folder, inputs, outputs)
        self._weights = jax.device_put(_weights(folder))
        self._call = jax.jit(program.call)
        is_checked = manifest.CHECK in fields["files"]
        self._check = jax.jit(self._program(manifest.CHECK).call) if is_checked else None

    def outputs(self, inputs: Any) -> Iterator[np.ndarray]:
        """By batches, whose inputs and outputs take a few megabytes, or are a single example."""
        values = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(inputs))
        widest = max(values, math.prod(self.output_shape), 1)
        size = min(max(_VALUES_IN_A_BATCH // widest, 1), _LARGEST_BATCH)
        for start in range(0, count(inputs), size):
            batch = jax.tree.map(operator.itemgetter(slice(start, start + size)), inputs)
            try:
                outputs = np.asarray(self._call(self._weights, batch))
                note = self._check and self._check(self._weights, batch).tolist()
            except (ValueError, NotImplementedError) as error:
                raise _incompatible(self._folder, self._fields, error) from None
            if note and note[0]:
                require_none(note, **self._fields["tables"][note[0] - 1])
            yield outputs

    def _program(self, name: str) -> jax.export.Exported:
        try:
            program = jax.export.deserialize(bytearray((self._folder / name).read_bytes()))
            program.mlir_module()  # Only this parses the operations, which may be unknown.
        except _UNREADABLE as error:
            raise _incompatible(self._folder, self._fields, error) from None
        return program


def read_source(folder: Folder) -> dict[str, Any] | None:
    """The "step" and "eval" of a run's export, which is verified; None if `folder` is no export."""
    if not (folder / manifest.FILE).exists():
        return None
    fields = manifest.read_verified(folder)
    if manifest.CONFIG not in fields["files"]:
        raise UsageError(
            f"{folder} was written by fnpar.export, so only your code has its model. Load "
            f"{manifest.WEIGHTS} there, and call fnpar.export again."
        )
    source = fields.get("source")
    if not isinstance(source, dict) or not {"step", "eval"} <= source.keys():
        raise manifest.damaged(folder, f"{manifest.FILE} does not name its source")
    return {"step": source["step"], "eval": source["eval"]}


def read_weights(folder: Folder, like: PyTree, model: str) -> PyTree:
    """In the structure of `like`, which has the shapes of the model called `model`."""
    stored, like = _weights(folder), served(like)
    wanted = dict(zip(lowering.names(like), jax.tree.leaves(like), strict=True))
    for name in sorted(wanted.keys() | stored.keys()):
        old, new = (x[name].shape if name in x else "missing" for x in (stored, wanted))
        if old != new:
            raise UsageError(
                f"The weight {name} is {old} in the export, but {new} in the model {model} as it "
                "is now; restore the model's earlier code."
            )
    return jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])


def _weights(folder: Folder) -> dict[str, np.ndarray]:
    safetensors, path = manifest.libraries("Reading an export").numpy, folder / manifest.WEIGHTS
    if isinstance(path, Path):
        return safetensors.load_file(path)
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as source:  # It reads files only.
        shutil.copyfileobj(source, copy, 1 << 24)
        copy.flush()
        return safetensors.load_file(copy.name)


def _description(folder: Folder, inputs: Any, outputs: Any) -> dict[str, Any]:
    """The training data's; or, if there is none, one for inputs and outputs as they are."""
    if (folder / manifest.DATA).exists():
        return json.loads((folder / manifest.DATA).read_bytes())
    return {
        "input_shape": list(inputs.shape[1:]),
        "input_dtype": inputs.dtype.name,
        "label_shape": list(outputs.shape[1:]),
        "classes": None,
        "class_names": None,
        "preprocessing": None,
    }


def _incompatible(folder: Folder, fields: dict[str, Any], error: Exception) -> UsageError:
    versions = fields.get("versions")
    theirs = versions.get("jax") if isinstance(versions, dict) else "of an unknown version"
    again = "call fnpar.export again"
    if manifest.CONFIG in fields["files"]:
        again = f"renew it with: fnpar export {shlex.quote(str(folder))}"
    return UsageError(
        f"JAX {jax.__version__} cannot run the export {folder}, which JAX {theirs} wrote. Use that "
        f"version, or {again}\nJAX says: {str(error)[:500]}"
    )
