"""One replica's step of its own optimizer, which counts only once it has been judged."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import optax

from fnpar._trees import PyTree
from fnpar.collectives import Axes
from fnpar.strategies import _base as base
from fnpar.strategies._finite import magnitude, proved_limit, stays_finite
from fnpar.strategies._local.noise import with_own_noise
from fnpar.strategies._local.schedules import but_for_schedules
from fnpar.strategies._probes import TracedStep


class OwnStep(NamedTuple):
    moved: PyTree
    optimizer: PyTree
    faulty: jax.Array
    traced: TracedStep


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
    faulty = base.is_faulty(is_finite & base.all_finite(extra_args), weight)
    if weight is not None:
        moved, new = base.zero_unless(weight > 0, moved), but_for_schedules(weight > 0, new, old)
    return OwnStep(moved, new, faulty, traced)
