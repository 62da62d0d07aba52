"""Writing the export of a stored model."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.experiments.exports.stored import StoredModel, Weights
from fnpar.exporting import destination, write


def export_folder(folder: str, out: str | None, step: int | None) -> tuple[Weights, str]:
    """Exports a run, or renews an export. Returns the weights that it took, and where they went."""
    model = StoredModel(folder)
    if out is None:
        out = str(model.folder if model.export else model.folder / "export")
    if destination(out).is_relative_to((model.folder / "checkpoints").resolve()):
        raise UsageError(f"--out is {out}, among the run's checkpoints; choose another folder.")
    chosen, description, config = model.weights(step), model.description, model.config

    def forward(weights: PyTree, inputs: jax.Array) -> jax.Array:
        outputs = model.task.forward(weights["params"], weights["model_state"], inputs)
        if not description["classes"]:
            outputs = outputs.reshape(outputs.shape[0], *description["label_shape"])
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))

    write(
        forward,
        chosen.values,
        jax.ShapeDtypeStruct((1, *description["input_shape"]), description["input_dtype"]),
        out,
        files=model.files,
        source={
            "model": config.model.name,
            "compute": config.precision.compute,
            "step": chosen.step,
            "eval": chosen.metrics or None,
        },
    )
    return chosen, out
