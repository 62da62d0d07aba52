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
Rows = Annotated[int, Field(ge=1, le=2**47)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Metric = Literal["loss", "accuracy", "auc"]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class Component(Section):
    """A function's name. The keys that are not listed are the function's arguments."""

    model_config = ConfigDict(extra="allow")

    name: str
    """The function to call, or your own as "package.module:function"."""

    @property
    def arguments(self) -> Table:
        return dict(self.model_extra or {})


class Data(Component):
    batch_size_per_replica: Count
    """The examples that each replica takes in a step."""


class Optimizer(Component):
    learning_rate: Amount
    """The schedule's peak. An outer optimizer's rate is constant."""
    clip_norm: Amount | None = None
    """Clip by this global norm first. Under a local strategy, each replica clips on its own."""


class Schedule(Section):
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the schedule over which the rate rises linearly."""
    decay: Literal["linear", "cosine", "none"] = "none"
    """How the rate then falls, to 0 at the schedule's end."""
    steps: Count | None = None
    """The schedule's length in steps, less skipped ones. By default, the run's at first launch."""


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    """The width of each adapter."""
    alpha: Amount | None = None
    """An adapter's output is multiplied by `alpha / rank`. By default, `alpha` is the rank."""
    targets: list[str] = ["*"]
    """Patterns of the dense layers to adapt, such as "query", as `[freeze]` has them."""
    also_train: list[str] = []
    """Patterns of the model's own parameters to train beside the adapters, such as "*norm"."""


class Freeze(Section):
    parameters: list[str]
    """Patterns, which may hold `*`. Each matches any run of the parts of a parameter's name.

    "tokens", "*norm" and "blocks.query" are patterns; the last matches "blocks.query.kernel".
    """


class RowOptimizer(Component):
    learning_rate: Amount


class Tables(Section):
    rows: Rows | dict[str, Rows]
    """The rows of every table, or of each as in `{ user = 5000, item = 300 }`.

    For keys it is the capacity, which should be twice the number of keys that are to stay.
    """
    width: Annotated[int, Field(ge=1, le=65536)]
    """The length of a row."""
    optimizer: RowOptimizer = RowOptimizer(name="adagrad", learning_rate=0.05)
    """The `name` of an optimizer of `fnpar.sparse`, and its arguments. `[schedule]` applies."""
    init: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    """A row starts uniformly between this and its negative."""
    combine: Literal["mean", "sum"] = "mean"
    """How the rows of a bag become one."""
    admit_after: Amount | None = None
    """For keys, as in `fnpar.sparse.Table`: about how often one must occur to get a row."""
    half_life: Annotated[float, Field(gt=0)] | None = None
    """For keys, the updates in which the score that protects one from eviction halves."""
    shared: bool = False
    """For keys, whether all ids go into one table, `shared`, with the sum of their rows.

    On many devices that sends far less. Keys are salted by their column's name, so those of two
    columns coincide as rarely as 64-bit hashes do. One column's keys may evict another's.
    """
    dense: bool = False
    """Whether the rows are instead ordinary parameters, which `[optimizer]` trains."""


class Mesh(Section):
    fsdp: Count = 1
    """The devices over which parameters, gradients, optimizer state and microbatches are split."""
    model: Count = 1
    """The devices for tensor parallelism, by the model's Flax annotations."""
    stage: Count = 1
    """The stages of a pipeline, each of which has its own layers on `fsdp x model` devices."""
    microbatches: Count | None = None
    """The parts in which each of `run.microbatches` flows through the stages.

    More leave the stages less idle. By default, up to four for each stage.
    """
    repeats: Count = 1
    """Above 1, the circular schedule: a microbatch goes round the stages so many times."""

    @property
    def span(self) -> int:
        return self.stage * self.fsdp * self.model


class Precision(Section):
    compute: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that parameters and real-valued inputs are cast to. Stored weights stay float32."""
    initial_scale: Amount | None = None
    """For float16, the first loss scale."""
    grow_after: Count | None = None
    """The good steps in a row after which the scale grows."""
    growth: Amount | None = None
    """The factor by which it grows."""
    shrink_after: Count | None = None
    """The skipped updates in a row after which the scale shrinks."""
    shrink: Amount | None = None
    """The factor by which it shrinks."""
    min_scale: Amount | None = None
    """The lowest scale."""


class Run(Section):
    replicas: Count | None = None
    """A multiple of the "data" axis. By default, that axis at the first launch."""
    epochs: Count | Amount | None = None
    """The run's length. Give this or `steps`; setting one with `--set` replaces the other."""
    steps: Count | None = None
    """The run's length in steps."""
    seed: Seed = 0
    """Decides the initial weights, the order of examples and dropout."""
    microbatches: Count = 1
    """The parts in which a replica works through its batch. It must divide that batch."""
    shard_gradients: bool = False
    """With `mean` and `shard_optimizer`, each device adds up only its slice of those parts.

    That takes a reduce-scatter for each part, and turns `insight` off.
    """
    eval_every: Count | None = None
    """The steps between evaluations on the validation split. The last step always has one."""
    checkpoint_every: Count = 500
    """The steps between saves. The last step is always saved."""
    checkpoint_seconds: Amount | None = None
    """Also save when this long has passed since the last save."""
    keep_last: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_every: Count | None = None
    """Also keep the steps that are multiples of this."""
    keep_best: Metric | None = None
    """Also keep the best checkpoint by this metric.

    `eval_every` then defaults to an epoch, or to `checkpoint_every` if that is shorter.
    """
    max_skipped: Count = 25
    """Give up after this many non-finite updates in a row."""
    check_drift_every: Count | None = None
    """The steps between checks that all devices hold the same parameters."""
    insight: bool = True
    """Whether to log orthogonality, noise scale and outliers."""
    insight_every: Count = 8
    """The steps between those measurements."""
    tensorboard: bool = False
    """Whether to log for TensorBoard too."""
    cpu_devices: Annotated[int, Field(ge=1, le=4096)] = 1
    """The devices in each process. Ignored on an accelerator, and where JAX's count is set."""
    deterministic: bool = False
    """Whether a GPU gives the same bits in every run, at some cost in speed."""


class EarlyStopping(Section):
    metric: Metric = "loss"
    """The validation score to watch. `run.keep_best` defaults to it."""
    patience: Count = 3
    """How many evaluations in a row may bring no improvement."""
    min_delta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """The least change that counts as an improvement."""


class BatchGrowth(Section):
    up_to: Count | None = None
    """Grow the batch, by trial, to at most this many times the first."""
    schedule: list[list[int]] | None = None
    """In place of that: pairs of the examples seen and the batch size, over all replicas."""
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    """The share by which a trial's loss may be higher."""


class WarmStart(Section):
    path: Annotated[str, Field(min_length=1)]
    """An Orbax checkpoint, a step of several, or a folder of steps, such as another run's."""
    params: bool | str = True
    """True finds the parameters by their keys, false leaves them, and a string is their key."""
    model_state: bool | str = True
    """Likewise for the model's other variables, such as BatchNorm's statistics."""
    extras: bool | str = False
    """Likewise for frozen weights."""
    tables: bool | list[str] = True
    """Whether the sparse tables start from the checkpoint's, or which of them."""
    optimizer: bool | str = False
    """Likewise for the optimizer's state."""
    step: bool | str | Annotated[int, Field(ge=0, lt=2**31)] = False
    """Likewise for the step, or the number itself. The run's length includes these steps."""


class Contender(Component):
    """A `[strategy]` table in a comparison, which may have settings of its own."""

    label: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Its name in the table, by which `--strategies` can pick it."""
    replicas: list[Count] | None = None
    """Its own replica counts."""
    learning_rates: list[Amount] | None = None
    """Its own learning rates."""
    batch_size_per_replica: Count | None = None
    """Its own batch size."""


class Compare(Section):
    strategies: list[Any] | None = None  # Each table becomes a `Contender`.
    """Names, or tables like `[strategy]`. By default, the config's and "mean"."""
    replicas: list[Count] | None = None
    """The replica counts. By default, 1 and the config's."""
    learning_rates: list[Amount] | None = None
    """The learning rates. By default, the config's."""
    seeds: list[Seed] | None = None
    """The seeds. By default, the config's."""


class Config(Section):
    format: Count = _formats.RUN
    data: Data
    """The data set: a function of `fnpar.data`, and its arguments."""
    model: Component
    """The model: a function of `fnpar.models`, and its arguments."""
    tables: Tables | None = None
    """A sparse table for each of the data's ids. The model gets their rows in the ids' place."""
    lora: Lora | None = None
    """With this section, even an empty one, the model is frozen and gets adapters to train."""
    freeze: Freeze | None = None
    """The parameters that are not trained. They are kept in the type of `precision.compute`."""
    optimizer: Optimizer
    """An optimizer of `optax` or `optax.contrib` that takes a learning rate and only gradients."""
    schedule: Schedule = Field(default_factory=Schedule)
    """The learning rate over time."""
    strategy: Component
    """A function of `fnpar.strategies`, which gets the optimizer, and its other arguments."""
    mesh: Mesh = Field(default_factory=Mesh)
    """The devices of one replica. The rest of the job's devices are the "data" axis."""
    precision: Precision = Field(default_factory=Precision)
    """The arguments of `fnpar.Precision`, which has the defaults of those left unset."""
    run: Run
    """The run's size and length, and what it evaluates, saves and logs."""
    early_stopping: EarlyStopping | None = None
    """With this section, even an empty one, the run ends once the score stops improving."""
    batch_growth: BatchGrowth | None = None
    """With this section, more and more steps make one update, as with `fnpar.BatchGrowth`."""
    warm_start: WarmStart | None = None
    """With this section, a new run starts from a checkpoint, as with `fnpar.warm_start`."""
    compare: Compare = Field(default_factory=Compare, exclude=True)
    """What `fnpar compare` varies. Its flags outrank this section, which `fnpar train` ignores."""

    @property
    def batch_size(self) -> int:
        """The examples in a step, once the number of replicas is known."""
        assert self.run.replicas
        return self.run.replicas * self.data.batch_size_per_replica

    @property
    def microbatch_size(self) -> int:
        """The examples that a replica works on at a time."""
        return self.data.batch_size_per_replica // self.run.microbatches

    def flat(self, *, defaults: bool = True) -> Table:
        """The values that are set, by their dotted keys."""
        return dict(_flatten(self.model_dump(exclude_none=True, exclude_defaults=not defaults)))

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def better(metric: str | None) -> Literal["min", "max"]:
    return "max" if metric in ("accuracy", "auc") else "min"


def _flatten(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
