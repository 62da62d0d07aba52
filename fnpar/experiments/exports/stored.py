"""The model in the folder of a run or an export. Nothing there is written, moved or locked."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import pydantic

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import read_snapshot
from fnpar.experiments import records
from fnpar.experiments.building import Task, build_strategy, meshes
from fnpar.experiments.config import Mesh, Table, better, parse_config, parse_tables
from fnpar.exporting import EarlierExport

_FILES = ("config.toml", "data.json")
_Dtype = Annotated[str, pydantic.AfterValidator(np.dtype)]


@dataclasses.dataclass(frozen=True)
class Weights:
    values: PyTree
    """The `params` and the `model_state`, under those keys."""
    step: int
    metrics: dict[str, float]
    reason: str
    """Why it is this step."""


class _Description(pydantic.BaseModel, strict=True):
    """What a model needs of `data.json`."""

    input_shape: list[pydantic.PositiveInt]
    label_shape: list[pydantic.PositiveInt]
    input_dtype: _Dtype
    label_dtype: _Dtype
    classes: pydantic.PositiveInt | None


class StoredModel:
    """What `config.toml` and `data.json` describe, on one device whatever mesh trained it."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        if not folder or "://" in folder or not self.folder.is_dir():
            raise UsageError(f"{folder!r} is not a folder on this machine; give a run's folder.")
        self.export = EarlierExport.find(self.folder)
        if (self.folder / "compare.json").exists():
            one = min(self.folder.glob("*/*/config.toml"), default=None)
            such = f", such as {one.parent}" if one else ""
            raise UsageError(f"{folder} holds a comparison; give the folder of one run{such}.")
        for name in _FILES:
            if not (self.folder / name).is_file():
                raise UsageError(
                    f"{folder} has no {name}, so the model is unknown. Give the folder of a run "
                    "of fnpar train; for a run of your own code, call fnpar.export."
                )
        self.files = {name: (self.folder / name).read_bytes() for name in _FILES}
        tables = parse_tables(self.files["config.toml"], str(self.folder / "config.toml"))
        self.config = parse_config(tables)
        self.config.mesh = Mesh()
        if not (self.config.schedule.steps and self.config.run.replicas):
            raise UsageError(f"{self.folder / 'config.toml'} is not as fnpar train wrote it.")
        remedy = "Put back a copy, or take that of a new run of the same config."
        with records.reading(self.folder / "data.json", _formats.DATA, remedy) as description:
            _Description.model_validate(description)
        self.description: Table = description
        self.task = Task(self.config, description)

    def weights(self, step: int | None) -> Weights:
        """Those of `step`; by default the best under `run.keep_best`, or the newest sound ones."""
        if self.export is None:
            return self._from_checkpoint(step)
        if step not in (None, self.export.step):
            raise UsageError(f"The export holds step {self.export.step} alone; leave --step out.")
        values = self.export.weights(_named(*self.task.shapes), self.config.model.name)
        return Weights(
            values, self.export.step, self.export.metrics, f"anew for JAX {jax.__version__}"
        )

    def _from_checkpoint(self, step: int | None) -> Weights:
        strategy, metric = build_strategy(self.config), self.config.run.keep_best
        mesh = meshes.real_mesh(self.config, 1)
        periodic = strategy.period > 1  # A period may be half done, and finishing it takes all.
        saved = read_snapshot(
            self.folder / "checkpoints",
            lambda replicas: self.task.abstract_state(strategy, mesh, replicas),
            step=step,
            best=metric,
            best_mode=better(metric),
            weights_only=not periodic,
        )
        if saved is None:
            raise UsageError(f"{self.folder} has no checkpoint yet; export once it has saved one.")
        for bad, problem in saved.damaged.items():
            print(
                f"Warning: step {bad} is damaged, and was passed over: {problem}.", file=sys.stderr
            )
        if step is not None:
            reason = "as asked"
        elif saved.is_best:
            reason = f"the best by validation {metric}"
        else:
            unranked = f" (no checkpoint has a validation {metric})" if metric else ""
            reason = f"the newest sound checkpoint{unranked}"
        state = saved.state.synchronized() if periodic else saved.state
        return Weights(_named(state.params, state.model_state), saved.step, saved.metrics, reason)


def _named(params: PyTree, model_state: PyTree) -> PyTree:
    return {"params": params, "model_state": model_state}
