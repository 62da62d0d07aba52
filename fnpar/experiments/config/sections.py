"""The config's sections and keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field

from fnpar import _formats

Table = dict[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class Component(Section):
    """A factory's name. Keys that a subclass does not declare are the factory's arguments."""

    model_config = ConfigDict(extra="allow")

    name: str

    @property
    def arguments(self) -> Table:
        return dict(self.model_extra or {})


class Data(Component):
    batch_size_per_replica: Count


class Optimizer(Component):
    learning_rate: Amount
    clip_norm: Amount | None = None


class Schedule(Section):
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    decay: Literal["linear", "cosine", "none"] = "none"
    steps: Count | None = None


class Mesh(Section):
    """The devices of one replica. The rest of the job's devices are the "data" axis."""

    fsdp: Count = 1
    model: Count = 1


class Precision(Section):
    """The arguments of `fnpar.Precision`, which has the defaults of those left unset."""

    compute: Literal["float32", "bfloat16", "float16"] = "float32"
    initial_scale: Amount | None = None
    grow_after: Count | None = None
    growth: Amount | None = None
    shrink_after: Count | None = None
    shrink: Amount | None = None
    min_scale: Amount | None = None


class Run(Section):
    replicas: Count | None = None
    epochs: Count | Amount | None = None
    steps: Count | None = None
    seed: Seed = 0
    microbatches: Count = 1
    eval_every: Count | None = None
    checkpoint_every: Count = 500
    checkpoint_seconds: Amount | None = None
    keep_last: Count = 3
    keep_every: Count | None = None
    keep_best: Literal["loss", "accuracy"] | None = None
    max_skipped: Count = 25
    check_drift_every: Count | None = None
    insight: bool = True
    insight_every: Count = 8
    tensorboard: bool = False
    cpu_devices: Annotated[int, Field(ge=1, le=4096)] = 1


class EarlyStopping(Section):
    metric: Literal["loss", "accuracy"] = "loss"
    patience: Count = 3
    min_delta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class Contender(Component):
    """A `[strategy]` table, with what this strategy is tried at if not that of the others."""

    label: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    replicas: list[Count] | None = None
    learning_rates: list[Amount] | None = None
    batch_size_per_replica: Count | None = None


class Compare(Section):
    strategies: list[Any] | None = None
    """Names, or `Contender`s."""
    replicas: list[Count] | None = None
    learning_rates: list[Amount] | None = None
    seeds: list[Seed] | None = None


class Config(Section):
    format: Count = _formats.RUN
    data: Data
    model: Component
    optimizer: Optimizer
    schedule: Schedule = Field(default_factory=Schedule)
    strategy: Component
    mesh: Mesh = Field(default_factory=Mesh)
    precision: Precision = Field(default_factory=Precision)
    run: Run
    early_stopping: EarlyStopping | None = None
    compare: Compare = Field(default_factory=Compare, exclude=True)

    @property
    def microbatch_size(self) -> int:
        """The examples that a replica works on at a time."""
        return self.data.batch_size_per_replica // self.run.microbatches

    def flat(self) -> Table:
        """The values that are set, by their dotted keys."""
        return dict(_flatten(self.model_dump(exclude_none=True)))

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def better(metric: str | None) -> Literal["min", "max"]:
    return "max" if metric == "accuracy" else "min"


def _flatten(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
