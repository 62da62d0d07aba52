"""`Checkpointer`: saving and restoring a run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from etils import epath

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import contents, loading, manifest, paths, saving, sharing, trial, warm
from fnpar.checkpoints.author import Author
from fnpar.checkpoints.differences import check_members
from fnpar.checkpoints.manifest import Manifest
from fnpar.checkpoints.retention import Retention, Unset
from fnpar.checkpoints.store import Store
from fnpar.cluster import on_first_process, preemption, together, watchdog
from fnpar.step import TrainState, is_state

_THREE = Unset(3)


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
    several processes, all of them make the same calls. A program that ends without `close` still
    completes the last save, except on Python 3.12.0 to 3.12.2, where it says so.

    A run deletes only its own steps. One that it has kept for `keep_every` stays until you delete
    it, and the best one until there is a better, even if the run resumes without these options.

    Args:
        directory: A folder that all hosts share, or `gs://BUCKET/FOLDER`.
        keep_last: How many of the newest steps to keep. None keeps every step. If it is not given,
            a resumed run goes on with its earlier value.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep the step with the best value of this metric, as given to `save`.
        best_mode: Whether the best value is the lowest or the highest.
    """

    def __init__(
        self,
        directory: epath.PathLike,
        *,
        keep_last: int | None = _THREE,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: Literal["min", "max"] = "min",
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, best_mode)
        self._store = Store(directory)
        self._author: Author | None = None
        self._pending: saving.Save | None = None
        self._saved: dict[int, list[int]] = {}  # The steps of this run, with each member's own.
        self._watch = sharing.Watch()
        self._shared_bytes = 0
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
        """The saved step with the best value of `keep_best`, or else the one kept as the best."""
        self.wait()
        return self._retention.best(self._store)

    def check(self, state: PyTree = None) -> None:
        """Proves that a save will work, or raises `OSError`. `fit` calls it before its first step.

        Every process writes a little in the way of a real save, and must see what the others
        wrote. Nothing of it stays in the folder.

        Args:
            state: If it is given, a checkpoint of its size must also fit on the disk.
        """
        self.wait()
        with (
            watchdog.excused("trying the checkpoints' folder"),
            saving.explained(self._store, None),
        ):
            self._claim()
            trial.try_saving(self._store)
            on_first_process(lambda: trial.require_room(self._store, state, self._shared_bytes))

    def save(
        self, state: PyTree, *, extra: Any = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Starts saving `state` at its step. Once this returns, the state may be donated.

        It first waits for the previous save, and raises that one's error if it failed. A step
        that this run has already saved or restored is left as it is, or refused if it has been
        deleted since. Large arrays that have not changed, such as frozen weights, are not written
        again. On CPUs, sparse tables are written before this returns, so that they need not be
        copied.

        Args:
            state: A `TrainState`, or a pytree of them, whose step is the highest of theirs.
            extra: Anything that JSON can hold, such as a data position. Process 0's is stored.
            metrics: Numbers by name, for `keep_best`. One that is not finite is never the best.
        """
        members = contents.describe(state)  # Waits for the step, whose hanging is not excused.
        counts = [member["step"] for member in members]
        step = max(counts)
        if self._saved.get(step) == counts:
            return self._require_kept(step)
        items = contents.split(contents.on_mesh(state))
        leaves = {name: item.leaves for name, item in items.items()}
        about = Manifest(
            step, members, manifest.as_json(extra), manifest.as_numbers(metrics), leaves, files={}
        )
        if metrics and self._retention.keep_best not in (None, *metrics):
            _warn(
                f"keep_best is {self._retention.keep_best!r}, which is not among the metrics that "
                f"are being saved: {', '.join(map(str, metrics))}."
            )
        self.wait()
        with watchdog.excused("saving a checkpoint"):
            steady = self._watch.steady(items)
            with saving.explained(self._store, step):
                author = self._claim()
                draft, channel, shared = together(lambda: step, lambda x: self._begin(x, steady))
            plan = sharing.plan(step, steady, shared)
            about = dataclasses.replace(
                about,
                files=author.files_of(shared),
                parts=plan.shared | plan.new,
                model=contents.model_digest(members, items["params"]),
            )
            start = functools.partial(saving.Draft, paths.absolute(draft), items, plan)
            self._pending = saving.Save(author, channel, about, start)
        self._saved[step] = counts

    def restore(
        self, state: PyTree, *, step: int | None = None, resize: bool = False, donate: bool = False
    ) -> PyTree:
        """The newest sound step, with the types and shardings of `state`; in a new folder, `state`.

        A damaged step is passed over with a warning, and renamed to `damaged-<step>`. If there
        are steps and none is sound, that is an error. Damaged frozen arrays, which steps share, are
        taken from `state` if it has the very values that were saved.

        Args:
            state: The template. It may be abstract, as from `TrainState.abstract`.
            step: Restore this step and no other. If the run then saves, the later steps are
                renamed to `superseded-<step>`.
            resize: Accept a checkpoint with another number of replicas. Shared state stays as it
                is, and new replica `j` copies the optimizer of old replica `j * old // new`.
                Residuals, and the progress of an unfinished period, are averaged so that nothing
                is lost. If the old count does not split over the new devices, each device briefly
                holds the state of all old replicas.
            donate: Delete the arrays of `state`, so that the devices never hold two states. That
                happens only once the whole step has been read into the hosts' memory. On CPUs it is
                read twice: once as a trial, and once after the deletion.
        """
        if step is None:
            preemption.resumes_from(self, is_open=True)
        return prepare_restore(self, state, step=step, resize=resize, park=donate)[1](donate)

    def restore_params(self, params: PyTree, *, step: int | None = None) -> PyTree:
        """The parameters of the newest sound step, or of `step`, in the form of `params`.

        The strategy, the optimizer and the replicas do not matter. This writes and locks nothing,
        so it also works on the folder of a live run. It reads plain Orbax's checkpoints too.

        Args:
            params: The template, of arrays or their shapes. For a pytree of states, it is that
                pytree of their parameters.
            step: Read this step and no other.
        """
        _check_step(step)
        self.wait()
        with watchdog.excused("restoring a checkpoint"):
            if on_first_process(lambda: warm.is_plain_orbax(self._store, step)):
                self._extra = None
                folder = self._store.directory if step is None else self._store.folder(step)
                return warm.read_params(folder, params)
            loaded = loading.load_params(self._store, step, params)
        if loaded is None:
            raise UsageError(
                f"There is no checkpoint in {self._store.directory}. Give the folder that holds "
                "the numbered steps, such as a run's `checkpoints`."
            )
        self._extra = loaded.manifest.extra
        self._report(loaded, set_aside=False)
        return loaded.values()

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
        preemption.resumes_from(self, is_open=False)
        try:
            self.wait()
        finally:
            if self._author is not None and self._pending is None:
                self._author.close()
                self._author, self._saved = None, {}

    def _claim(self) -> Author:
        self._author = self._author or Author(self._store)
        return self._author

    def _require_kept(self, step: int) -> None:
        if step == max(self._saved):
            return
        self.wait()
        if step not in on_first_process(self._store.steps):
            raise UsageError(
                f"Cannot save step {step} in {self._store.directory} again: later steps have "
                "replaced it. Save it in another folder, or keep such steps with `keep_best`."
            )

    def _begin(self, steps: list[int], steady: Any) -> tuple[str, str, sharing.Parts]:
        """On process 0, given the step that each process is saving."""
        step = steps[0]
        for rank, theirs in enumerate(steps):
            if theirs != step:
                raise UsageError(
                    f"Rank {rank} is saving step {theirs}, and rank 0 step {step}. All processes "
                    "must save at the same steps."
                )
        if step in self._saved:
            raise UsageError(
                f"Step {step} is already saved, with other steps for some of its TrainStates. A "
                "tree of states is saved at the highest of their steps; save when that has grown."
            )
        return self._claim().begin(step, steady, self._retention)

    def _go_on_from(self, loaded: loading.Loaded) -> None:
        saved = loaded.manifest
        self._claim().go_on_from(saved)
        self._extra, self._watch = saved.extra, sharing.Watch(saved.parts)
        self._saved = {saved.step: [member["step"] for member in saved.members]}
        self._shared_bytes = sum(file["bytes"] for file in saved.files_of(saved.parts).values())
        self._report(loaded, set_aside=True)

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
        if loaded.mended:
            _warn(
                f"The checkpoint {self._store.folder(loaded.manifest.step)} is damaged: "
                f"{loaded.mended}. Those arrays are frozen, and were taken from the given state, "
                "which has the same values. A run's next save writes them again."
            )


def prepare_restore(
    checkpointer: Checkpointer,
    state: PyTree,
    *,
    step: int | None = None,
    resize: bool = False,
    park: bool = False,
) -> tuple[PyTree, Callable[[bool], PyTree]]:
    """`restore` in two parts, between which the caller can still refuse the step and lose nothing.

    Returns:
        `state` with the step and the seed that were read, and a function that gives the rest. That
        takes `donate`, which saves memory only with `park`.
    """
    _check_step(step)
    wanted = {name: member.replicas for name, member in contents.train_states(state).items()}
    template, store = contents.on_mesh(state), checkpointer._store

    def as_saved(saved: Manifest) -> PyTree:
        check_members(saved, state, resize=resize, where=store.folder(saved.step))
        counts = {member["name"]: member["replicas"] for member in saved.members}
        return loading.with_replicas(template, counts, lambda s, n: s.abstract_resized(n))

    checkpointer.wait()
    with watchdog.excused("restoring a checkpoint"):
        checkpointer._claim()
        given = {id(x): x for x in contents.live_arrays((state, template))}
        loaded = loading.load_state(store, step, as_saved, park=park and bool(given))
        if loaded is None:
            checkpointer._extra = None
            checkpointer._watch.begin(contents.split(template))
            return state, lambda _: state
    checkpointer._go_on_from(loaded)
    held = [loaded]

    def finish(donate: bool) -> PyTree:
        with watchdog.excused("restoring a checkpoint"):
            if donate:
                stand_ins = set(map(id, jax.tree.leaves(held[0].read)))
                contents.delete([x for key, x in given.items() if key not in stand_ins])
            restored = held.pop().values()
            if not donate:
                restored = jax.tree.map(lambda x: jnp.copy(x) if id(x) in given else x, restored)
            restored = loading.with_replicas(restored, wanted, lambda s, n: s.resized(n))
            return jax.tree.map(TrainState.as_wanted, restored, state, is_leaf=is_state)

    def at_step(given: TrainState, read: TrainState) -> TrainState:
        return dataclasses.replace(given, step=read.step, seed=read.seed)

    return jax.tree.map(at_step, state, loaded.read, is_leaf=is_state), finish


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
