"""From a config's `[compare]` table to the runs of a comparison, all on equally many examples."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator

from fnpar._errors import UsageError
from fnpar.experiments.config import Compare, Component, Config, Contender, parse_config
from fnpar.experiments.wording import show

MAX_RUNS = 10_000

_IN_STEPS = ("steps", "eval_every", "keep_every")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a comparison."""

    strategy: str
    config: Config

    @property
    def point(self) -> dict[str, str | float | None]:
        return {
            "strategy": self.strategy,
            "replicas": self.config.run.replicas,
            "learning_rate": self.config.optimizer.learning_rate,
            "seed": self.config.run.seed,
        }

    @property
    def folder(self) -> str:
        run, rate = self.config.run, self.config.optimizer.learning_rate
        return f"{_slug(self.strategy)}/replicas{run.replicas}-rate{rate!r}-seed{run.seed}"


def trials(config: Config, *, fewest: int = 1) -> list[Trial]:
    """The runs in their order. Seeds vary fastest, since they share a compiled step.

    `fewest` is the replica count that the config's is set against, if no counts are listed.
    """
    assert config.run.replicas
    sweep, found = config.compare, list[tuple[str, Contender, tuple[int, float, int]]]()
    seeds = dict.fromkeys(sweep.seeds or [config.run.seed])
    for strategy, contender in _contenders(config):
        counts = contender.replicas or sweep.replicas or [fewest, config.run.replicas]
        rates = contender.learning_rates or sweep.learning_rates or [config.optimizer.learning_rate]
        if len(found) + len(counts) * len(rates) * len(seeds) > MAX_RUNS:
            raise UsageError(f"The comparison has over {MAX_RUNS:,} runs, the limit; try fewer.")
        points = itertools.product(sorted(set(counts)), sorted(set(rates)), seeds)
        found += [(strategy, contender, point) for point in points]
    base = config.model_copy(update={"compare": Compare()})  # Or each run would copy the lists.
    return [Trial(name, _varied(base, contender, *point)) for name, contender, point in found]


def _contenders(config: Config) -> Iterator[tuple[str, Contender]]:
    own, taken = config.strategy, dict[str, str]()
    for entry in config.compare.strategies or dict.fromkeys([own.name, "mean"]):
        if isinstance(entry, str):
            entry = Contender(name=entry, **(own.arguments if entry == own.name else {}))
        strategy = entry.label or entry.name
        if (slug := _slug(strategy)) in taken:
            raise UsageError(
                f"compare.strategies has {show(taken[slug])} and {show(strategy)}, which would "
                'share a folder; tell them apart with label = "...".'
            )
        taken[slug] = strategy
        yield strategy, entry


def _varied(config: Config, contender: Contender, replicas: int, rate: float, seed: int) -> Config:
    varied = config.model_copy(deep=True)
    varied.strategy = Component(name=contender.name, **contender.arguments)
    varied.optimizer.learning_rate = float(rate)
    if contender.batch_size_per_replica:
        varied.data.batch_size_per_replica = contender.batch_size_per_replica
    run = varied.run
    run.replicas, run.seed = replicas, seed
    before, now = config.batch_size, varied.batch_size
    if run.steps and run.steps * before < now:
        raise UsageError(
            f"The config's {run.steps} steps take {run.steps * before} examples, less than one "
            f"batch of {replicas} replicas, {now}; raise run.steps, or compare fewer replicas."
        )
    for section, key in [*((run, key) for key in _IN_STEPS), (varied.schedule, "steps")]:
        if steps := getattr(section, key):
            setattr(section, key, max(steps * before // now, 1))
    # A comparison is of final states at equal examples, and has many checkpoints to find room for.
    run.keep_best, run.keep_last, varied.early_stopping = None, 1, None
    return parse_config(varied.model_dump(exclude_none=True))


def _slug(label: str) -> str:
    return re.sub(r"[\W_]+", "_", label.casefold()).strip("_")[:60] or "_"
