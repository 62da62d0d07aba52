"""What a sync does for a replica's optimizer, whose parameters it moves behind its back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import optax
from optax import contrib

from fnpar._trees import PyTree
from fnpar.collectives import Axes
from fnpar.strategies._average import has_iterates, map_iterates
from fnpar.strategies._consensus import mean_around
from fnpar.strategies._local.schedules import cleared
from fnpar.strategies._probes import (
    Bounds,
    Copy,
    TracedStep,
    find_bounds,
    find_copies,
    shifted,
    within_bounds,
)
from fnpar.strategies._refusals import unknown


@dataclasses.dataclass(frozen=True)
class Upkeep:
    init: Callable[[PyTree], PyTree]
    resets: bool
    bounds: Bounds
    anchors: list[Copy]
    """The copies of the parameters that stay where they are."""
    followers: list[Copy]
    """Those that must move with the parameters, or the next step would undo the sync."""

    @classmethod
    def of(
        cls,
        init: Callable[[PyTree], PyTree],
        step: TracedStep | None,
        *,
        resets: bool,
        every_step: bool,
    ) -> Upkeep:
        if step is None:
            return cls(init, resets, Bounds(), [], [])
        copies = find_copies(init, step)
        # Where every step is a sync, SAM's copy is shared, and leads all back from their detour.
        shared = [contrib.SAMState] if every_step else []
        followers = unknown(step.state, [copy for copy in copies if copy.follows], *shared)
        anchors = [copy for copy in copies if not copy.follows]
        return cls(init, resets, find_bounds(step), anchors, followers)

    def bounded(
        self,
        updates: PyTree,
        params: PyTree,
        moved: PyTree,
        weight: jax.Array | None,
        axes: Axes,
        applied: jax.Array,
    ) -> PyTree:
        """The shared `updates`, within the bounds of the optimizer whose own move was `moved`.

        Those of a sync that is not `applied` stay zero, wherever the parameters lie.
        """

        def anywhere(flags: jax.Array) -> jax.Array:
            return axes.all_rows(flags & (weight is None or weight > 0)).any(0) | ~applied

        if params is None:
            return updates
        return within_bounds(self.bounds, updates, params, moved, anywhere)

    def changes(self, state: PyTree) -> bool:
        return bool(self.resets or self.followers or has_iterates(state))

    def __call__(
        self,
        state: PyTree,
        updates: PyTree,
        params: PyTree,
        moved: PyTree,
        weight: jax.Array | None,
        axes: Axes,
    ) -> PyTree:
        """The `state` of the optimizer whose own move was `moved`, after the shared `updates`."""
        if params is None:
            return cleared(state, self.init(updates)) if self.resets else state

        def shared(z: PyTree, origin: PyTree) -> PyTree:
            return axes.varying(mean_around(origin, z, weight, axes))

        if self.followers:
            ends = (optax.apply_updates(params, move) for move in (moved, updates))
            state = shifted(self.init, state, [copy.leaf for copy in self.followers], *ends)
        if axes.size > 1 and has_iterates(state):
            # Or each would wander off with its own data, and take the evaluation weights along.
            state = map_iterates(shared, state, self.init(params))
        if self.resets:  # Some optimizers remember where they start, and would go back there.
            state = cleared(state, self.init(optax.apply_updates(params, updates)))
        return state
