"""Writing the export of a stored model."""

from __future__ import annotations

from pathlib import Path

import jax
import jax.numpy as jnp

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.experiments.exports.renewal import EarlierExport
from fnpar.experiments.exports.stored import Weights
from fnpar.experiments.exports.trained import TrainedRun
from fnpar.exporting import check_free, manifest, writing


def export_folder(folder: str, out: str | None, step: int | None) -> tuple[Weights, str]:
    """Exports a run, or renews an export. Returns the weights that it took, and where they went."""
    manifest.libraries("Exporting")
    renewing = (Path(folder).expanduser() / manifest.FILE).exists()
    trained = EarlierExport(folder) if renewing else TrainedRun(folder)
    default = trained.folder if renewing else trained.folder / "export"
    out = str(default) if out is None else out
    if check_free(out).is_relative_to(Path(trained.folder, "checkpoints").resolve()):
        raise UsageError(f"--out is {out}, among the run's checkpoints; choose another folder.")
    chosen = trained.weights(step)
    description, config = trained.description, trained.config

    def forward(weights: PyTree, inputs: jax.Array) -> jax.Array:
        outputs = trained.task.forward(weights["params"], weights["model_state"], inputs)
        if not description["classes"]:
            outputs = outputs.reshape(outputs.shape[0], *description["label_shape"])
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))

    writing.write(
        forward,
        {"params": chosen.params, "model_state": chosen.model_state},
        jax.ShapeDtypeStruct((1, *description["input_shape"]), description["input_dtype"]),
        out,
        files=trained.files,
        source={
            "model": config.model.name,
            "compute": config.precision.compute,
            "step": chosen.step,
            "eval": chosen.metrics or None,
        },
    )
    return chosen, out
