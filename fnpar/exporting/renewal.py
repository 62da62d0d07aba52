"""An export's weights, for a model that is built anew because JAX can no longer run the old."""

from __future__ import annotations

from pathlib import Path

import jax

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.exporting import lowering, manifest


class EarlierExport:
    """An export of a run, verified, with the `step` that it took and that step's `metrics`."""

    def __init__(self, folder: Path) -> None:
        fields = manifest.read_verified(folder)
        if manifest.CONFIG not in fields["files"]:
            raise UsageError(
                f"{folder} was written by fnpar.export, so only your code has its model. Load "
                f"{manifest.WEIGHTS} there, and call fnpar.export again."
            )
        source = fields.get("source")
        if not isinstance(source, dict) or not {"step", "eval"} <= source.keys():
            raise manifest.damaged(folder, f"{manifest.FILE} does not name its source")
        self._folder, self.step, self.metrics = folder, source["step"], source["eval"]

    @classmethod
    def find(cls, folder: Path) -> EarlierExport | None:
        return cls(folder) if (folder / manifest.FILE).exists() else None

    def weights(self, like: PyTree, model: str) -> PyTree:
        """In the structure of `like`, which has the shapes of the model called `model`."""
        stored = manifest.libraries("Exporting").numpy.load_file(self._folder / manifest.WEIGHTS)
        wanted = dict(zip(lowering.names(like), jax.tree.leaves(like), strict=True))
        for name in sorted(wanted.keys() | stored.keys()):
            old, new = (x[name].shape if name in x else "missing" for x in (stored, wanted))
            if old != new:
                raise UsageError(
                    f"The weight {name} is {old} in the export, but {new} in the model {model} as "
                    "it is now; restore the model's earlier code."
                )
        return jax.tree.unflatten(jax.tree.structure(like), [stored[name] for name in wanted])
