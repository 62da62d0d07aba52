"""One replica's step of its own optimizer, which counts only once it has been judged."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from fnpar._trees import PyTree
from fnpar.collectives import Axes, on_cpu
from fnpar.strategies import _base as base
from fnpar.strategies import _polling as polling
from fnpar.strategies._finite import magnitude, proved_limit, stays_finite
from fnpar.strategies._local.noise import with_own_noise
from fnpar.strategies._local.schedules import but_for_schedules
from fnpar.strategies._probes import TracedStep


class OwnStep(NamedTuple):
    moved: PyTree
    faulty: jax.Array
    traced: TracedStep
    commit: Callable[..., PyTree]
    """`(keep, finish)` gives `finish` of the optimizer's new state if `keep`, and else the old."""


def own_step(
    optimizer: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    old: PyTree,
    params: PyTree,
    weight: jax.Array | None,
    extra_args: dict[str, Any],
    axes: Axes,
) -> OwnStep:
    update = with_own_noise(functools.partial(optimizer.update, **extra_args), axes)
    with jax.named_scope("fnpar/optimizer"):
        traced = TracedStep(update, grads, old, params)
        moved, new = traced.run(grads, old, params)
    limit = proved_limit(traced)
    is_finite = magnitude(grads) <= limit if limit else stays_finite(grads, moved, old, new)
    faulty = polling.is_faulty(is_finite & base.all_finite(extra_args), weight)
    if weight is not None:
        moved = base.zero_unless(weight > 0, moved)
    if on_cpu():  # Or XLA would store the move once for each reader. Elsewhere it fuses them.
        moved = jax.tree.map(jax.lax.optimization_barrier, moved)

    def commit(keep: jax.Array, finish: Callable[[PyTree], PyTree] = lambda x: x) -> PyTree:
        def finished(new: PyTree) -> PyTree:
            new = new if weight is None else but_for_schedules(weight > 0, new, old)
            return base.select(True, finish(new), old)

        # On a CPU, XLA would store the new state, copy the old one, and then choose.
        if on_cpu() and traced.is_cheap and not axes.checked:
            return jax.lax.cond(
                keep, lambda: finished(traced.run(grads, old, params)[1]), lambda: old
            )
        return base.select(keep, finished(new), old)

    return OwnStep(moved, faulty, traced, commit)
