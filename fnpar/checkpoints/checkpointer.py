"""`Checkpointer`: saving and restoring a run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import numpy as np
from etils import epath

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import contents, loading, saving
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.manifest import Manifest, Member
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.store import Store
from fnpar.cluster import on_first_process, together, watchdog
from fnpar.step import TrainState, is_state


class Checkpointer:
    """Saves a `TrainState`, or a pytree of them, in `directory/<step>`, and restores it.

    A step is written in the background, appears whole or not at all, and is verified by checksums
    when it is read. It restores on any devices whose number divides its replicas.

    ```python
    with fnpar.Checkpointer("runs/first/checkpoints") as checkpoints:
        state = checkpoints.restore(state)
        for step in range(int(state.step), 10_000):
            state, metrics = train_step(state, batch_at(step))
            if (step + 1) % 500 == 0:
                checkpoints.save(state)
    ```

    The first `restore` or `save` locks the folder against other runs until `close`. In a job of
    several processes, all of them make the same calls.

    Args:
        directory: A folder that all hosts share, or any other path that `etils.epath` takes.
        keep_last: How many of the newest steps to keep. None keeps every step.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep the step with the best value of this metric, as given to `save`.
        best_mode: Whether the best value is the lowest or the highest.
    """

    def __init__(
        self,
        directory: epath.PathLike,
        *,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: Literal["min", "max"] = "min",
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, best_mode)
        self._store = Store(directory)
        self._lock: FolderLock | None = None
        self._pending: saving.Save | None = None
        self._saved: dict[int, list[int]] = {}  # The steps of this run, with each member's own.
        self._rewound_to: int | None = None
        self._extra: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._pending is not None:
            pending, self._pending = self._pending, None
            pending.finish(failing=isinstance(error, Exception))
            if pending.error:
                error.add_note(f"Step {pending.about.step} was not saved: {pending.error!r}")
        self.close()

    @property
    def extra(self) -> Any:
        """The `extra` that was saved with the step last restored, or None."""
        return self._extra

    def steps(self) -> list[int]:
        """The saved steps, oldest first. Only restoring one tells whether it is sound."""
        self.wait()
        return self._store.steps()

    def best_step(self) -> int | None:
        """The saved step with the best value of the metric `keep_best`, if any has the metric."""
        self.wait()
        return self._retention.best(self._store)

    def save(
        self, state: PyTree, *, extra: Any = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Starts saving `state` at its step. Once this returns, the state may be donated.

        It first waits for the previous save, and raises that one's error if it failed. A step
        that this run has already saved or restored is left as it is.

        Args:
            state: A `TrainState`, or a pytree of them, whose step is the highest of theirs.
            extra: Anything that JSON can hold, such as a data position. Process 0's is stored.
            metrics: Numbers by name, for `keep_best`. One that is not finite is never the best.
        """
        members = contents.describe(state)  # Waits for the step, whose hanging is not excused.
        counts = [member["step"] for member in members]
        step = max(counts)
        if self._saved.get(step) == counts:
            return
        items = contents.split(contents.on_mesh(state))
        leaves = {name: item.leaves for name, item in items.items()}
        about = Manifest(step, members, _as_json(extra), _as_numbers(metrics), leaves, files={})
        if metrics and self._retention.keep_best not in (None, *metrics):
            _warn(
                f"keep_best is {self._retention.keep_best!r}, which is not among the metrics that "
                f"are being saved: {', '.join(map(str, metrics))}."
            )
        self.wait()
        with watchdog.excused("saving a checkpoint"):
            with saving.explained(self._store, step):
                lock = self._claim()
                draft, channel = together(lambda: members, self._begin)
            self._pending = saving.Save(
                self._store, self._retention, lock, epath.Path(draft), channel, about, items
            )
        self._saved[step], self._rewound_to = counts, None

    def restore(self, state: PyTree, *, step: int | None = None, resize: bool = False) -> PyTree:
        """The newest sound step, with the types and shardings of `state`; in a new folder, `state`.

        A damaged step is passed over with a warning, and renamed to `damaged-<step>`. If there
        are steps and none is sound, that is an error.

        Args:
            state: The template. It may be abstract, as from `TrainState.abstract`.
            step: Restore this step and no other. If the run then saves, the later steps are
                renamed to `superseded-<step>`.
            resize: Accept a checkpoint with another number of replicas, and have the strategy
                carry its per-replica state over.
        """
        _check_step(step)
        wanted = {name: member.replicas for name, member in contents.train_states(state).items()}
        template = contents.on_mesh(state)

        def as_saved(saved: Manifest) -> PyTree:
            contents.check_members(
                saved, state, resize=resize, where=self._store.folder(saved.step)
            )
            counts = {member["name"]: member["replicas"] for member in saved.members}
            return loading.with_replicas(template, counts, lambda s, n: s.abstract_resized(n))

        self.wait()
        with watchdog.excused("restoring a checkpoint"):
            self._claim()
            loaded = loading.load_state(self._store, step, as_saved)
            if loaded is None:
                self._extra = None
                return state
            saved = loaded.manifest
            restored = loading.with_replicas(loaded.values, wanted, lambda s, n: s.resized(n))
            restored = jax.tree.map(TrainState.as_wanted, restored, state, is_leaf=is_state)
        self._extra, self._rewound_to = saved.extra, saved.step
        self._saved = {saved.step: [member["step"] for member in saved.members]}
        self._report(loaded, set_aside=True)
        return restored

    def restore_params(self, params: PyTree, *, step: int | None = None) -> PyTree:
        """The parameters of the newest sound step, or of `step`, in the form of `params`.

        The strategy, the optimizer and the replicas do not matter. This writes and locks nothing,
        so it also works on the folder of a live run.

        Args:
            params: The template, of arrays or their shapes. For a pytree of states, it is that
                pytree of their parameters.
            step: Read this step and no other.
        """
        _check_step(step)
        self.wait()
        with watchdog.excused("restoring a checkpoint"):
            loaded = loading.load_params(self._store, step, params)
        if loaded is None:
            raise UsageError(
                f"There is no checkpoint in {self._store.directory}. Give the folder that holds "
                "the numbered steps, such as a run's `checkpoints`."
            )
        self._extra = loaded.manifest.extra
        self._report(loaded, set_aside=False)
        return loaded.values

    def wait(self) -> None:
        """Blocks until the last save is complete, and raises its error if it failed."""
        if self._pending is not None:
            with watchdog.excused("saving a checkpoint"):
                self._pending.finish()
            done, self._pending = self._pending, None
            if done.error:
                del self._saved[done.about.step]
                raise done.error
            if done.warning:
                _warn(done.warning)

    def close(self) -> None:
        """Waits for the last save, and unlocks the folder."""
        try:
            self.wait()
        finally:
            if self._lock is not None and self._pending is None:
                self._sweep()  # Writes of a failed save can land after its own clean-up.
                self._lock.__exit__()
                self._lock, self._saved, self._rewound_to = None, {}, None

    def _claim(self) -> FolderLock:
        if self._lock is None:
            self._lock = FolderLock(self._store.directory).__enter__()
            self._sweep()
        return self._lock

    def _sweep(self) -> None:
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):
                self._store.sweep()

    def _begin(self, members: list[list[Member]]) -> tuple[str, str]:
        """On process 0: opens the step as the folder's newest, and names a channel for its save."""
        steps = [max(member["step"] for member in theirs) for theirs in members]
        step = steps[0]
        for rank, theirs in enumerate(steps):
            if theirs != step:
                raise UsageError(
                    f"Rank {rank} is saving step {theirs}, and rank 0 step {step}. All processes "
                    "must save at the same steps."
                )
        existing = self._store.steps()
        if self._rewound_to is not None and step > self._rewound_to:
            # The oldest goes first, so that a kill in between leaves the newest to resume from.
            for later in existing:
                if later > self._rewound_to:
                    self._store.set_aside(later, "superseded")
        elif step in self._saved:
            raise UsageError(
                f"Step {step} is already saved, with other steps for some of its TrainStates. A "
                "tree of states is saved at the highest of their steps; save when that has grown."
            )
        elif existing and step <= existing[-1]:
            raise UsageError(
                f"Cannot save step {step} in {self._store.directory}, which already has step "
                f"{existing[-1]}. Call `restore` first to continue that run, or use another folder."
            )
        return str(self._store.begin(step)), secrets.token_hex(8)

    def _report(self, loaded: loading.Loaded, *, set_aside: bool) -> None:
        def keep(step: int) -> str:
            with contextlib.suppress(OSError):  # A read-only folder can still be restored.
                return f" It is kept as {self._store.set_aside(step, 'damaged').name}."
            return ""

        for step, problem in loaded.damaged.items():
            kept = on_first_process(functools.partial(keep, step)) if set_aside else ""
            _warn(
                f"The checkpoint {self._store.folder(step)} is damaged: {problem}.{kept} "
                f"Restored step {loaded.manifest.step} instead."
            )


def retention_of(
    checkpointer: Checkpointer, default_best: tuple[str, str] | None = None
) -> Retention:
    """What `checkpointer` keeps. If no best step, it takes on `default_best`'s metric and mode."""
    kept = checkpointer._retention
    if default_best and kept.keep_best is None:
        metric, mode = default_best
        checkpointer._retention = dataclasses.replace(kept, keep_best=metric, best_mode=mode)
    return checkpointer._retention


def _warn(message: str) -> None:
    if jax.process_index() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _check_step(step: object) -> None:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral | None):
        raise UsageError(f"step is {step!r}; use a whole number, or None for the newest.")


def _as_json(extra: Any) -> Any:
    """A copy, because the caller may change `extra` before it is written."""

    def as_python(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            return value.tolist()
        raise TypeError(f"it contains a {type(value).__name__}")

    try:
        return json.loads(json.dumps(extra, default=as_python))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`extra` cannot be stored as JSON: {error}. Use dicts, lists, strings and numbers."
        ) from None


def _as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError):
            raise UsageError(
                f"The metric {name!r} is {value!r}; a checkpoint's metrics must be single numbers."
            ) from None
    return {name: value for name, value in numbers.items() if math.isfinite(value)}
