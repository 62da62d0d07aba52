"""Runs a folder that `fnpar export` wrote, where fnpar is not installed.

    pip install jax flatbuffers safetensors
    python serve_export.py runs/digits/export inputs.npy outputs.npy

The inputs are the model's own, after the preprocessing that the export's data.json describes. A
classifier's outputs are logits.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file


def load(folder: str | Path) -> Callable[[np.ndarray], jax.Array]:
    """The model, as a function of a batch of any size."""
    folder = Path(folder)
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["format"] != 1:
        raise ValueError(f"{folder} has format {manifest['format']}, and this loader reads 1.")
    for name, expected in manifest["files"].items():
        with open(folder / name, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                raise ValueError(f"{folder / name} does not match its checksum.")
    weights = jax.device_put(load_file(folder / "weights.safetensors"))
    programs = {  # Each compiles once for each batch size.
        name: jax.jit(jax.export.deserialize(bytearray((folder / name).read_bytes())).call)
        for name in manifest["files"].keys() & {"forward.jax", "check.jax"}
    }

    def predict(inputs: np.ndarray) -> jax.Array:
        for x in jax.tree.leaves(inputs):
            if x.dtype.kind in "iu" and (wide := x[x != x.astype(jax.typeof(x).dtype)]).size:
                raise ValueError(f"JAX would cut the input {wide[0]} to 32 bits.")
        if "check.jax" in programs:  # A sparse table reads NaN for a row that it lacks.
            number, high, low = np.asarray(programs["check.jax"](weights, inputs), np.int64)
            if number:
                table = manifest["tables"][number - 1]
                raise ValueError(f"The table {table['name']!r} has no row {high << 32 | low}.")
        return programs["forward.jax"](weights, inputs)

    return predict


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    folder, inputs, outputs = sys.argv[1:]
    np.save(outputs, load(folder)(np.load(inputs)))
