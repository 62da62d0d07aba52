"""The model that the `config.toml` and `data.json` of a run or an export describe."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.experiments.building import Task
from fnpar.experiments.config import Mesh, parse_config, parse_tables

_FILES = ("config.toml", "data.json")
_Dtype = Annotated[str, pydantic.AfterValidator(np.dtype)]


@dataclasses.dataclass(frozen=True)
class Weights:
    params: PyTree
    model_state: PyTree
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
    """On one device, whichever mesh it was trained on."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        if not folder or "://" in folder or not self.folder.is_dir():
            raise UsageError(f"{folder!r} is not a folder on this machine; give a run's folder.")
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
        self.description = _parse_description(self.files["data.json"], self.folder / "data.json")
        self.task = Task(self.config, self.description)


def _parse_description(content: bytes, path: Path) -> dict[str, Any]:
    try:
        description = json.loads(content)
        _formats.require_known(path, description["format"], _formats.DATA)
        _Description.model_validate(description)
        return description
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = str(error)
        if isinstance(error, pydantic.ValidationError):
            problem = "{loc[0]}: {msg}".format(**error.errors()[0])
        raise UsageError(
            f"{path} is damaged ({problem}). Put back a copy, or take that of a new run of the "
            "same config."
        ) from None
