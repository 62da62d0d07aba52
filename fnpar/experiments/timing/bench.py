"""Compiles a config's step with some changes, and times it on the job's devices.

There is one state in memory, which each step takes over from the last and donates as in a run.
All processes make the same calls here, and get the same times or the same `UsageError`.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cluster import agreement, together, watchdog
from fnpar.experiments.building import Task, Workload, build_growth, build_strategy, meshes
from fnpar.experiments.config import Config, Table
from fnpar.experiments.timing import link, settings
from fnpar.experiments.timing.contest import Budget
from fnpar.loop import read_batches
from fnpar.step import (
    DATA_AXIS,
    ParallelStep,
    TrainState,
    accumulating,
    memory,
    parallelize,
    reduce_steps,
    unreduced,
    with_room,
    without_waiting,
)

T = TypeVar("T")

_TURN_SECONDS = 0.25
_HELD_BATCHES, _LONGEST_INTERVAL = 4, 16
_REMEDY = "Use a smaller batch or model, or more microbatches."
_HEADROOM = 1.1  # A run also evaluates and saves.
# By the type that the model computes in. Accelerators multiply float32 with fewer bits.
_ROUNDING = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-3}


class Pace(NamedTuple):
    """The seconds that each step takes, and those that a sync adds to one."""

    step: float
    sync: float = 0.0

    def seconds(self, period: int) -> float:
        return self.step + self.sync / period


class Variant(NamedTuple):
    """The config with some changes, as far as that takes no memory."""

    changes: Table
    config: Config
    task: Task
    shapes: TrainState
    period: int
    """That of a run. The strategy of `shapes` may have a shorter one."""


@dataclasses.dataclass(eq=False)
class Program:
    """A variant's compiled step, or its gradients alone."""

    bench: Bench
    variant: Variant
    step: ParallelStep
    traced: jax.stages.Traced
    cycle: int
    """The steps from one sync to the next."""
    cycles: int = 1
    turn_seconds: float = 0.0

    @property
    def changes(self) -> Table:
        return self.variant.changes

    def turn(self) -> float:
        return self.pace().seconds(self.variant.period)

    def pace(self) -> Pace:
        """Of one turn on the slowest process, which also sets the length of the next."""
        times = agreement.gather(self.bench.using_state(self._time))
        between, whole = (max(each) / self.cycles for each in zip(*times, strict=True))
        self.cycles = math.ceil(_TURN_SECONDS / whole)
        insight = self.variant.shapes.insight
        if insight and self.cycle == 1 < self.cycles and insight.every <= _LONGEST_INTERVAL:
            self.cycles += -self.cycles % insight.every  # So that it measures alike in all turns.
        self.turn_seconds = self.cycles * whole
        if self.cycle == 1:
            return Pace(whole)
        step = min(between / (self.cycle - 1), whole / self.cycle)
        return Pace(step, whole - self.cycle * step)

    def _time(self) -> tuple[float, float]:
        """The seconds between syncs, and in all. As in `fit`, the host waits only at a sync."""
        run = functools.partial(self.bench.run, self)
        progress = self.variant.shapes.strategy.progress
        state = self.bench.state(self.variant)
        run(-int(progress(state.strategy_state).phase) % self.cycle if progress else 0)
        link.line_up()
        between, began = 0.0, time.perf_counter()
        if self.cycle == 1:
            run(self.cycles)
        else:
            for _ in range(self.cycles):
                start = time.perf_counter()
                run(self.cycle - 1)
                between += time.perf_counter() - start
                run(1)
        return between, time.perf_counter() - began


class Bench:
    """For a config whose defaults are resolved."""

    def __init__(self, workload: Workload, config: Config) -> None:
        self.config, self._workload = config, workload
        self.mesh = meshes.real_mesh(config, jax.device_count())
        self._state: TrainState | None = None
        self._programs: set[str] = set()
        self._own_bytes = 0
        self.original = self.variant({})
        self._batches = self._read()
        self._first = _on_all(lambda: next(self._batches))

    def variant(self, changes: Table) -> Variant:
        config, period = settings.steady(settings.changed(self.config, changes))
        task, strategy = Task(config, self._workload.description), build_strategy(config)
        shapes = task.abstract_state(strategy, self.mesh, config.run.replicas, config.schedule)
        shapes = with_room(shapes) if build_growth(config) else shapes
        _on_all(lambda: memory.require_room_to_train(shapes))
        return Variant(changes, config, task, shapes, period)

    def step(self, variant: Variant, *, like: Program | None = None) -> Program:
        """If the step is to be `like` some gradients, it must arrive at their loss."""
        step, cycle = parallelize(variant.task.train_step), variant.shapes.strategy.period
        step = unreduced(step) if cycle > 1 else without_waiting(step)  # As `fit` has it.
        program = self._compiled(variant, step, cycle)
        batch = self._in_blocks(variant) if like else self._first
        expected = like and self._once(like, batch)
        found = self._once(program, batch)
        if expected:
            found = reduce_steps([found], variant.shapes.layout)[0] if cycle > 1 else found
            wanted = float(expected["total"]) / max(float(expected["weight"]), 1e-30)
            rounding = _ROUNDING[self.config.precision.compute]
            if not math.isclose(float(found["loss"]), wanted, rel_tol=rounding):
                raise UsageError(f"It changes the loss, from {wanted:.6g} to {found['loss']:.6g}.")
        program.pace()
        return program

    def gradients(self) -> Program:
        """A step that ends before the exchange and the optimizer, and leaves the state as it is."""

        def gradients(state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
            result = self.original.task.gradients(state, batch)
            rows = [x for _, x in result.tables.values()] if state.tables else []
            # Unless they are read, XLA does not compute them.
            size = sum(jnp.abs(x).sum() for x in jax.tree.leaves((result.grads, rows)))
            weight = jnp.float32(1) if result.weight is None else result.weight
            total = jnp.where(weight > 0, weight * result.loss, 0)
            return state, {"total": total, "weight": weight, "size": size}

        program = self._compiled(self.original, parallelize(gradients), 1)
        self._once(program, self._first)
        program.pace()
        return program

    def state(self, variant: Variant) -> TrainState:
        """The state's arrays under that variant's strategy. If there are none, they are made."""
        if self._state is None:
            self._state = variant.task.initial_state(variant.shapes, self.config.run.seed)
            if variant.shapes.accumulator:  # A batch that grows is timed at its first size.
                self._state = accumulating(self._state, 1)
        return jax.tree.unflatten(jax.tree.structure(variant.shapes), jax.tree.leaves(self._state))

    def release(self) -> None:
        """Frees the state at once, whatever still refers to it."""
        for leaf in jax.tree.leaves(self._state):
            leaf.delete()
        self._state = None

    def close(self) -> None:
        self._batches.close()
        self.release()

    def using_state(self, action: Callable[[], T]) -> T:
        """A step that runs out of memory takes the state with it, and perhaps the reader."""
        try:
            return _on_all(action)
        except UsageError:
            self.close()
            self._batches = self._read()
            raise

    def run(self, program: Program, steps: int, batches: Sequence[PyTree] = ()) -> PyTree:
        """Queues steps, waits for them, and gives the last one's metrics."""
        self._state, metrics = self.state(program.variant), None
        for batch in itertools.islice(batches or self._batches, steps):
            self._state, metrics = program.step(self._state, batch)
        with watchdog.waiting():
            return jax.block_until_ready((self._state, metrics))[1]

    def _once(self, program: Program, batch: PyTree) -> PyTree:
        return self.using_state(lambda: self.run(program, 1, [batch]))

    def _in_blocks(self, variant: Variant) -> PyTree:
        """Copies of two examples, which only the finer of the two splits keeps apart.

        Parts of a random batch are so alike that a model that mixes its examples might pass.
        """
        both = self.config, variant.config
        rows = min(x.microbatch_size // meshes.schedule(x).microbatches for x in both)
        order = np.arange(self.config.batch_size) // rows % 2 * (self._workload.epoch_size - 1)
        (batch,) = read_batches(dict(self._workload.dataset.train), [order], self.mesh)
        return batch

    def _compiled(self, variant: Variant, step: ParallelStep, cycle: int) -> Program:
        traced = step.trace(self.using_state(lambda: self.state(variant)), self._first)
        lowered = traced.lower()
        digest = agreement.broadcast(hashlib.sha256(lowered.as_text().encode()).hexdigest())
        if digest in self._programs:
            raise UsageError("It makes no difference to the program.")
        self._programs.add(digest)
        _on_all(lambda: self._require_room(lowered.compile(), variant))
        return Program(self, variant, step, traced, cycle)

    def _require_room(self, compiled: jax.stages.Compiled, variant: Variant) -> None:
        """Found out before any collective, in which the others would wait for one that failed."""
        size = memory.bytes_to_run(compiled)
        if not variant.changes:
            memory.require_room("The step", size, self.mesh, _REMEDY)
            self._own_bytes = max(self._own_bytes, size)
        elif size > self._own_bytes:
            size = int(_HEADROOM * size)
            memory.require_room("The step", size, self.mesh, _REMEDY)
            mebibytes = max(size - memory.bytes_per_device(variant.shapes), 0) >> 20
            places = self.mesh.local_devices
            jax.block_until_ready([jnp.zeros((mebibytes, 2**20), "u1", device=x) for x in places])

    def _read(self) -> Generator[PyTree, None, None]:
        """Read ahead as in a run, where a faster step is of no use if it must wait for its data."""
        size, data = self.config.batch_size, dict(self._workload.dataset.train)
        example = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(data))
        held = _HELD_BATCHES * size * example // self.mesh.shape[DATA_AXIS]
        what = f"Reading a batch of {size:,} examples"
        _on_all(lambda: memory.require_room(what, held, self.mesh, "Use a smaller batch."))
        random = np.random.default_rng(0)
        order = (random.integers(self._workload.epoch_size, size=size) for _ in itertools.count())
        return read_batches(data, order, self.mesh)


def paces(
    programs: Sequence[Program], budget: Budget, turns: int, seconds: float = 0
) -> list[Pace]:
    """The medians of so many turns or `seconds`, whichever is more, as far as there is time.

    There is one turn at least.
    """
    rounds = []
    while True:
        rounds.append([x.pace() for x in programs])
        each = sum(x.turn_seconds for x in programs)
        seconds -= each
        if (len(rounds) >= turns and seconds < each) or budget.left() <= each:
            return [Pace(*own) for own in np.median(rounds, axis=0).tolist()]


def _on_all(action: Callable[[], T]) -> T:
    """This process's result, unless memory has run out on any."""
    results: list[T] = []

    def act() -> None:
        with memory.running_out("The step", _REMEDY):
            results.append(action())

    together(act, len)
    return results.pop()
