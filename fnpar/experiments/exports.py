"""From the folder of a run, or of an earlier export, to an export.

The model is built anew on one device, whatever mesh trained it. None of a run's files is written,
moved or locked.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from fnpar import _formats, exporting
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import SharedDamage, read_snapshot
from fnpar.experiments import descriptions, records
from fnpar.experiments.building import Task, batch_like, build_strategy, meshes, variables
from fnpar.experiments.config import Config, Mesh, Table, better, parse_config, parse_tables
from fnpar.step import TrainState

_FILES = ("config.toml", descriptions.FILE)
_Shape = list[pydantic.PositiveInt]
_Dtype = Annotated[str, pydantic.AfterValidator(np.dtype)]


class _Description(pydantic.BaseModel, strict=True):
    """What a model needs of `data.json`."""

    input_shape: _Shape | dict[str, Any]
    label_shape: _Shape
    input_dtype: _Dtype | dict[str, Any]
    label_dtype: _Dtype
    classes: pydantic.PositiveInt | None


class Saved:
    """The folder of a run or of its export, with the model rebuilt but its weights not yet read."""

    def __init__(self, name: str) -> None:
        self.folder = folder = exporting.folder_named(name)
        if not name or not folder.is_dir():
            raise UsageError(f"{name!r} is not a folder; give a run's folder.")
        self.earlier = exporting.read_source(folder)
        self.files = _read_files(folder)
        tables = parse_tables(self.files["config.toml"], str(folder / "config.toml"))
        self.config = config = parse_config(tables)
        config.mesh = Mesh()
        if not (config.schedule.steps and config.run.replicas):
            raise UsageError(f"{folder / 'config.toml'} is not as fnpar train wrote it.")
        remedy = "Put back a copy, or take that of a new run of the same config."
        with records.reading(folder / descriptions.FILE, _formats.DATA, remedy) as description:
            _Description.model_validate(description)
            batch_like(description, "input")
        self.description, self.task = description, Task(config, description)

    def require_writable(self, out: str) -> None:
        if exporting.destination(out).is_relative_to((self.folder / "checkpoints").resolve()):
            raise UsageError(f"--out is {out}, among the run's checkpoints; choose another folder.")

    def read(self, step: int | None) -> tuple[PyTree, Table, str]:
        """The weights, what to record of their source, and why it is that step."""
        config, earlier = self.config, self.earlier
        if not earlier:
            weights, source, reason = _from_checkpoint(self.folder, config, self.task, step)
        elif step in (None, earlier["step"]):
            tables = _template(config, self.task, 1).tables if config.tables else {}
            params, model_state = self.task.shapes
            like = _named(params, model_state, tables)
            weights = exporting.read_weights(self.folder, like, config.model.name)
            source, reason = earlier, f"anew for JAX {jax.__version__}"
        else:
            raise UsageError(f"The export holds step {earlier['step']} alone; leave --step out.")
        source = {"model": config.model.name, "compute": config.precision.compute} | source
        return weights, source, reason


def export_folder(name: str, out: str | None, step: int | None) -> str:
    """Exports a run, or renews an export. Returns a sentence on which step it took, and why."""
    saved = Saved(name)
    folder, files, description, task = saved.folder, saved.files, saved.description, saved.task
    if out is None:
        out = str(folder if saved.earlier else folder / "export")
    saved.require_writable(out)
    weights, source, reason = saved.read(step)
    if not saved.earlier:
        files[descriptions.FILE] = descriptions.at_step(folder, source["step"])

    def forward(weights: PyTree, inputs: PyTree) -> jax.Array:
        inputs = task.embeddings.lookup(weights.get("tables", {}), inputs)
        outputs = task.forward(weights["params"], weights["model_state"], inputs)
        if not description["classes"]:
            outputs = outputs.reshape(outputs.shape[0], *description["label_shape"])
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))

    example = batch_like(json.loads(files[descriptions.FILE]), "input")
    exporting.write(forward, weights, example, out, files=files, source=source)
    return f"Exported step {source['step']}, {reason}, to {out}"


def _read_files(folder: exporting.Folder) -> dict[str, bytes]:
    """Those that describe the model, which an export carries along."""
    if (folder / "compare.json").exists():
        one = min(folder.glob("*/*/config.toml"), default=None)
        such = f", such as {one.parent}" if one else ""
        raise UsageError(f"{folder} holds a comparison; give the folder of one run{such}.")
    for name in _FILES:
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}, so the model is unknown. Give the folder of a run of "
                "fnpar train; for a run of your own code, call fnpar.export."
            )
    return {name: (folder / name).read_bytes() for name in _FILES}


def _from_checkpoint(
    folder: exporting.Folder, config: Config, task: Task, step: int | None
) -> tuple[PyTree, Table, str]:
    """The weights, their "step" and "eval", and why it is that step."""
    metric, template = config.run.keep_best, functools.partial(_template, config, task)
    shapes = template(1)
    # Finishing a period that is half done takes the optimizers' state, and so does an average.
    whole = shapes.strategy.period > 1 or shapes.keeps_average
    read = functools.partial(
        read_snapshot,
        folder / "checkpoints",
        step=step,
        best=metric,
        best_mode=better(metric),
        weights_only=not whole,
    )
    try:
        saved = read(template)
    except SharedDamage:
        frozen = task.initial_state(shapes, config.run.seed).extras
        saved = read(lambda replicas: dataclasses.replace(template(replicas), extras=frozen))
        print("Warning: the frozen weights are damaged, and were loaded anew.", file=sys.stderr)
    if saved is None:
        raise UsageError(f"{folder} has no checkpoint yet; export once it has saved one.")
    for bad, problem in saved.damaged.items():
        print(f"Warning: step {bad} is damaged, and was passed over: {problem}.", file=sys.stderr)
    if step is not None:
        reason = "as asked"
    elif saved.is_best:
        reason = f"the best by validation {metric}"
    else:
        unranked = f" (no checkpoint has a validation {metric})" if metric else ""
        reason = f"the newest sound checkpoint{unranked}"
    state = saved.state.for_evaluation() if whole else saved.state
    source = {"step": saved.step, "eval": saved.metrics or None}
    return _named(*variables(state), state.tables), source, reason


def _template(config: Config, task: Task, replicas: int) -> TrainState:
    return task.abstract_state(build_strategy(config), meshes.real_mesh(config, 1), replicas)


def _named(params: PyTree, model_state: PyTree, tables: PyTree) -> PyTree:
    return {"params": params, "model_state": model_state} | ({"tables": tables} if tables else {})
