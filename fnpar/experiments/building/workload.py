"""A config's data and model, which the runs of a comparison share, and the length of its run."""

from __future__ import annotations

import contextlib
import logging

import jax

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.cluster import agreement, watchdog
from fnpar.data import IDS, check_limits, describe, is_language, load_tokenizer, stored_tokenizer
from fnpar.experiments.building import meshes
from fnpar.experiments.building.task import Task, load_dataset
from fnpar.experiments.config import Config, Table
from fnpar.experiments.wording import show
from fnpar.loop import Position, fingerprint
from fnpar.step import memory

_QUICKLY_TRACED = 64  # Layers.


def resolve(config: Config, *, devices: int, epoch_size: int) -> Config:
    """`config` with the defaults that depend on the machine and the data written out."""
    config = config.model_copy(deep=True)
    run = config.run
    side_by_side = meshes.axis_sizes(config, devices)["data"]
    run.replicas = run.replicas or side_by_side
    config.schedule.steps = config.schedule.steps or last_step(config, epoch_size)
    if config.early_stopping:
        run.keep_best = run.keep_best or config.early_stopping.metric
    if run.keep_best:
        epoch = max(epoch_size // config.batch_size, 1)
        run.eval_every = run.eval_every or min(epoch, run.checkpoint_every)
    return config


def last_step(config: Config, epoch_size: int, start: Position | None = None) -> int:
    """Where the run ends, unless it stops early, if it goes on from `start`."""
    run = config.run
    return (start or Position(0, 0)).last_step(
        steps=run.steps, epochs=run.epochs, epoch_size=epoch_size, batch_size=config.batch_size
    )


def _require_room_for_layers(config: Config, description: Table) -> None:
    """Tracing all layers of a very deep transformer takes long, so their size is that of one."""
    layers = getattr(config.model, "layers", None)
    if config.model.name != "transformer" or type(layers) is not int or layers <= _QUICKLY_TRACED:
        return
    shallow = {"model": config.model.model_copy(update={"layers": 1}), "lora": None, "freeze": None}
    params, _ = Task(config.model_copy(update=shallow), description).shapes
    size = layers * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params["blocks"]))
    each, device = size // config.mesh.span, jax.local_devices()[0]
    memory.require_room(f"A model of {layers:,} layers", each, jax.sharding.Mesh([device], "data"))


def _require_own_tokenizer(config: Config, description: Table) -> None:
    """Many vocabularies have one size, such as Llama 2's and Mistral's."""
    weights, named = getattr(config.model, "weights", None), getattr(config.data, "tokenizer", None)
    if config.model.name not in ("llama", "gpt2") or not weights or weights == named:
        return
    own = None
    if ours := stored_tokenizer(description):
        with contextlib.suppress(UsageError):  # The weights may have come without one.
            own = load_tokenizer(weights)
    if ours and own and not ours.is_like(own):
        raise UsageError(
            f"The data's tokenizer numbers most tokens otherwise than that of {weights}; set "
            f"data.tokenizer = {show(weights)}. To teach the model a new one, put the weights in a "
            "folder with that."
        )


class Workload:
    """The data and the model."""

    def __init__(self, config: Config) -> None:
        if config.run.tensorboard:  # Before there is a folder to leave behind.
            require("tensorboardX", extra="tensorboard", purpose="run.tensorboard")
        if jax.process_index() > 0:  # All read the same, so one process's warnings are enough.
            logging.getLogger("fnpar.data").setLevel(logging.ERROR)
        self.dataset = load_dataset(config.data)
        self.description = describe(self.dataset)
        with watchdog.excused("fingerprinting the data"):
            splits = {"train": self.dataset.train, "validation": self.dataset.validation}
            prints = {name: fingerprint(dict(split)) for name, split in splits.items()}
        agreement.require_same({f"the {name} data": str(x) for name, x in prints.items()})
        self.description["fingerprint"] = prints
        self.epoch_size = self.description["train_examples"]
        _require_room_for_layers(config, self.description)
        self.task = Task(config, self.description)
        self.task.scoring.require("run.keep_best", config.run.keep_best)
        if config.early_stopping:
            self.task.scoring.require("early_stopping.metric", config.early_stopping.metric)
        _require_own_tokenizer(config, self.description)
        limits = self.description["input_limits"] = self.task.input_limits()
        for name in ("train", "validation"):
            check_limits(getattr(self.dataset, name)["inputs"], limits, f"the {name} split")

    @property
    def tokens_per_example(self) -> int | None:
        return self.dataset.input_shape[0] if is_language(self.description) else None

    def outline(self) -> str:
        """What was made of the data, lest a label of the wrong kind go unseen."""
        data, stored = self.dataset, self.dataset.preprocessing or {}
        task = f"{data.classes:,} classes" if data.classes else "regression"
        if data.classes and data.class_names:
            task += f" {show(list(data.class_names))}"
        features = stored.get("features", ()) if stored.get("kind") == "table" else ()
        counts = ", ".join(
            f"{show(x['name'])} {x['distinct']:,}" for x in features if "distinct" in x
        )
        ids = counts and f" Different ids: {counts}."
        train, held = (len(split["labels"]) for split in (data.train, data.validation))
        shape = self.description["input_shape"]
        inputs = f"inputs of shape {shape}"
        if isinstance(shape, dict) and IDS in shape:
            inputs = "ids" + (
                f" and values of shape {shape['values']}" if "values" in shape else ""
            )
        return f"Data: {train:,} examples to train on and {held:,} held out, {inputs}, {task}.{ids}"
