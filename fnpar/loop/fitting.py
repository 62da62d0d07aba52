"""`fit`: checks its arguments, finds where the run stands, and starts the loop."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax
from etils import epath

from fnpar._checks import is_number, step_count
from fnpar._errors import UsageError
from fnpar._trees import named_leaves
from fnpar.checkpoints import Checkpointer, prepare_restore, retention_of
from fnpar.cluster import agreement, on_first_process, preemption
from fnpar.loop.early_stopping import EarlyStopping, Referee
from fnpar.loop.feeds import (
    Feed,
    Position,
    ShuffledFeed,
    StreamFeed,
    as_rows,
    count_examples,
    is_stream,
)
from fnpar.loop.growth import BatchGrowth, Growth, Step
from fnpar.loop.identity import Identity
from fnpar.loop.logs import (
    DeferredMetrics,
    Journal,
    LearningRate,
    RunFolder,
    Speed,
    check_tensorboard,
    require_own_logs,
)
from fnpar.loop.profiling import ProfileWindow, check_profile
from fnpar.loop.room import require_room_for_state
from fnpar.loop.running import Evaluation, Loop, StepReport
from fnpar.loop.timer import SharedTimer
from fnpar.step import ParallelStep, donates, states_in, unreduced, without_waiting


def fit(
    step: Step,
    state: Any,
    data: Any,
    *,
    batch_size_per_replica: int | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    evaluation: Evaluation | None = None,
    eval_every: int | None = None,
    early_stopping: EarlyStopping | None = None,
    batch_growth: BatchGrowth | None = None,
    callbacks: Sequence[Callable[[StepReport], object]] = (),
    directory: epath.PathLike | None = None,
    checkpointer: Checkpointer | None = None,
    checkpoint_every: int | None = 500,
    checkpoint_seconds: float | None = None,
    resize: bool = False,
    new_data: bool = False,
    identity: Mapping[str, Any] | None = None,
    max_skipped: int | None = 25,
    check_drift_every: int | None = None,
    profile: tuple[int, int] | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    learning_rate: optax.ScalarOrSchedule | None = None,
    tokens_per_example: int | None = None,
) -> Any:
    """Trains on batches of `data`, and returns the synchronized final state.

    ```python
    data = {"x": x, "y": y}
    state = fnpar.fit(step, state, data, batch_size_per_replica=32, epochs=2, directory="runs/a")
    ```

    The same call again resumes from the newest sound checkpoint, and ends with the same bits as an
    uninterrupted run. The order of examples follows from the state's seed alone, whatever the
    devices and processes. With several processes all make this call, and each reads only the rows
    of its own replicas, and a sample for the data's fingerprint. A checkpoint of other data or of
    another seed is refused.

    An iterable of batches keeps its own order, and on each process gives that process's rows. An
    iterator with `get_state` and `set_state`, as Grain's have, resumes in place; any other is read
    again up to the checkpoint. A short last batch is left out.

    With a period above 1 or a batch that grows, metrics are reduced and logged at syncs, and no
    collective runs in between. Callbacks need every step's metrics, so with them each step has a
    small all-reduce.

    Args:
        step: A function made by `parallelize`, whose metrics are a dict.
        state: A `TrainState`, or a pytree of them, of which the first gives the seed and the step
            to start from. If `step` donates, so does a resume, once the checkpoint has
            been read and accepted.
        data: A pytree of arrays with one example in each row, which may be memory-mapped; a source
            whose `__len__` and `__getitem__` give examples, such as a list of dicts; or an
            iterator or other iterable of batches.
        batch_size_per_replica: The examples that each replica gets in a step. An iterable needs
            none, and its batches must agree with one that is given.
        steps: The step to end at, counted from the start of the run and not from this call.
        epochs: In place of `steps`: as many whole batches as fit in this many passes over `data`.
            With neither, an iterable is read once, to its end.
        evaluation: From `state.for_evaluation()` to a dict of numbers, usually by `fnpar.evaluate`.
            Called after the last step and every `eval_every` steps.
        eval_every: Steps between evaluations.
        early_stopping: When to end the run because evaluations no longer improve. The last state
            is returned, and the best is kept among the checkpoints.
        batch_growth: How the batch is to grow, so that several steps make one update. Trials need
            `learning_rate` if that is a schedule. If None, a batch that has grown keeps its size.
        callbacks: Functions that get a `StepReport` after each step.
        directory: The run's folder, for `metrics.jsonl`, `events.jsonl` and `checkpoints/`. Without
            it, and without `checkpointer`, nothing is written.
        checkpointer: Your own `Checkpointer`, for another place or retention. If it has
            `keep_best`, each evaluation that is the best so far is saved; if not, it is given
            `early_stopping`'s metric as that. It is left open.
        checkpoint_every: Steps between saves. The last step is always saved.
        checkpoint_seconds: Also save when this long has passed since the last save.
        resize: Accept a checkpoint of another replica count. The position in the data is kept.
        new_data: Accept a checkpoint of other data, and go on from the start of this data. `epochs`
            then counts passes over it alone. If the data is the checkpoint's, nothing changes.
        identity: Values by name that a resume must repeat, such as `{"learning_rate": 3e-4}`. They
            are stored as JSON, and a name that is left out or new is not compared.
        max_skipped: Give up once this many updates in a row were skipped as non-finite, or
            if the parameters are not finite at a save or at the end.
        check_drift_every: Steps between checks that all devices hold the same shared parameters.
            If given, the check also precedes each save.
        profile: The first and last step, from 1, of a trace for Perfetto, in `directory/profile`.
        tensorboard: Whether to write the log's numbers to `directory/tensorboard` too.
        progress: Whether to show progress on standard error.
        learning_rate: The optimizer's rate or schedule, to be logged. That of an optimizer made by
            `optax.inject_hyperparams` is logged without it.
        tokens_per_example: The length of a row of tokens, to log the tokens a second.

    Returns:
        The state after the last step, synchronized, or the same pytree of states.

    Raises:
        Stopped: After SIGTERM or Ctrl-C.
        UsageError: For an unusable argument, a folder that is another run's or has other files
            under the logs' names, processes that were given different arguments, or too
            many skipped updates.
    """
    counts = {
        "batch_size_per_replica": batch_size_per_replica,
        "steps": steps,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "max_skipped": max_skipped,
        "check_drift_every": check_drift_every,
        "tokens_per_example": tokens_per_example,
    }
    amounts = {"epochs": epochs, "checkpoint_seconds": checkpoint_seconds}
    _check_positive(counts, numbers.Integral, "a whole number")
    _check_positive(amounts, numbers.Real, "a finite number")
    step_count("steps", steps or 0)
    streaming = is_stream(data)
    if (steps and epochs) or not (steps or epochs or streaming):
        raise UsageError("Give the run's length as either steps or epochs.")
    if eval_every and evaluation is None:
        raise UsageError("eval_every needs something to run; pass evaluation= too.")
    if checkpoint_seconds and directory is None and checkpointer is None:
        raise UsageError("checkpoint_seconds needs a place to save to; pass directory= too.")
    if profile and (directory is None or not 1 <= profile[0] <= profile[1]):
        raise UsageError(f"profile={profile} needs 1 <= first <= last, and a directory.")

    if tensorboard and directory is None:
        raise UsageError("tensorboard=True needs a place to write to; pass directory= too.")
    if not isinstance(early_stopping, EarlyStopping | None):
        raise UsageError(f"early_stopping is {early_stopping!r}; pass a fnpar.EarlyStopping(...).")
    if not isinstance(batch_growth, BatchGrowth | None):
        raise UsageError(f"batch_growth is {batch_growth!r}; pass a fnpar.BatchGrowth(...).")
    if not isinstance(identity, Mapping | None):
        raise UsageError(f"identity is {identity!r}; pass a dict, such as {{'rate': 0.1}}.")
    if not (learning_rate is None or callable(learning_rate) or is_number(learning_rate)):
        raise UsageError(f"learning_rate is {learning_rate!r}; pass a number or a schedule.")
    if early_stopping and not eval_every:
        raise UsageError("early_stopping counts evaluations; pass evaluation= and eval_every= too.")
    if not streaming and batch_size_per_replica is None:
        raise UsageError(
            "The data is a collection of examples, so fit needs batch_size_per_replica. If its "
            "items are whole batches, pass iter(data)."
        )

    if not states_in(state):
        raise UsageError(
            f"fit needs a TrainState, not {type(state).__name__}; make one with "
            "fnpar.TrainState.create(params, strategy)."
        )
    require_room_for_state(state, batch_growth)
    rows = None if streaming else as_rows(data)
    epoch_size = None if streaming else count_examples(rows)
    if jax.process_count() > 1:  # The state and the step compare parameters and program themselves.
        settings: dict[str, Any] = {
            **counts,
            **amounts,
            "evaluation": evaluation is not None,
            "early_stopping": early_stopping,
            "batch_growth": batch_growth,
            "resize": resize,
            "new_data": new_data,
            "identity": identity,
            "tensorboard": tensorboard,
            "saving": directory is not None or checkpointer is not None,
            "retention": checkpointer and retention_of(checkpointer),
            "data is an iterable": streaming,
            "data is an iterator": isinstance(data, Iterator),
        }
        settings |= {f"data{name}": (x.dtype, x.shape) for name, x in named_leaves(rows)}
        agreement.require_same({name: str(value) for name, value in settings.items()})

    with contextlib.ExitStack() as stack:
        path, on_start, known, traffic = None, None, None, None
        if directory is not None:
            folder = directory if isinstance(directory, RunFolder) else RunFolder(directory)
            if tensorboard:
                on_first_process(lambda: check_tensorboard(folder.path))
            on_first_process(lambda: require_own_logs(folder.path))
            if profile:
                on_first_process(lambda: check_profile(folder.path / "profile"))
            path = stack.enter_context(folder).path
            on_start, known, traffic = folder.on_start, folder.fingerprint, folder.traffic
            checkpointer = checkpointer or stack.enter_context(Checkpointer(path / "checkpoints"))
        position, saved, own, is_new = None, {}, None, False
        if checkpointer is not None:
            own = Identity(state, rows, identity, known)
            # Until `restored` is called, `state` has the saved step and seed, and its own arrays.
            state, restored = prepare_restore(
                checkpointer, state, resize=resize, park=donates(step) is not False
            )
            if position := Position.from_extra(checkpointer.extra):
                saved = checkpointer.extra["fit"]
                own.require_same_run(saved, state)
                if is_new := own.has_new_data(saved, epoch_size, allowed=new_data):
                    position.earlier = position.examples
        first = states_in(state)[0]
        if position is None:
            done = int(first.step)
            position = Position(done, done * (batch_size_per_replica or 0) * first.replicas)
        best = (early_stopping.metric, early_stopping.mode) if early_stopping else None
        kept = retention_of(checkpointer, best) if checkpointer else None
        referee = Referee(early_stopping, kept, saved)

        feed: Feed
        sizes: dict[str, Any] = {"batch_size_per_replica": batch_size_per_replica}
        sizes |= {"steps": steps, "epochs": epochs}
        if streaming:
            feed = stream = StreamFeed(
                data,
                first,
                position,
                **sizes,
                saving=checkpointer is not None,
                say=lambda message: journal.say(message),
            )
            stack.callback(feed.close)
            if saved and not is_new:
                is_new = not stream.resume(saved["iterators"], new_data=new_data)
        else:
            feed = ShuffledFeed(rows, first, position, **sizes)
            stack.callback(feed.close)
        if is_new:
            referee.renew_patience()
            if feed.last == position.step:
                raise UsageError(
                    f"The run ends at step {position.step}, where it already is, so it would take "
                    "no step on the new data; ask for more steps or epochs."
                )

        growth = None
        if batch_growth or saved.get("growth") or first.accumulator:
            growth = Growth(
                batch_growth,
                state,
                position,
                feed,
                learning_rate=learning_rate,
                saved=saved.get("growth"),
                same_batches=not is_new,
            )

        held = [state]  # The loop takes it out, or a restored state would stay in memory for good.
        if checkpointer is not None:
            if feed.last != position.step:
                checkpointer.check(state)
            donate = donates(step)
            held = [restored(saved.get("donates", False) if donate is None else donate)]

        deferred = None
        period = min(one.strategy.period for one in states_in(state))
        if (period > 1 or growth) and isinstance(step, ParallelStep) and not callbacks:
            step, deferred = unreduced(step), DeferredMetrics(states_in(state), grows=bool(growth))
        elif isinstance(step, ParallelStep) and not callbacks:
            step = without_waiting(step)
        if growth:
            held = [growth.attach(held.pop(), step, deferred)]
        # Only now, when nothing is left to refuse in the checkpoint, is the log cut back to it.
        last = feed.last
        journal = Journal(
            path,
            step=position.step,
            steps=last,
            show=progress,
            tensorboard=tensorboard,
            deferred=deferred,
            traffic=traffic,
        )
        stack.callback(journal.close)
        if position.step:
            where = f"{position.step}{f' of {last}' if last else ''}"
            start = "Resuming at" if saved else "Going on from"
            journal.say(f"{start} step {where}{', on new data' if is_new else ''}.")
        window = None
        if profile and path is not None:
            window = ProfileWindow(*profile, path / "profile")
            stack.callback(window.close)
            if profile[0] > (last or math.inf) or profile[1] <= position.step:
                journal.say(f"No profile: steps {profile[0]} to {profile[1]} will not be run.")
        stack.enter_context(preemption.catching())
        return Loop(
            step=step,
            feed=feed,
            position=position,
            journal=journal,
            learning_rate=LearningRate(learning_rate, first),
            speed=Speed(tokens_per_example),
            evaluation=evaluation,
            eval_every=eval_every,
            referee=referee,
            growth=growth,
            identity=own,
            callbacks=callbacks,
            checkpointer=checkpointer,
            checkpoint_every=checkpoint_every,
            timer=SharedTimer(checkpoint_seconds, position.step) if checkpoint_seconds else None,
            max_skipped=max_skipped,
            check_drift_every=check_drift_every,
            window=window,
            on_start=on_start,
        ).run(held.pop)


def _check_positive(values: Mapping[str, Any], kind: Any, description: str) -> None:
    for name, value in values.items():
        if value is not None and not (is_number(value, kind) and 0 < value < math.inf):
            raise UsageError(f"{name} is {value!r}, but must be {description} above 0.")
