"""`fit`: the loop round a parallelized step."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from etils import epath
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.cluster import agreement, preemption, watchdog
from fnpar.training.batches import count_examples, read_batches
from fnpar.training.consistency import check_drift
from fnpar.training.deferral import DeferredMetrics, merged
from fnpar.training.folder import RunFolder
from fnpar.training.journal import Journal
from fnpar.training.position import Position
from fnpar.training.profiling import ProfileWindow
from fnpar.training.records import check_names
from fnpar.training.sampling import shuffled_batches
from fnpar.training.state import TrainState
from fnpar.training.step import ParallelStep
from fnpar.training.timer import SharedTimer

if TYPE_CHECKING:
    from fnpar.training.checkpoints import Checkpointer

Step = Callable[[Any, PyTree], tuple[Any, PyTree]]
Evaluation = Callable[[Any], Mapping[str, float]]

# Reading `state.health` waits for the devices, so it is done no more often than this.
_STEPS_BETWEEN_HEALTH_CHECKS = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepReport:
    """What `fit` gives its callbacks after each step, on every process.

    Attributes:
        step: The steps taken so far, earlier attempts included.
        steps: The step at which the run will end.
        state: The new state. The next step donates its arrays, so copy what you keep.
        metrics: The step's metrics, as device arrays: reading one waits for the step to finish.
        evaluation: The evaluation of this state, if one was due.
    """

    step: int
    steps: int
    state: Any
    metrics: PyTree
    evaluation: Mapping[str, float] | None


class Stopped(SystemExit):
    """Raised by `fit` after SIGTERM or Ctrl-C, once all processes have saved the same step.

    Left alone it ends the program with the signal's exit code, so that the code after `fit` never
    takes an unfinished run for a finished one.

    Attributes:
        state: The state at the stop, from which another `fit` goes on.
    """

    def __init__(self, code: int, state: Any) -> None:
        super().__init__(code)
        self.state = state


def fit(
    step: Step,
    state: Any,
    data: PyTree,
    *,
    batch_size_per_replica: int,
    steps: int | None = None,
    epochs: float | None = None,
    evaluation: Evaluation | None = None,
    eval_every: int | None = None,
    callbacks: Sequence[Callable[[StepReport], object]] = (),
    directory: epath.PathLike | None = None,
    checkpointer: Checkpointer | None = None,
    checkpoint_every: int | None = 500,
    checkpoint_seconds: float | None = None,
    resize: bool = False,
    max_skipped: int | None = 25,
    check_drift_every: int | None = None,
    profile: tuple[int, int] | None = None,
    progress: bool = True,
) -> Any:
    """Trains on shuffled batches of `data`, and returns the synchronized final state.

        state = fnpar.fit(train_step, state, {"x": x, "y": y}, batch_size_per_replica=32,
                          epochs=2, directory="runs/first")

    The same call again resumes from the newest sound checkpoint, and ends with the same bits as an
    uninterrupted run. The order of examples follows from the state's seed alone, whatever the
    devices and processes. With several processes all make this call, and each reads only the rows
    of its own replicas.

    With a period above 1, metrics are reduced and logged at syncs, and no collective runs in
    between. Callbacks need every step's metrics, so with them each step has a small all-reduce.

    Args:
        step: A function made by `parallelize`, whose metrics are a dict.
        state: A `TrainState`, or a pytree of them, of which the first gives the seed and the step
            to start from. It is donated if `step` donates.
        data: A pytree of arrays with one example in each row; they may be memory-mapped.
        batch_size_per_replica: The examples that each replica gets in a step.
        steps: The step to end at, counted from the start of the run and not from this call.
        epochs: In place of `steps`: as many whole batches as fit in this many passes over `data`.
        evaluation: From the synchronized state to a dict of numbers, usually by `fnpar.evaluate`.
            Called after the last step and every `eval_every` steps.
        eval_every: Steps between evaluations.
        callbacks: Functions that get a `StepReport` after each step.
        directory: The run's folder, for `metrics.jsonl` and `checkpoints/`. Without it, and without
            `checkpointer`, nothing is written.
        checkpointer: Your own `Checkpointer`, for another place or retention. It gets each
            evaluation that falls on a save as its metrics, and is left open.
        checkpoint_every: Steps between saves. The last step is always saved.
        checkpoint_seconds: Also save when this long has passed since the last save.
        resize: Accept a checkpoint of another replica count. The position in the data is kept.
        max_skipped: Give up once this many updates in a row were skipped as non-finite.
        check_drift_every: Steps between checks that all devices hold the same shared parameters.
            If given, the check also precedes each save.
        profile: The first and last step, from 1, of a trace for Perfetto, in `directory/profile`.
        progress: Whether to show progress on standard error.

    Raises:
        Stopped: After SIGTERM or Ctrl-C.
        UsageError: For an unusable argument, a folder in use by another run, processes that were
            given different arguments, or too many skipped updates.
    """
    counts = {
        "batch_size_per_replica": batch_size_per_replica,
        "steps": steps,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "max_skipped": max_skipped,
        "check_drift_every": check_drift_every,
    }
    amounts = {"epochs": epochs, "checkpoint_seconds": checkpoint_seconds}
    _check_positive(counts, numbers.Integral, "a whole number")
    _check_positive(amounts, numbers.Real, "a finite number")
    if (steps is None) == (epochs is None):
        raise UsageError("Give the run's length as either steps or epochs.")
    if eval_every and evaluation is None:
        raise UsageError("eval_every needs something to run; pass evaluation= too.")
    if checkpoint_seconds and directory is None and checkpointer is None:
        raise UsageError("checkpoint_seconds needs a place to save to; pass directory= too.")
    if profile and (directory is None or not 1 <= profile[0] <= profile[1]):
        raise UsageError(f"profile={profile} needs 1 <= first <= last, and a directory.")

    first, epoch_size = _train_states(state)[0], count_examples(data)
    batch_size = batch_size_per_replica * first.replicas
    if jax.process_count() > 1:  # The state and the step compare parameters and program themselves.
        settings: dict[str, Any] = {
            **counts,
            **amounts,
            "evaluation": evaluation is not None,
            "resize": resize,
        }
        settings["saving"] = directory is not None or checkpointer is not None
        settings |= {f"data{name}": (x.dtype, x.shape) for name, x in named_leaves(data)}
        agreement.require_same({name: str(value) for name, value in settings.items()})

    with contextlib.ExitStack() as stack:
        path, on_start = None, None
        if directory is not None:
            folder = directory if isinstance(directory, RunFolder) else RunFolder(directory)
            path, on_start = stack.enter_context(folder).path, folder.on_start
            checkpointer = checkpointer or stack.enter_context(_default_checkpointer(path))
        position = None
        if checkpointer is not None:
            state = checkpointer.restore(state, resize=resize)
            position = Position.from_extra(checkpointer.extra, epoch_size)
        first = _train_states(state)[0]
        position = position or Position(int(first.step), int(first.step) * batch_size)
        last = position.last_step(
            steps=steps, epochs=epochs, epoch_size=epoch_size, batch_size=batch_size
        )

        journal = Journal(path, step=position.step, steps=last, show=progress)
        stack.callback(journal.close)
        if position.step:
            journal.say(f"Resuming at step {position.step} of {last}.")
        window = None
        if profile and path is not None:
            window = ProfileWindow(*profile, path / "profile")
            stack.callback(window.close)
            if profile[0] > last or profile[1] <= position.step:
                journal.say(f"No profile: steps {profile[0]} to {profile[1]} will not be run.")
        order = shuffled_batches(
            epoch_size, batch_size, seed=np.asarray(first.seed).tolist(), position=position.examples
        )
        batches = read_batches(data, itertools.islice(order, last - position.step), first.mesh)
        stack.callback(batches.close)
        stack.enter_context(preemption.catching())
        deferred = None
        period = min(one.strategy.period for one in _train_states(state))
        if period > 1 and isinstance(step, ParallelStep) and not callbacks:
            step, deferred = step._unreduced, DeferredMetrics(_train_states(state))
        return _Loop(
            step=step,
            deferred=deferred,
            position=position,
            last=last,
            batch_size=batch_size,
            epoch_size=epoch_size,
            journal=journal,
            evaluation=evaluation,
            eval_every=eval_every,
            callbacks=callbacks,
            checkpointer=checkpointer,
            checkpoint_every=checkpoint_every,
            timer=SharedTimer(checkpoint_seconds, position.step) if checkpoint_seconds else None,
            max_skipped=max_skipped,
            check_drift_every=check_drift_every,
            window=window,
            on_start=on_start,
        ).run(state, batches)


@dataclasses.dataclass(kw_only=True)
class _Loop:
    """The steps of a run that is set up. Whatever it decides, all processes decide alike."""

    step: Step
    deferred: DeferredMetrics | None
    position: Position
    last: int
    batch_size: int
    epoch_size: int
    journal: Journal
    evaluation: Evaluation | None
    eval_every: int | None
    callbacks: Sequence[Callable[[StepReport], object]]
    checkpointer: Checkpointer | None
    checkpoint_every: int | None
    timer: SharedTimer | None
    max_skipped: int | None
    check_drift_every: int | None
    window: ProfileWindow | None
    on_start: Callable[[int], None] | None

    def run(self, state: Any, batches: Iterator[PyTree]) -> Any:
        try:
            return self._run(state, batches)
        except Exception:
            # Other processes may not have met this error, and would not join the reduction.
            if jax.process_count() == 1:
                with contextlib.suppress(Exception):
                    self._sync_log()
            raise

    def _run(self, state: Any, batches: Iterator[PyTree]) -> Any:
        position, origin = self.position, None
        while position.step < self.last:
            with TraceAnnotation("fnpar/data"):
                batch = next(batches)
            if self.window:
                self.window.before(position.step + 1, self.step, state, batch)
            with StepTraceAnnotation("fnpar/step", step_num=position.step + 1):
                state, metrics = self.step(state, batch)
            if origin is None:  # The clock leaves out the compilation.
                check_names(metrics.value.metrics if self.deferred else metrics)
                if self.on_start:
                    self.on_start(self.last)
                origin = time.monotonic() - position.seconds
            position.step += 1
            position.examples += self.batch_size
            position.seconds = round(time.monotonic() - origin, 4)
            stop = preemption.should_stop(position.step) and position.step < self.last
            self._after_step(state, metrics, closing=stop or position.step == self.last)
            if self.window:
                self.window.after(position.step, state)
            if stop:
                self._finish(state)
                saved = "" if self.checkpointer is None else ", which is saved"
                self.journal.say(f"Stopped at step {position.step}{saved}.")
                raise Stopped(preemption.exit_code(), state)
        self._finish(state)
        return _synchronized(state)

    def _after_step(self, state: Any, metrics: PyTree, *, closing: bool) -> None:
        evaluation = self._evaluate(state)
        report = StepReport(
            step=self.position.step,
            steps=self.last,
            state=state,
            metrics=metrics,
            evaluation=evaluation,
        )
        for callback in self.callbacks:
            with TraceAnnotation("fnpar/callback"):
                callback(report)
        with TraceAnnotation("fnpar/log"):
            self._log(state, metrics, evaluation)

        rings = self.timer is not None and self.timer.rings(self.position.step)
        saving = self.checkpointer is not None and (rings or self._due(self.checkpoint_every))
        if self.max_skipped and (
            saving or closing or self._due(min(self.max_skipped, _STEPS_BETWEEN_HEALTH_CHECKS))
        ):
            self._check_health(state, self.max_skipped)
        if self.check_drift_every and (saving or closing or self._due(self.check_drift_every)):
            self._release()
            with TraceAnnotation("fnpar/drift_check"):
                for one in _train_states(state):
                    shared = {"params": one.params, "model_state": one.model_state}
                    check_drift({**shared, "extras": one.extras}, one.mesh, self.position.step)
        if saving or closing:
            self._save(state, evaluation)

    def _log(self, state: Any, metrics: PyTree, evaluation: Mapping[str, float] | None) -> None:
        record = dataclasses.asdict(self.position)
        if evaluation is not None:
            record["eval"] = evaluation
        if self.deferred is None:
            self.journal.add(merged(record, metrics))
            return
        self.deferred.hold(record, metrics)
        if self.deferred.is_due(_train_states(state), self.position.step) or "eval" in record:
            self._release()

    def _release(self) -> None:
        for record in self.deferred.release() if self.deferred else ():
            self.journal.add(record)

    def _sync_log(self) -> None:
        self._release()
        self.journal.sync()

    def _due(self, every: int | None) -> bool:
        return every is not None and self.position.step % every == 0

    def _evaluate(self, state: Any) -> Mapping[str, float] | None:
        if self.evaluation is None:
            return None
        if self.position.step < self.last and not self._due(self.eval_every):
            return None
        jax.block_until_ready(state)  # A step that hangs is a stall, and must not be excused.
        with TraceAnnotation("fnpar/evaluation"), watchdog.excused("evaluating"):
            return self.evaluation(_synchronized(state))

    def _check_health(self, state: Any, limit: int) -> None:
        for one in _train_states(state):
            streak, step = int(one.health.streak), self.position.step
            if streak >= limit:
                self._sync_log()
                replica = int(one.health.replica)
                source = f"from replica {replica}" if replica >= 0 else "in the combined update"
                raise UsageError(
                    f"At step {step}, the last {streak} updates have all been skipped for "
                    f"non-finite values, most recently {source}. Lower the learning rate, or look "
                    "for NaN in the data and the loss; max_skipped sets this limit."
                )

    def _save(self, state: Any, evaluation: Mapping[str, float] | None) -> None:
        if self.checkpointer is None:
            return
        with TraceAnnotation("fnpar/checkpoint"):
            self._sync_log()  # First, or a kill could leave a checkpoint beyond the log.
            jax.block_until_ready(state)
            extra = self.position.to_extra(self.epoch_size)
            self.checkpointer.save(state, extra=extra, metrics=evaluation)
        if self.timer:
            self.timer.restart()

    def _finish(self, state: Any) -> None:
        self._sync_log()
        if skipped := sum(int(one.health.skipped) for one in _train_states(state)):
            self.journal.say(f"Updates skipped for non-finite values: {skipped}.")
        if self.checkpointer is not None:
            self.checkpointer.wait()


def _default_checkpointer(directory: epath.Path) -> Checkpointer:
    from fnpar.training.checkpoints import Checkpointer  # Orbax is slow to import.

    return Checkpointer(directory / "checkpoints")


def _check_positive(values: Mapping[str, Any], kind: Any, description: str) -> None:
    for name, value in values.items():
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < math.inf
        ):
            raise UsageError(f"{name} is {value!r}, but must be {description} above 0.")


def _is_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def _train_states(state: Any) -> list[TrainState]:
    states = list(filter(_is_state, jax.tree.leaves(state, is_leaf=_is_state)))
    if not states:
        raise UsageError(
            f"fit needs a TrainState, not {type(state).__name__}; make one with "
            "fnpar.TrainState.create(params, strategy)."
        )
    return states


def _synchronized(state: Any) -> Any:
    return jax.tree.map(lambda x: x.synchronized() if _is_state(x) else x, state, is_leaf=_is_state)
