"""What a strategy says so that a step can keep its shared optimizer in slices.

The strategy and the optimizer are traced on whole arrays. Two marks in that program tell the step
where values become the same on all replicas, and the step splits them from there on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from fnpar import rules
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import STEP_AXES, Axes, AxisName, stacked_leaves
from fnpar.rules import Rule, all_weights, ratio

AGREED = Primitive("fnpar_agreed")
"""Its operands, which are the same on all replicas."""
SUMMED = Primitive("fnpar_summed")
"""The sum over the replicas of each operand times `factor`, which is the last if `weighted`."""
COMBINED = Primitive("fnpar_combined")
"""What `combine` makes of the replicas' operands. It can work on slices, as Adasum does."""

MARKS = AGREED, SUMMED, COMBINED
for _mark in MARKS:
    _mark.multiple_results = True


def _widened(kind: Any) -> Any:
    return kind.update(dtype=jnp.promote_types(kind.dtype, jnp.float32), weak_type=False)


AGREED.def_abstract_eval(lambda *x, specs: x)
SUMMED.def_abstract_eval(lambda *x, specs, **_: list(map(_widened, x[: len(specs)])))
COMBINED.def_abstract_eval(lambda *x, specs, **_: x[: len(specs)])


def agreed(tree: PyTree) -> PyTree:
    """A tree like the parameters, of which the caller vouches that all replicas have the same."""
    return _marked(AGREED, tree)


def summed(tree: PyTree, factor: jax.Array | None = None) -> PyTree:
    """The sum over the replicas, in at least float32, of a tree like the parameters.

    A `factor` of 0 leaves a replica out, whatever it holds.
    """
    return _marked(SUMMED, tree, factor)


def is_linear(rule: Rule | None) -> bool:
    """Whether it is the plain mean or sum, in slices."""
    return bool(rule and isinstance(rule.combine, _Linear))


def is_plain_mean(rule: Rule) -> bool:
    """In slices or not."""
    return rule.combine == _Linear(is_mean=True) or _is_made_by(rule, rules.mean)


@dataclasses.dataclass(frozen=True)
class _Linear:
    """A reduce-scatter. It ignores a replica of weight 0 by itself."""

    is_mean: bool

    def __call__(
        self, tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        axes, factor = Axes.of(axis_name), None
        count: Any = axes.size
        if weight is not None:
            weights = all_weights(weight, axes)
            factor, count = ratio(weight, weights.max()), ratio(weights.sum(), weights.max())

        def result(total: jax.Array, like: jax.Array) -> jax.Array:
            return (ratio(total, count) if self.is_mean else total).astype(like.dtype)

        return jax.tree.map(result, summed(tree, factor), tree), state


def in_slices(rule: Rule) -> Rule:
    """The same rule in a step, but each device gets only its slice of the result."""

    def adasum(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        def combine(leaves: list[Any], axis_name: AxisName, weight: Any) -> list[Any]:
            parts = flatten(tree)[1].unflatten(leaves)
            return jax.tree.leaves(rule.combine(parts, state, axis_name=axis_name, weight=weight))

        stacked = stacked_leaves(rule.stacked, tree)
        return _marked(COMBINED, tree, weight, combine=combine, stacked=stacked), state

    if (is_mean := _is_made_by(rule, rules.mean)) or _is_made_by(rule, rules.sum):
        return dataclasses.replace(rule, combine=_Linear(is_mean))
    if _is_made_by(rule, rules.adasum) and rule.adasum_group == 1:
        return dataclasses.replace(rule, combine=adasum)
    raise UsageError(
        "shard_optimizer=True works with the rules mean, sum and adasum, without wire= or groups. "
        f"The rule {rule.name} gives every device its whole result, so gathering the parameters "
        "would send more than before. Use one of those rules, or leave the option out."
    )


def require_flag(shard_optimizer: Any) -> bool:
    if not isinstance(shard_optimizer, bool):
        raise UsageError(f"shard_optimizer={shard_optimizer!r} must be True or False.")
    return shard_optimizer


def _is_made_by(rule: Rule, factory: Callable[[], Rule]) -> bool:
    """Not by its name, which a rule that was given another `combine` may have kept."""
    return getattr(rule.combine, "__code__", None) is factory().combine.__code__  # type: ignore[attr-defined]


def _marked(mark: Primitive, tree: PyTree, weight: Any = None, **params: Any) -> PyTree:
    leaves, structure = flatten(tree)
    known = Axes.of(STEP_AXES).leaves
    specs = tuple(spec for _, spec in known) if known else (jax.P(),) * len(leaves)
    operands = leaves if weight is None else [*leaves, weight]
    return structure.unflatten(mark.bind(*map(jnp.asarray, operands), specs=specs, **params))
