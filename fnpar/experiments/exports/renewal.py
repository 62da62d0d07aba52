"""An export's weights in a model that is built anew, for a JAX that can no longer run the old."""

from __future__ import annotations

from pathlib import Path

import jax

from fnpar._errors import UsageError
from fnpar.experiments.exports.stored import StoredModel, Weights
from fnpar.exporting import lowering, manifest


class EarlierExport(StoredModel):
    def __init__(self, folder: str) -> None:
        path = Path(folder).expanduser()
        self._manifest = manifest.read(path)
        manifest.verify(path, self._manifest)
        if manifest.CONFIG not in self._manifest["files"]:
            raise UsageError(
                f"{folder} was written by fnpar.export, so only your code has its model. Load "
                f"{manifest.WEIGHTS} there, and call fnpar.export again."
            )
        super().__init__(folder)

    def weights(self, step: int | None) -> Weights:
        source = self._manifest.get("source")
        if not isinstance(source, dict) or not {"step", "eval"} <= source.keys():
            raise manifest.damaged(self.folder, f"{manifest.FILE} does not name its source")
        if step not in (None, source["step"]):
            raise UsageError(f"The export holds step {source['step']} alone; leave --step out.")
        stored = manifest.libraries("Exporting").load_file(self.folder / manifest.WEIGHTS)
        like = dict(zip(("params", "model_state"), self.task.shapes, strict=True))
        wanted = dict(zip(lowering.names(like), jax.tree.leaves(like), strict=True))
        for name in sorted(wanted.keys() | stored.keys()):
            old, new = (x[name].shape if name in x else "missing" for x in (stored, wanted))
            if old != new:
                raise UsageError(
                    f"The weight {name} is {old} in the export, but {new} in the model "
                    f"{self.config.model.name} as it is now; restore the model's earlier code."
                )
        tree = jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])
        reason = f"anew for JAX {jax.__version__}"
        return Weights(**tree, step=source["step"], metrics=source["eval"], reason=reason)
