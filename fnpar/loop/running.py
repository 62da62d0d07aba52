"""The steps of a run that `fit` has set up."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from fnpar._errors import Diverged
from fnpar._trees import PyTree
from fnpar.checkpoints import Checkpointer
from fnpar.cluster import preemption, watchdog
from fnpar.loop import room
from fnpar.loop.consistency import check_drift, first_non_finite
from fnpar.loop.early_stopping import Referee
from fnpar.loop.feeds import Feed, Position
from fnpar.loop.growth import Growth, Step
from fnpar.loop.identity import Identity
from fnpar.loop.logs import Event, Journal, LearningRate, Speed, scalars
from fnpar.loop.profiling import ProfileWindow
from fnpar.loop.timer import SharedTimer
from fnpar.step import TrainState, map_states, require_in_range, states_in

Evaluation = Callable[[Any], Mapping[str, float]]

# Reading `state.health` waits for the devices, so it is done no more often than this.
_STEPS_BETWEEN_HEALTH_CHECKS = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepReport:
    """What `fit` gives its callbacks after each step, on every process.

    Attributes:
        step: The steps taken so far, earlier attempts included.
        steps: The step at which the run is to end, or None if an iterable's end decides that.
        state: The new state. The next step donates its arrays, so copy what you keep.
        metrics: The step's metrics, as device arrays: reading one waits for the step to finish.
        evaluation: The evaluation of this state, if one was due.
        learning_rate: That of the latest update, if `fit` knows it; a device array if it varies.
        tokens_per_second: Over all replicas and the last 20 steps, if `fit` was given
            `tokens_per_example`. It is None until two steps have finished.
        batch_size: If the batch can grow, the examples of the update that this step is part of.
    """

    step: int
    steps: int | None
    state: Any
    metrics: PyTree
    evaluation: Mapping[str, float] | None
    learning_rate: float | jax.Array | None = None
    tokens_per_second: int | None = None
    batch_size: int | None = None


class Stopped(SystemExit):
    """Raised by `fit` after SIGTERM or Ctrl-C, once all processes have saved the same step.

    Left alone it ends the program with the signal's exit code, so that the code after `fit` never
    takes an unfinished run for a finished one.

    Attributes:
        code: The exit code, which is 128 plus the signal's number.
        state: The state at the stop, from which another `fit` goes on.
    """

    def __init__(self, code: int, state: Any) -> None:
        super().__init__(code)
        self.state = state


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Whatever it decides, all processes decide alike."""

    step: Step
    feed: Feed
    position: Position
    journal: Journal
    learning_rate: LearningRate
    speed: Speed
    evaluation: Evaluation | None
    eval_every: int | None
    referee: Referee
    growth: Growth | None
    identity: Identity | None
    callbacks: Sequence[Callable[[StepReport], object]]
    checkpointer: Checkpointer | None
    checkpoint_every: int | None
    timer: SharedTimer | None
    max_skipped: int | None
    check_drift_every: int | None
    window: ProfileWindow | None
    on_start: Callable[[int, int], None] | None

    def run(self, first_state: Callable[[], Any]) -> Any:
        try:
            return self._run(first_state)
        except Exception:  # Whatever ends the run, the steps before it belong in the log.
            # Other processes may not have met this error, and would not join the reduction.
            if jax.process_count() == 1:
                with contextlib.suppress(OSError, RuntimeError):
                    self.journal.sync()
            raise

    def _run(self, first_state: Callable[[], Any]) -> Any:
        state, position, origin = first_state(), self.position, None
        ending: Event | None = None
        if self.referee.out_of_patience and position.step != self.feed.last:
            ending = "early_stop"
        elif not self._more():
            ending = "finish"
        elif self.growth:
            self.growth.begin()
        self._saved = position.step
        while ending is None:
            if self.growth:
                state, ending = self._grow(self.growth, state, has_begun=origin is not None)
                if ending:
                    break
            if origin is None:
                with room.taking_first_step():
                    room.require_room_for_step(self.step, state, self.feed.shapes)
                    counter = states_in(state)[0].step
                    state, metrics, examples = self._take_step(state)
                    self._donates = isinstance(counter, jax.Array) and counter.is_deleted()
                    with watchdog.waiting():
                        jax.block_until_ready(state)
                self._begin(state, metrics)
                origin = time.monotonic() - position.seconds  # It leaves out the compilation.
            else:
                state, metrics, examples = self._take_step(state)
            position.step += 1
            position.examples += examples
            position.seconds = round(time.monotonic() - origin, 4)
            if self.growth:
                self.growth.after_step(metrics)
            ending = self._after_step(state, metrics)
            if self.window:
                self.window.after(position.step, state)
        self._finish(state, ending, trained=origin is not None)
        if ending == "stop":
            raise Stopped(preemption.heed(), state)
        return map_states(TrainState.synchronized, state)

    def _grow(self, growth: Growth, state: Any, *, has_begun: bool) -> tuple[Any, Event | None]:
        """It comes after any save of the last step, so a run that resumes there does it again."""
        step, before = self.position.step, growth.length
        state = growth.resized(state)
        if growth.length != before:
            self.journal.say(f"After step {step}, the batch is {growth.length * growth.rows:,}.")
            if has_begun:
                self.journal.event("growth", step, states_in(state))
        state, stops = growth.tried(state, self._stops, self.speed.paused)
        if stops and self._saved != step:
            self._check(state, saving=True)
            self._save(state, None)
        return state, "stop" if stops else None

    def _stops(self) -> bool:
        return preemption.is_stop_due(self.position.step, saves=self.checkpointer is not None)

    def _take_step(self, state: Any) -> tuple[Any, PyTree, int]:
        number = self.position.step + 1
        with TraceAnnotation("fnpar/data"):
            batch = self.feed.take()
        if self.window:
            self.window.before(number, self.step, state, batch)
        with StepTraceAnnotation("fnpar/step", step_num=number):
            return *self.step(state, batch), len(jax.tree.leaves(batch)[0])

    def _more(self) -> bool:
        with TraceAnnotation("fnpar/data"):
            return self.feed.more()

    def _begin(self, state: Any, metrics: PyTree) -> None:
        self.journal.check(metrics)
        if self.growth:
            self.growth.check(metrics)
        if self.on_start and self.feed.last is not None:
            self.on_start(self.position.step, self.feed.last)
        self.journal.event("start", self.position.step, states_in(state))

    def _after_step(self, state: Any, metrics: PyTree) -> Event | None:
        """Does what is due, and tells why the run ends here, if it does."""
        step, stop, last = self.position.step, self._stops(), not self._more()
        waiting = self.growth.calls if self.growth else 0  # The steps since the last update.
        evaluation, values, best = None, None, False
        evaluating = self.evaluation is not None and (last or self._due(self.eval_every))
        if evaluating:
            jax.block_until_ready(state)  # A step that hangs is a stall, and must not be excused.
        gauges = self._gauges(states_in(state)[0])
        if evaluating and self.evaluation is not None:
            with (
                TraceAnnotation("fnpar/evaluation"),
                watchdog.excused("evaluating"),
                self.speed.paused(),
            ):
                evaluation = self.evaluation(map_states(TrainState.for_evaluation, state))
            values = scalars(evaluation)
            is_news = self._due(self.eval_every) and waiting < (self.eval_every or 0)
            best = self.referee.judge(values, step, scheduled=is_news)
        ending: Event | None = None
        if last or self.referee.out_of_patience:
            ending = "finish" if last else "early_stop"
        elif stop:
            ending = "stop"

        report = StepReport(
            step=step,
            steps=self.feed.last,
            state=state,
            metrics=metrics,
            evaluation=evaluation,
            **gauges,
        )
        for callback in self.callbacks:
            with TraceAnnotation("fnpar/callback"):
                callback(report)
        with TraceAnnotation("fnpar/log"):
            record = (
                self.position.to_record()
                | {"fnpar": gauges}
                | ({} if evaluation is None else {"eval": evaluation})
            )
            ends = ending not in (None, "stop")
            self.journal.add(record, metrics, states_in(state), last=ends, updated=not waiting)

        rings = self.timer is not None and self.timer.rings(step)
        due = best or rings or self._due(self.checkpoint_every)
        saving = ending is not None or (self.checkpointer is not None and due)
        self._check(state, saving=saving)
        if saving:
            self._save(state, values)
        return ending

    def _gauges(self, state: TrainState) -> dict[str, Any]:
        rate, speed = self.learning_rate.read(state), self.speed.read(state, self.position.examples)
        size = self.growth and self.growth.length * self.growth.rows
        return {"learning_rate": rate, "tokens_per_second": speed, "batch_size": size}

    def _check(self, state: Any, *, saving: bool) -> None:
        if saving:
            require_in_range(state)
        if self.max_skipped and (
            saving or self._due(min(self.max_skipped, _STEPS_BETWEEN_HEALTH_CHECKS))
        ):
            self._check_health(state, self.max_skipped, saving=saving)
        if self.check_drift_every and (saving or self._due(self.check_drift_every)):
            self.journal.release()
            with TraceAnnotation("fnpar/drift_check"):
                for one in states_in(state):
                    shared = {"params": one.params, "model_state": one.model_state}
                    check_drift({**shared, "extras": one.extras}, one.mesh, self.position.step)

    def _due(self, every: int | None) -> bool:
        return every is not None and self.position.step % every == 0

    def _check_health(self, state: Any, limit: int, *, saving: bool) -> None:
        for one in states_in(state):
            # Waiting raises the error of a step that ran out of memory, where reading would hang.
            streak, step = int(jax.block_until_ready(one.health.streak)), self.position.step
            # A step cannot take back a shared optimizer's update without a copy of its state.
            with one.layout.context():
                name = first_non_finite(one.params) if saving or streak >= limit else None
            if name:
                self.journal.sync()
                raise Diverged(
                    f"At step {step}, the parameter {name} is not finite. Non-finite gradients are "
                    "skipped, so look at the optimizer, its learning rate and the initial "
                    "parameters. This state is not saved; max_skipped=None turns the check off."
                )
            if streak >= limit and not _scale_lags(one):
                self.journal.sync()
                replica = int(one.health.replica)
                source = f"from replica {replica}" if replica >= 0 else "in the combined update"
                raise Diverged(
                    f"At step {step}, the last {streak} updates have all been skipped for "
                    f"non-finite values, most recently {source}. Lower the learning rate, or look "
                    "for NaN in the data and the loss; max_skipped sets this limit."
                )

    def _save(self, state: Any, values: Mapping[str, float] | None) -> None:
        if self.checkpointer is None or self.identity is None:
            return
        with TraceAnnotation("fnpar/checkpoint"):
            jax.block_until_ready(state)
            with watchdog.excused("saving the log"):
                self.journal.sync()  # First, or a kill could leave a checkpoint beyond the log.
            extra = self.position.to_extra(
                self.feed.epoch_size,
                iterators=self.feed.place(),
                identity=self.identity.to_json(),
                donates=self._donates,
                **self.referee.to_json(),
                **({"growth": self.growth.to_json()} if self.growth else {}),
            )
            self.checkpointer.save(state, extra=extra, metrics=values)
        self._saved = self.position.step
        if self.timer:
            self.timer.restart()

    def _finish(self, state: Any, ending: Event, *, trained: bool) -> None:
        self.journal.sync()
        step, states = self.position.step, states_in(state)
        if skipped := sum(int(one.health.skipped) for one in states):
            self.journal.say(f"Updates skipped for non-finite values: {skipped}.")
        elif self.journal.has_no_mean:
            self.journal.say(
                "Warning: no step has a finite metric, and no update was skipped, as happens when "
                "no example counts. Check the weight that apply_gradients is given."
            )
        if self.checkpointer is not None:
            self.checkpointer.wait()
        if trained:
            self.journal.event(ending, step, states)
        if ending == "stop":
            saved = "" if self.checkpointer is None else ", which is saved"
            self.journal.say(f"Stopped at step {step}{saved}.")
        elif ending == "early_stop":
            remedy = "" if trained else " To go on, raise the patience or drop early stopping."
            self.journal.say(f"Stopped early at step {step}: {self.referee.explain()}.{remedy}")
        else:
            self.feed.conclude()
            if self.growth and (left := self.growth.calls):
                self.journal.say(
                    f"Steps at the end that fill no batch, and made no update: {left}."
                )


def _scale_lags(state: TrainState) -> bool:
    """With a period, the loss scale first hears of overflows at the sync. That is then tried again
    at each step, with a smaller scale, so the streak says nothing until the scale is at its floor.
    """
    scale, precision = state.loss_scale, state.precision
    if state.strategy.period == 1 or scale is None or precision is None:
        return False
    return precision.shrink < 1 and bool(scale.scale > precision.min_scale)
