"""Training a config in a folder."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax

import fnpar
from fnpar import _formats, kernels
from fnpar.checkpoints import SharedDamage
from fnpar.cluster import agreement, notes, on_first_process, watchdog
from fnpar.experiments import descriptions, folders, records, resuming
from fnpar.experiments.building import (
    Workload,
    build_growth,
    build_schedule,
    build_strategy,
    last_step,
    meshes,
    resolve,
    traffic_of,
)
from fnpar.experiments.config import Config, Table, better
from fnpar.loop import (
    EarlyStopping,
    Position,
    RunFolder,
    jsonable,
    tree_sha256,
)
from fnpar.step import memory


def train(
    config: Config,
    out: str,
    *,
    resize: bool = False,
    new_data: bool = False,
    profile: tuple[int, int] | None = None,
) -> Table:
    """Starts or resumes the run in the folder `out`, and returns its summary.

    Every process calls it, after `fnpar.init`.
    """
    facts = {key: repr(value) for key, value in config.flat().items() if key != "run.cpu_devices"}
    agreement.require_same({**facts, "--resize": str(resize), "--new-data": str(new_data)})
    folder = RunFolder(out)

    def checked(config: Config) -> Config:
        earlier = on_first_process(lambda: folders.read_earlier(folder.path))
        if earlier is None:
            return config
        return resuming.continue_from(
            earlier, config, folder=folder.path, resize=resize, new_data=new_data
        )

    with contextlib.ExitStack() as held:
        # A folder in use is refused before the slow part; a new one is made only after it, when
        # the config has proved sound.
        if on_first_process(folder.path.exists):
            held.enter_context(folder)
        config = checked(config)
        experiment = Experiment(Workload(config), config, jax.device_count())
        held.enter_context(folder)
        checked(experiment.config)  # Another run may have come and gone meanwhile.
        experiment.announce()
        return experiment.train(folder, resize=resize, new_data=new_data, profile=profile)


class Experiment:
    """A config on some devices, with its state's shapes and its step, which its seeds can share."""

    def __init__(self, workload: Workload, config: Config, devices: int) -> None:
        self.workload = workload
        self.config = resolve(config, devices=devices, epoch_size=workload.epoch_size)
        strategy, mesh = build_strategy(self.config), meshes.real_mesh(config, devices)
        replicas, schedule = self.config.run.replicas, self.config.schedule
        self.shapes = workload.task.abstract_state(strategy, mesh, replicas, schedule)
        memory.require_room_to_train(self.shapes)
        self.growth = build_growth(self.config)
        self.step = fnpar.parallelize(workload.task.train_step)
        self.kernel = kernels.resolve(strategy.kernel) if strategy.kernel else "xla"

    def announce(self) -> None:
        strategy, mesh = self.shapes.strategy, self.shapes.mesh
        kernel = f", kernel: {self.kernel}" if strategy.kernel else ""
        say(
            f"Training {self.config.model.name} on {self.config.data.name} with {strategy.name}. "
            f"Replicas: {self.shapes.replicas}, devices: {mesh.size} ({jax.default_backend()}), "
            f"processes: {jax.process_count()}{kernel}."
        )
        say(self.workload.outline())
        if self.shapes.layout.params:
            say(f"Mesh: {meshes.describe(mesh)}.")
        if stages := meshes.describe_pipeline(self.config):
            say(f"Pipeline: {stages}.")
        if warning := meshes.warning(self.config):
            say(warning)
        if strategy.kernel == "auto" and self.kernel == "xla" and kernels.unavailable_reason():
            say(f"Using the portable path: {kernels.unavailable_reason()}")

    def train(self, folder: RunFolder, *, new_data: bool = False, **options: Any) -> Table:
        """Trains to the end, and writes and returns the summary. `options` are for `fit`."""
        run, stopping = self.config.run, None
        if section := self.config.early_stopping:
            stopping = EarlyStopping(**section.model_dump(), mode=better(section.metric))
        notes.declare_replicas(self.shapes.replicas, devices=self.shapes.layout.devices)
        on_first_process(lambda: self._check(folder, new_data=new_data))
        folder.on_start = lambda first, last: self._begin(folder, first, last)
        folder.fingerprint = self.workload.description["fingerprint"]["train"]
        folder.traffic = functools.partial(traffic_of, self.config, self.workload.task)
        self._last_step: int | None = None
        self._evaluation: Mapping[str, float] | None = None
        with fnpar.Checkpointer(
            folder.path / "checkpoints",
            keep_last=run.keep_last,
            keep_every=run.keep_every,
            keep_best=run.keep_best,
            best_mode=better(run.keep_best),
        ) as checkpointer:
            fit = functools.partial(
                fnpar.fit,
                self.step,
                data=dict(self.workload.dataset.train),
                batch_size_per_replica=self.config.data.batch_size_per_replica,
                steps=run.steps,
                epochs=run.epochs,
                evaluation=self._evaluate,
                eval_every=run.eval_every,
                early_stopping=stopping,
                batch_growth=self.growth,
                directory=folder,
                checkpointer=checkpointer,
                checkpoint_every=run.checkpoint_every,
                checkpoint_seconds=run.checkpoint_seconds,
                max_skipped=run.max_skipped,
                check_drift_every=run.check_drift_every,
                tensorboard=run.tensorboard,
                identity=resuming.identity(self.config),
                new_data=new_data,
                learning_rate=build_schedule(
                    self.config.optimizer.learning_rate, self.config.schedule
                ),
                tokens_per_example=self.workload.tokens_per_example,
                **options,
            )
            state = None
            if on_first_process(checkpointer.steps):
                # Shapes spare a restart two compilations, but cannot stand in for damaged arrays.
                with contextlib.suppress(SharedDamage):
                    state = fit(state=self.shapes)
            state = fit(state=self._first_state()) if state is None else state
            if new_data and self._last_step is None:  # Only the held-out examples can be new.
                self._record(folder, int(state.step))
            return self._summarize(folder, state, checkpointer)

    def _first_state(self) -> fnpar.TrainState:
        state = self.workload.task.initial_state(self.shapes, self.config.run.seed)
        if source := self.config.warm_start:
            return fnpar.warm_start(state, **source.model_dump(), donate=True)
        return state

    def _evaluate(self, state: fnpar.TrainState) -> Mapping[str, float]:
        split, size = self.workload.dataset.validation, self.config.microbatch_size
        self._evaluation = self.workload.task.evaluate(state, split, size)
        return self._evaluation

    def _check(self, folder: RunFolder, *, new_data: bool) -> None:
        folders.require_room_for(self.config, folder.path)
        data = self.workload.description
        if new_data:
            descriptions.require_same_meaning(folder.path, data)
        else:
            descriptions.require_same(folder.path, data, self.config, descriptions.NEW_DATA)

    def _record(self, folder: RunFolder, step: int) -> None:
        if jax.process_index() == 0:
            folders.write_config(self.config, folder.path)
            descriptions.write(folder.path, self.workload.description, step)
            (folder.path / "summary.json").unlink(missing_ok=True)

    def _begin(self, folder: RunFolder, first: int, steps: int) -> None:
        """Records the config once a step has run, and so once `fit` has nothing left to refuse."""
        self._record(folder, first)
        self._last_step = steps
        schedule = self.config.schedule
        if schedule.decay != "none" and schedule.steps and steps > schedule.steps:
            say(
                f"Warning: the schedule ends at step {schedule.steps} and the run at step "
                f"{steps}; the learning rate is 0 in between. For a longer schedule, start "
                "a new run."
            )

    def _summarize(
        self, folder: RunFolder, state: fnpar.TrainState, checkpointer: fnpar.Checkpointer
    ) -> Table:
        evaluation, size = self._evaluation or self._evaluate(state), self.workload.epoch_size
        restored = Position.from_extra(checkpointer.extra)
        planned = self._last_step or last_step(self.config, size, restored)
        with watchdog.excused("hashing the parameters"):
            params_sha256 = tree_sha256(state.params)
        summary = {
            "format": _formats.RUN,
            "steps": int(state.step),
            "stopped_early": int(state.step) < planned,
            "skipped": int(state.health.skipped),
            "strategy": state.strategy.name,
            "replicas": state.replicas,
            "devices": state.mesh.size,
            "mesh": dict(state.mesh.shape),
            "processes": jax.process_count(),
            "kernel": self.kernel,
            "params_sha256": params_sha256,
            "bytes_per_step": traffic_of(self.config, self.workload.task, state).bytes,
            "eval": evaluation,
        }
        if state.accumulator:
            summary["batch_size"] = int(state.accumulator.length) * self.config.batch_size
        if self.config.run.keep_best:
            summary["best_step"] = on_first_process(checkpointer.best_step)
        records.write(folder.path / "summary.json", jsonable(summary))
        return summary


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr, flush=True)
