"""From the replicas' moves to the shared step: the rule, the safeguard and the outer optimizer."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fnpar._trees import PyTree
from fnpar.collectives import Axes
from fnpar.rules import Rule
from fnpar.strategies import _base as base
from fnpar.strategies import _polling as polling
from fnpar.strategies._finite import guarded_step, magnitude
from fnpar.strategies._local.safeguard import Guarded, Safeguard
from fnpar.strategies._local.state import LocalState, unguarded
from fnpar.strategies._sharded import agreed

_log = logging.getLogger("fnpar.strategies")


class Combined(NamedTuple):
    result: PyTree
    rule: PyTree
    """The rule's new state, without the safeguard's."""
    report: jax.Array | None
    """For the safeguard, if it is on."""


class Synced(NamedTuple):
    """Unless the outcome is `applied`, the updates are zero and the two states are the old ones."""

    updates: PyTree
    rule: PyTree
    outer: PyTree
    outcome: base.Outcome


@dataclasses.dataclass(frozen=True)
class Sync:
    rule: Rule
    outer: Callable[[int], optax.GradientTransformation | None]
    safeguard: Safeguard | None
    has_period: bool
    is_sharded: bool

    def combine(
        self, moved: PyTree, state: LocalState, params: PyTree, weight: jax.Array | None, axes: Axes
    ) -> Combined:
        with jax.named_scope("fnpar/combine"):
            result, rule = self.rule.combine(
                axes.varying(moved), unguarded(state).rule, axis_name=axes.name, weight=weight
            )
        guard = self._guard(state, params, axes.size)
        return Combined(result, rule, guard.report(moved, weight) if guard else None)

    def idle(self, moved: PyTree, state: LocalState, axes: Axes) -> Combined:
        """Stands in for `combine` between syncs, with a result that must not be used.

        It is the move itself where that can pass for shared, so that the two have one buffer.
        """
        report = None
        if self._guard(state, moved, axes.size):
            report = jnp.zeros(1 + len(state.rule.excess), jnp.result_type(*jax.tree.leaves(moved)))
        if axes.rows > 1 or self.is_sharded:
            zeros = jax.tree.map(jnp.zeros_like, moved)
            return Combined(
                agreed(zeros) if self.is_sharded else zeros, unguarded(state).rule, report
            )
        for name in axes.mapped:
            moved = jax.tree.map(lambda x: x[0], jax.lax.all_gather(moved, name))
        return Combined(moved, unguarded(state).rule, report)

    def conclude(
        self,
        combined: Combined,
        state: LocalState,
        params: PyTree,
        faulty: jax.Array,
        weight: jax.Array | None,
        axes: Axes,
    ) -> Synced:
        result, rule, report = combined
        if isinstance(state.rule, Guarded):
            rule = state.rule._replace(rule=rule)
        outer, guard = self.outer(axes.size), None if report is None else self.safeguard
        if guard:
            with jax.named_scope("fnpar/safeguard"):
                own = guard.dots(result, rule, params, axes, is_sharded=self.is_sharded)
                report = jnp.concatenate([x for x in (report, own.shares) if x is not None])
                poll = polling.poll(faulty, weight, axes, report, after=magnitude(own.whole[0]))
                dots, reports = own.completed(poll.reports, axes)
                size, factors = magnitude(dots[0]), guard.factors(dots, rule, reports)
        else:
            size = magnitude(result, is_sharded=self.is_sharded)
            poll = polling.poll(faulty, weight, axes, after=size)

        def judge(is_finite: Any) -> base.Outcome:
            return polling.judge(poll.culprit, poll.active, is_finite & jnp.isfinite(size), weight)

        def step(keep: Any) -> tuple[PyTree, PyTree]:
            if not guard:
                return base.zero_unless(keep, result), base.select(keep, rule, state.rule)
            kept = rule._replace(rule=base.select(keep, rule.rule, state.rule.rule))
            return guard.step(result, kept, factors, keep, is_sharded=self.is_sharded)

        if not outer:
            outcome = judge(True)
            return Synced(*step(outcome.applied), state.outer, outcome)
        updates, after = step(True)
        with jax.named_scope("fnpar/outer_optimizer"):
            arguments = jax.tree.map(jnp.negative, updates), state.outer, params
            bound = magnitude(updates, is_sharded=self.is_sharded) if guard else size
            updates, outer_state, outcome = guarded_step(
                outer.update, arguments, bound, judge, is_sharded=self.is_sharded
            )
        after = base.select(outcome.applied, after, state.rule)
        return Synced(updates, after, outer_state, outcome)

    def adds_up(self, replicas: int) -> str | None:
        """The method, if the rule makes a longer move of the replicas' than their mean."""
        if "adasum" in self.rule.name and replicas > (self.rule.adasum_group or 1):
            return "Adasum"
        return "rules.sum" if self.rule.name == "sum" and replicas > 1 else None

    def needs_guard(self, replicas: int) -> bool:
        """In a period, the replicas may be resized to a count at which moves add up."""
        return self.has_period or bool(self.adds_up(replicas))

    def _guard(self, state: LocalState, params: PyTree, replicas: int) -> Safeguard | None:
        """The safeguard, unless the run began without it or it could change nothing."""
        if not (isinstance(state.rule, Guarded) and self.needs_guard(replicas)):
            return None
        if params is None:
            _log.warning(
                "Adasum's safeguard is off, because update was given no parameters to measure the "
                "step against. Call update(grads, state, params), or pass trust=None."
            )
            return None
        return self.safeguard if jax.tree.leaves(params) else None
