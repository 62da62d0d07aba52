"""The shipped `slow_links_*` configs, as objects that one process can run many times."""

from collections.abc import Sequence

import jax

import fnpar
from benchmarks import safeguard
from fnpar.data import Dataset, describe
from fnpar.experiments.building import Task, build_strategy, load_dataset, resolve
from fnpar.experiments.config import Config, find_config, parse_config, read_tables

_tasks: dict[str, tuple] = {}


def dictionary(context: int, path: str = "/usr/share/dictd/gcide.dict.dz") -> Dataset:
    """Rows of Debian's dict-gcide, of up to 32 letters."""
    train, validation = (
        {"inputs": x[:, :context].astype("i4"), "labels": y[:, :context].astype("i4")}
        for x, y in safeguard.prose(path)
    )
    return Dataset(train=train, validation=validation, classes=safeguard.LETTERS)


def read_config(name: str, settings: Sequence[str] = ()) -> Config:
    return parse_config(read_tables(find_config(f"slow_links_{name}"), settings))


class Method:
    """Trains as `fnpar train slow_links_NAME` does, but writes nothing and compiles only once."""

    def __init__(self, name: str, settings: Sequence[str] = ()) -> None:
        config = read_config(name, settings)
        key = repr((config.data, config.model))
        if key not in _tasks:
            dataset = load_dataset(config.data)
            _tasks[key] = dataset, Task(config, describe(dataset))
        self.dataset, self.task = _tasks[key]
        examples = len(self.dataset.train["labels"])
        self.config = resolve(config, devices=1, epoch_size=examples)
        self.steps = self.config.schedule.steps
        self.strategy = build_strategy(self.config)
        self.step = fnpar.parallelize(self.task.train_step)

    def create(self, seed: int = 0) -> fnpar.TrainState:
        params, model_state = self.task.initialize(jax.random.key(seed))
        options = {"replicas": self.config.run.replicas, "model_state": model_state, "seed": seed}
        return fnpar.TrainState.create(params, self.strategy, **options)

    def train(self, state: fnpar.TrainState, until: int) -> fnpar.TrainState:
        size, data = self.config.data.batch_size_per_replica, dict(self.dataset.train)
        return fnpar.fit(
            self.step, state, data, batch_size_per_replica=size, steps=until, progress=False
        )

    def accuracy(self, state: fnpar.TrainState) -> float:
        """On the test set, in percent."""
        return 100 * self.task.evaluate(state, self.dataset.validation, 1250)["accuracy"]

    def loss(self, state: fnpar.TrainState) -> float:
        return self.task.evaluate(state, self.dataset.validation, 128)["loss"]
