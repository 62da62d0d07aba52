"""Reading a state out of a folder of checkpoints, without writing, moving or locking anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import differences, loading
from fnpar.checkpoints.manifest import Manifest
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.store import Store
from fnpar.step import TrainState


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A saved state.

    Attributes:
        state: The template, with values in place of the leaves that were read.
        step: The step that was chosen.
        metrics: The numbers that were saved with it.
        is_best: Whether it was chosen for its metric.
        damaged: The steps that were passed over, each with what is wrong with it.
    """

    state: TrainState
    step: int
    metrics: dict[str, float]
    is_best: bool
    damaged: dict[int, str]


def read_snapshot(
    directory: epath.PathLike,
    template: Callable[[int], TrainState],
    *,
    step: int | None = None,
    best: str | None = None,
    best_mode: str = "min",
    weights_only: bool = False,
) -> Snapshot | None:
    """Reads `step`; or else the best step; or else the newest sound one. A run may be live there.

    Args:
        directory: The folder that holds the numbered steps.
        template: From the number of replicas that were saved to an abstract state with as many.
        step: Read this step and no other.
        best: The metric that ranks the steps. It is ignored if no step has it.
        best_mode: "min" or "max".
        weights_only: Read `params`, `model_state`, `extras` and the tables' `weights` alone. Every
            replica's optimizer may be far more than one machine holds.

    Returns:
        None if nothing was ever saved there.

    Raises:
        UsageError: If the given or the best step is damaged, no step is sound, or the template
            does not fit.
    """
    store, only = Store(directory), ("model_state", "extras", "tables") if weights_only else ()

    def as_saved(saved: Manifest) -> TrainState:
        state = template(saved.members[0]["replicas"])
        differences.check_members(saved, state, resize=False, where=store.folder(saved.step))
        return state

    def read(step: int | None, *, is_best: bool = False) -> Snapshot | None:
        loaded = loading.load_state(store, step, as_saved, only=only)
        if loaded is None:
            return None
        saved, damaged = loaded.manifest, store.unreadable() if is_best else loaded.damaged
        return Snapshot(loaded.values(), saved.step, saved.metrics, is_best, damaged)

    ranking = Retention(None, None, best, best_mode)
    while step is None and best and (chosen := ranking.best(store)) is not None:
        try:
            return read(chosen, is_best=True)
        except UsageError:
            if chosen in store.candidates():  # Or else a live run has just saved a better one.
                raise
    return read(step)
