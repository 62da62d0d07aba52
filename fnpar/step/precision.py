"""Low-precision compute over float32 master weights, and the loss scale that float16 needs."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from fnpar._checks import is_number, step_count
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.strategies import Outcome

ComputeType = Literal["float32", "bfloat16", "float16"]


class LossScale(NamedTuple):
    """The factor by which a float16 loss is multiplied. All replicas share it."""

    scale: jax.Array
    good: jax.Array
    bad: jax.Array


@dataclasses.dataclass(frozen=True)
class Precision:
    """The type that `fnpar.gradients` computes in, while the state keeps float32 parameters.

    With "float16" the loss is multiplied by a scale before it is differentiated, and the gradients
    are divided by it before any rule sees them. An overflow skips the update on all replicas.

    Attributes:
        compute: "float32", "bfloat16" or "float16". The other attributes are for the last.
        initial_scale: The scale at the start.
        grow_after: After this many good steps in a row, the scale is multiplied by `growth`.
        growth: The factor by which the scale grows.
        shrink_after: After this many skipped updates in a row, it is multiplied by `shrink`.
        shrink: The factor by which it shrinks.
        min_scale: The scale never falls below this.
    """

    compute: ComputeType
    _: dataclasses.KW_ONLY
    initial_scale: float = 2.0**15
    grow_after: int = 2000
    growth: float = 2.0
    shrink_after: int = 1
    shrink: float = 0.5
    min_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.compute not in get_args(ComputeType):
            raise UsageError(f"compute={self.compute!r} must be one of {get_args(ComputeType)}.")
        step_count("grow_after", self.grow_after, least=1)
        step_count("shrink_after", self.shrink_after, least=1)
        _require_between("min_scale", self.min_scale, 2.0**-100, 2.0**100)
        _require_between("initial_scale", self.initial_scale, self.min_scale, 2.0**100)
        _require_between("growth", self.growth, 1, math.inf)
        _require_between("shrink", self.shrink, 2.0**-100, 1)

    def cast(self, tree: PyTree) -> PyTree:
        """`tree` with its floating-point leaves in the compute type. Use it on a model's inputs."""
        return cast_floats(tree, self.compute)


def cast_floats(tree: PyTree, dtype: Any) -> PyTree:
    def cast(x: Any) -> Any:
        return jnp.asarray(x, dtype) if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) else x

    return jax.tree.map(cast, tree)


def initial_scale(precision: Precision | None) -> LossScale | None:
    if precision is None or precision.compute != "float16":
        return None
    return LossScale(jnp.float32(precision.initial_scale), jnp.int32(0), jnp.int32(0))


def next_scale(state: LossScale, precision: Precision, outcome: Outcome, steps: Any) -> LossScale:
    """Paddle's rule. With a period it acts at syncs, each of which stands for `steps` steps."""
    overflowed = outcome.skipped > 0
    good = jnp.where(overflowed, 0, state.good + steps * outcome.applied)
    bad = jnp.where(overflowed, state.bad + 1, jnp.where(outcome.applied, 0, state.bad))
    grows, shrinks = good >= precision.grow_after, bad >= precision.shrink_after
    grown = state.scale * precision.growth
    scale = jnp.where(grows & jnp.isfinite(grown), grown, state.scale)
    scale = jnp.where(shrinks, jnp.maximum(scale * precision.shrink, precision.min_scale), scale)
    return LossScale(scale, jnp.where(grows, 0, good), jnp.where(shrinks, 0, bad))


def _require_between(name: str, value: Any, low: float, high: float) -> None:
    if not is_number(value) or not low <= float(value) <= high:
        raise UsageError(f"{name}={value!r} must be a number from {low:g} to {high:g}.")
