"""The settings that change a step's speed, and no more than the rounding of what it computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from fnpar import kernels, rules, strategies
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import default_bucket_bytes
from fnpar.experiments.building import Task, build_strategy, meshes
from fnpar.experiments.config import Config, Table, factories, parse_config
from fnpar.step import TrainState, memory

TIMED_PERIOD = 8
"""A longer period is timed as this one. The steps and the sync are timed apart, so it scales."""


def nested(changes: Table, tables: Table | None = None) -> Table:
    """`tables`, or new ones, with the values at their dotted keys."""
    tables = {} if tables is None else tables
    for key, value in changes.items():
        *path, name = key.split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return tables


def changed(config: Config, changes: Table) -> Config:
    return parse_config(nested(changes, config.model_dump(exclude_none=True)))


def takes(config: Config, argument: str) -> bool:
    """Whether the strategy has that argument. Of a user's own, its meaning would be unknown."""
    return any(path == "strategy" and argument in known for path, _, known in _parts(config))


def steady(config: Config) -> tuple[Config, int]:
    """A config whose first steps are like the later ones of this, and this one's period."""
    changes: Table = {}
    for path, table, _ in _parts(config):
        changes |= {f"{path}.warmup_steps": 0} if "warmup_steps" in table else {}
        changes |= {f"{path}.adaptive": False} if "adaptive" in table else {}
        if isinstance(ramp := table.get("sparsity"), list):
            changes[f"{path}.sparsity"] = ramp[-1:]
    period = build_strategy(changed(config, changes)).period
    if period > TIMED_PERIOD and takes(config, "period"):
        changes["strategy.period"] = TIMED_PERIOD
    return changed(config, changes), period


def candidates(config: Config, state: TrainState, *, microbatches: bool) -> list[Table]:
    """One change in each. The keys take turns, and values near the config's come first."""
    options = dict(_of_exchange(config, state))
    if microbatches:
        options["run.microbatches"] = _divisors_near(
            config.run.microbatches, config.data.batch_size_per_replica
        )
        if config.mesh.stage > 1:
            now = meshes.schedule(config).microbatches
            options["mesh.microbatches"] = _divisors_near(now, config.microbatch_size)
    each = [
        [{key: x} for x in values if _is_sound(config, {key: x})] for key, values in options.items()
    ]
    return [x for turn in itertools.zip_longest(*each) for x in turn if x]


def why_microbatches_matter(task: Task, state: TrainState) -> str | None:
    """What the model does, as far as that shows without running it."""
    if jax.tree.leaves(state.model_state):
        return "keeps statistics, as BatchNorm does"

    def forward(params: PyTree, others: PyTree, inputs: PyTree) -> jax.Array:
        if state.precision:
            params, inputs = state.precision.cast((params, inputs))
        model = task.model(params, others)
        model.train()
        return model(inputs)

    traced = jax.make_jaxpr(forward)(*task.shapes, task.embeddings.looked_up)
    return "draws random numbers, as dropout does" if _draws(traced.jaxpr) else None


def _of_exchange(config: Config, state: TrainState) -> Iterator[tuple[str, list[Any]]]:
    # Every bucket of this size or more holds all leaves.
    whole = 4 * memory.bytes_per_device(state.params)
    for path, table, known in _parts(config):
        if "bucket_bytes" in known:
            now = table.get("bucket_bytes") or default_bucket_bytes(state.layout.devices)
            sizes = 4 * now, now // 4, 16 * now, now // 16
            yield f"{path}.bucket_bytes", [x for x in sizes if x and min(now, x // 4) < whole]
        if "kernel" in known and state.strategy.kernel and not kernels.unavailable_reason():
            # "native" would keep the config from running where there is none.
            yield f"{path}.kernel", ["auto" if table.get("kernel") == "xla" else "xla"]


def _parts(config: Config) -> Iterator[tuple[str, Table, set[str]]]:
    """The strategy and its rules, if they are fnpar's: the path, the keys set and those known."""

    def walk(path: str, table: Table, package: Any) -> Iterator[tuple[str, Table, set[str]]]:
        if factory := factories.exported(package).get(table.get("name", "")):
            yield path, table, set(factories.parameters(factory))
            for key, inner in table.items():
                if isinstance(inner, dict):
                    yield from walk(f"{path}.{key}", inner, rules)

    return walk("strategy", config.strategy.model_dump(), strategies)


def _divisors_near(now: int, total: int) -> list[int]:
    """The others that are nearest to a half, twice, a quarter and four times `now`."""
    others = [n for n in range(1, total + 1) if total % n == 0 and n != now]

    def nearest(wanted: float) -> int:
        return min(others, key=lambda n: abs(math.log(n / wanted)))

    wanted = [x for x in (now / 2, 2 * now, now / 4, 4 * now) if others and 0.5 < x < 2 * total]
    return list(dict.fromkeys(map(nearest, wanted)))


def _is_sound(config: Config, changes: Table) -> bool:
    try:
        build_strategy(new := changed(config, changes))
        return not meshes.warning(new) or bool(meshes.warning(config))
    except UsageError:
        return False


def _draws(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in ("random_bits", "random_gamma", "rng_bit_generator")
        or any(map(_draws, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
