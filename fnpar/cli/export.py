"""`fnpar export`."""

from __future__ import annotations

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cli.renewal import EarlierExport
from fnpar.cli.trained import TrainedRun
from fnpar.exporting import check_free, manifest, writing


def run(args: argparse.Namespace) -> int:
    # The accelerators may be the run's own, and a TPU takes one process at a time.
    jax.config.update("jax_platforms", "cpu")
    manifest.libraries("Exporting")
    renewing = (Path(args.run).expanduser() / manifest.FILE).exists()
    trained = EarlierExport(args.run) if renewing else TrainedRun(args.run)
    default = trained.folder if renewing else trained.folder / "export"
    out = default if args.out is None else args.out
    if check_free(out).is_relative_to(Path(trained.folder, "checkpoints").resolve()):
        raise UsageError(f"--out is {out}, among the run's checkpoints; choose another folder.")
    chosen = trained.weights(args.step)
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
    print(f"Exported step {chosen.step}, {chosen.reason}, to {out}")
    return 0
