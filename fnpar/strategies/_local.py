"""The shape in which replicas step their own optimizers and combine how far they moved."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar._checks import step_count
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree
from fnpar.collectives import Axes, AxisName
from fnpar.rules import Rule, inherit, require_rule
from fnpar.strategies import _base as base
from fnpar.strategies import _refusals as refusals
from fnpar.strategies._average import Average
from fnpar.strategies._base import Exchange, Outcome, Progress, Strategy, Update
from fnpar.strategies._finite import stays_finite
from fnpar.strategies._noise import with_own_noise
from fnpar.strategies._period import Clock, Period
from fnpar.strategies._probes import (
    TracedStep,
    find_bounds,
    without_arguments,
)
from fnpar.strategies._resizing import common_move, pooled_optimizers
from fnpar.strategies._safeguard import Guarded, Safeguard
from fnpar.strategies._schedules import but_for_schedules
from fnpar.strategies._upkeep import Upkeep

_log = logging.getLogger("fnpar.strategies")


class Pending(NamedTuple):
    """What one replica has done since the last sync."""

    displacement: PyTree
    weight: jax.Array
    skipped: jax.Array
    streak: jax.Array


class LocalState(NamedTuple):
    optimizer: PerReplica[PyTree]
    rule: PyTree
    outer: PyTree
    pending: PerReplica[Pending] | None = None
    """None at period 1, as is `clock`."""
    clock: Clock | None = None


def local(
    optimizer: optax.GradientTransformation,
    rule: Rule,
    period: int = 1,
    outer: optax.GradientTransformation | None = None,
) -> Strategy:
    """Each replica takes `period` steps of its own optimizer; `rule` combines the displacements.

    The result moves the shared parameters, directly or through `outer`, an optimizer that is given
    its negative as a gradient. Nothing is exchanged between syncs. Everything in `optimizer`,
    clipping and weight decay included, acts on each replica separately.

    >>> import optax, fnpar
    >>> fnpar.strategies.local(optax.adam(1e-3), fnpar.rules.mean(), period=8)
    <Strategy local(mean, period=8)>
    """
    fixed = None if outer is None else base.as_optimizer(outer, "outer")
    return build(optimizer, rule, Period(step_count("period", period, least=1)), lambda _: fixed)


def build(
    optimizer: optax.GradientTransformation,
    rule: Rule,
    period: Period,
    outer: Callable[[int], optax.GradientTransformation | None] = lambda _: None,
    *,
    reset_optimizer: bool = False,
    safeguard: Safeguard | None = None,
    name: str = "local",
) -> Strategy:
    """`local` with all that the named methods need; `outer` is given the number of replicas."""
    require_rule(rule)
    shape = _Local(base.as_optimizer(optimizer), rule, period, outer, reset_optimizer, safeguard)
    name = f"{name}({rule.name}, period={'adaptive' if period.adaptive else period.length})"
    strategy = Strategy(
        name=name,
        init=shape.init,
        update=shape.every_step,
        resize=shape.resize,
        rule=rule,
        average=Average(shape.init),
        check=shape.check,
    )
    if period.longest == 1:
        return strategy
    return dataclasses.replace(
        strategy,
        update=shape.every_period,
        period=period.longest,
        local_params=shape.local_params,
        synchronize=shape.synchronize,
        progress=shape.progress,
    )


def unguarded(state: PyTree) -> PyTree:
    """Any strategy's state as it would be without Adasum's safeguard, which then stays off."""
    if isinstance(state, LocalState) and isinstance(state.rule, Guarded):
        return state._replace(rule=state.rule.rule)
    return state


@dataclasses.dataclass(frozen=True)
class _Local:
    optimizer: optax.GradientTransformationExtraArgs
    rule: Rule
    period: Period
    outer: Callable[[int], optax.GradientTransformation | None]
    reset_optimizer: bool
    safeguard: Safeguard | None

    def init(self, params: PyTree) -> LocalState:
        outer, rule = self.outer(1), self.rule.init(params)
        if self.safeguard:
            rule = self.safeguard.init(rule, params, has_period=self.period.longest > 1)
        state = LocalState(
            PerReplica(self.optimizer.init(params)),
            rule,
            outer.init(params) if outer else (),
        )
        if self.period.longest == 1:
            return state
        return state._replace(pending=_nothing_pending(params), clock=self.period.init())

    def check(self, state: LocalState, params: PyTree, replicas: int) -> None:
        refusals.require_usable(state, params)
        if method := self._adds_up(replicas):
            refusals.require_fixed_rate(state.optimizer, replicas, method)
        if _has_momentum(state):
            refusals.require_no_runaway(state.optimizer, is_reset=self.reset_optimizer)
        if self.reset_optimizer:
            refusals.require_resettable(state.optimizer)

    def every_step(
        self,
        grads: PyTree,
        state: LocalState,
        params: PyTree,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
        **extra_args: Any,
    ) -> Update:
        axes = Axes.of(axis_name)
        weight = self._check_inputs(grads, state, params, weight, axes)
        moved, optimizer, faulty, upkeep = self._step(
            grads, state, params, weight, extra_args, axes
        )
        stepped = state._replace(optimizer=optimizer)
        combined, (updates, new, outcome) = self._sync(
            moved, stepped, params, faulty, weight, axes, upkeep
        )
        outcome = outcome._replace(exchange=Exchange(moved, combined))
        state = base.select(outcome.applied, new, state)
        return base.zero_unless(outcome.applied, updates), state, outcome

    def every_period(
        self,
        grads: PyTree,
        state: LocalState,
        params: PyTree,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
        **extra_args: Any,
    ) -> Update:
        assert state.pending is not None
        assert state.clock is not None
        if self.period.adaptive and "value" not in extra_args:
            raise UsageError(
                "An adaptive period follows the loss: apply_gradients(..., value=loss)."
            )
        axes = Axes.of(axis_name)
        weight = self._check_inputs(grads, state, params, weight, axes)
        own = self.local_params(state, params)
        moved, optimizer, faulty, upkeep = self._step(grads, state, own, weight, extra_args, axes)
        weight = jnp.float32(1) if weight is None else weight
        before, clock = state.pending.value, state.clock.tick()
        pending = before._replace(
            displacement=jax.tree.map(jnp.add, before.displacement, moved),
            weight=before.weight + weight,
        )
        stepped = state._replace(optimizer=optimizer, pending=PerReplica(pending))

        def between_syncs() -> tuple[PyTree, Update]:
            new = base.select(~faulty, stepped, state)
            assert new.pending is not None
            counted = new.pending.value._replace(
                skipped=before.skipped + faulty,
                streak=jnp.where(
                    faulty, before.streak + 1, jnp.where(weight > 0, 0, before.streak)
                ),
            )
            outcome = Outcome(False, kept=~faulty & (weight > 0), weight=pending.weight)
            new = new._replace(pending=PerReplica(counted), clock=clock)
            zeros = jax.tree.map(jnp.zeros_like, before.displacement)
            return zeros, (zeros, new, _as_arrays(outcome))

        def at_sync() -> tuple[PyTree, Update]:
            loss = None
            if self.period.adaptive:
                loss = base.consensus(jnp.asarray(extra_args["value"], jnp.float32), weight, axes)
            ending = stepped._replace(clock=self.period.restart(clock, loss))
            combined, (updates, new, outcome) = self._end_period(
                ending, state, params, faulty, axes, upkeep
            )
            return combined, (updates, new, outcome._replace(kept=outcome.applied & (weight > 0)))

        is_over = self.period.is_over(clock)
        combined, (updates, state, outcome) = lax.cond(is_over, at_sync, between_syncs)
        # Where the two are equal, the branches make only one.
        result = combined if self.outer(axes.size) or self.safeguard else updates
        return updates, state, outcome._replace(exchange=Exchange(pending.displacement, result))

    def synchronize(self, state: LocalState, params: PyTree, *, axis_name: AxisName) -> Update:
        assert state.clock is not None
        ending = state._replace(clock=self.period.restart(state.clock, None))
        axes, own = Axes.of(axis_name), self.local_params(state, params)
        step = without_arguments(self.optimizer, own, state.optimizer.value, own)
        upkeep = self._upkeep(step, axes.size)
        return self._end_period(ending, state, params, jnp.bool_(False), axes, upkeep)[1]

    def local_params(self, state: LocalState, params: PyTree) -> PyTree:
        assert state.pending is not None
        return optax.apply_updates(params, state.pending.value.displacement)

    def progress(self, state: LocalState) -> Progress:
        assert state.pending is not None
        assert state.clock is not None
        return Progress(state.clock.phase, self.period.now(state.clock), state.pending.value.weight)

    def resize(self, state: LocalState, replicas: int) -> LocalState:
        """Optimizers are inherited; mid-period, all go on from where the old ones would meet."""
        old = state.pending.value if state.pending else None
        pooled = PerReplica(pooled_optimizers(state.optimizer.value, old.weight if old else None))
        resized = inherit(state._replace(optimizer=pooled, rule=()), replicas)
        resized = resized._replace(rule=self.rule.resize(state.rule, replicas))
        if old is None:
            return resized
        common = common_move(old.displacement, old.weight, self.rule, replicas)
        if self.safeguard and isinstance(resized.rule, Guarded):
            rule = self.safeguard.resize(resized.rule, old.displacement, old.weight, common)
            resized = resized._replace(rule=rule)
        displacement = jax.tree.map(
            lambda x, like: jnp.broadcast_to(x, (replicas, *x.shape)).astype(like.dtype),
            common,
            old.displacement,
        )
        none = jnp.zeros(replicas, jnp.int32)
        weight = jnp.full(replicas, old.weight.sum() / replicas)
        pending = Pending(
            displacement, weight, none.at[0].set(old.skipped.sum(dtype=jnp.int32)), none
        )
        return resized._replace(pending=PerReplica(pending))

    def _adds_up(self, replicas: int) -> str | None:
        """The method, if the rule makes a longer move of the replicas' than their mean."""
        if "adasum" in self.rule.name and replicas > (self.rule.adasum_group or 1):
            return "Adasum"
        return "rules.sum" if self.rule.name == "sum" and replicas > 1 else None

    def _check_inputs(
        self, grads: PyTree, state: LocalState, params: PyTree, weight: Any, axes: Axes
    ) -> jax.Array | None:
        self.check(state, grads, axes.size)
        return base.check_inputs(grads, params, weight, axes)

    def _step(
        self,
        grads: PyTree,
        state: LocalState,
        params: PyTree,
        weight: jax.Array | None,
        extra_args: dict[str, Any],
        axes: Axes,
    ) -> tuple[PyTree, PerReplica[PyTree], jax.Array, Upkeep]:
        """Steps this replica's optimizer: the move, its state, whether it is faulty, its upkeep."""
        old = state.optimizer.value
        update = with_own_noise(functools.partial(self.optimizer.update, **extra_args), axes)
        with jax.named_scope("fnpar/optimizer"):
            step = TracedStep(update, grads, old, params)
            moved, new = step.run(grads, old, params)
        is_finite = stays_finite(grads, moved, old, new) & base.all_finite(extra_args)
        if weight is not None:
            moved, new = (
                base.zero_unless(weight > 0, moved),
                but_for_schedules(weight > 0, new, old),
            )
        upkeep = self._upkeep(step, axes.size)
        self._refuse(upkeep, step, state.outer, axes.size)
        return moved, PerReplica(new), base.is_faulty(is_finite, weight), upkeep

    def _refuse(self, upkeep: Upkeep, step: TracedStep, outer_state: PyTree, replicas: int) -> None:
        """What only the optimizer's traced step shows. A sync alone refuses nothing."""
        outer, method = self.outer(replicas), self._adds_up(replicas)
        if upkeep.bounds.projects and (method or outer):
            last = outer and without_arguments(outer, step.params, outer_state, step.params)
            if not (last and find_bounds(last).projects):
                refusals.require_no_projection(upkeep.bounds, method or "the outer optimizer")
        if self.reset_optimizer:
            refusals.require_no_acprop(step)
        if cause := method or (self.reset_optimizer and "reset_optimizer=True"):
            refusals.require_no_copies(step.state, upkeep.anchors, cause)

    def _upkeep(self, step: TracedStep | None, replicas: int) -> Upkeep:
        is_plain = replicas == 1 and not self.outer(replicas)
        options = {"resets": self.reset_optimizer, "every_step": self.period.longest == 1}
        return Upkeep.of(self.optimizer.init, None if is_plain else step, **options)

    def _sync(
        self,
        moved: PyTree,
        state: LocalState,
        params: PyTree,
        faulty: jax.Array,
        weight: jax.Array | None,
        axes: Axes,
        upkeep: Upkeep,
    ) -> tuple[PyTree, Update]:
        """The rule's result, and the update that comes of it if its outcome is `applied`."""
        guard = self._guard(state, params, axes.size)
        poll = base.poll(faulty, weight, axes, guard.report(moved, weight) if guard else None)
        with jax.named_scope("fnpar/combine"):
            combined, rule = self.rule.combine(
                axes.varying(moved), unguarded(state).rule, axis_name=axes.name, weight=weight
            )
        if isinstance(state.rule, Guarded):
            rule = state.rule._replace(rule=rule)
        if guard:
            with jax.named_scope("fnpar/safeguard"):
                updates, rule, is_finite = guard(combined, rule, params, poll.reports)
        else:
            updates, is_finite = combined, base.all_finite(combined)
        state = state._replace(rule=rule)
        if outer := self.outer(axes.size):
            with jax.named_scope("fnpar/outer_optimizer"):
                gradient = jax.tree.map(jnp.negative, updates)
                updates, outer_state = outer.update(gradient, state.outer, params)
                is_finite = stays_finite(gradient, updates, state.outer, outer_state)
            state = state._replace(outer=outer_state)
        updates, optimizer = upkeep(updates, state.optimizer.value, params, moved, weight, axes)
        outcome = base.judge(poll.culprit, poll.active, is_finite, weight)
        return combined, (updates, state._replace(optimizer=PerReplica(optimizer)), outcome)

    def _guard(self, state: LocalState, params: PyTree, replicas: int) -> Safeguard | None:
        """The safeguard, unless the run began without it or it could change nothing."""
        if not isinstance(state.rule, Guarded):
            return None
        if self.period.longest == 1 and not self._adds_up(replicas):  # Else it may be resized.
            return None
        if params is None:
            _log.warning(
                "Adasum's safeguard is off, because update was given no parameters to measure the "
                "step against. Call update(grads, state, params), or pass trust=None."
            )
            return None
        return self.safeguard

    def _end_period(
        self,
        stepped: LocalState,
        before: LocalState,
        params: PyTree,
        faulty: jax.Array,
        axes: Axes,
        upkeep: Upkeep,
    ) -> tuple[PyTree, Update]:
        """Syncs from `stepped`, and gives the rule's result beside the update.

        If the sync is skipped, `before` stands and the next call tries again.
        """
        assert stepped.pending is not None
        assert before.pending is not None
        pending = stepped.pending.value
        combined, (updates, new, outcome) = self._sync(
            pending.displacement, stepped, params, faulty, pending.weight, axes, upkeep
        )
        fresh = _nothing_pending(params)
        combined, updates = (
            base.select(outcome.applied, x, fresh.value.displacement) for x in (combined, updates)
        )

        # Skips since the last sync are reported now. A streak goes on only if this call fails too.
        counts = axes.all_rows(jnp.stack([pending.skipped, pending.streak]))
        earlier = jnp.where(counts[:, 0].any(), counts[:, 0].argmax(), -1)
        outcome = outcome._replace(
            skipped=outcome.skipped + counts[:, 0].sum(),
            streak=outcome.streak * (1 + counts[:, 1].max()),
            culprit=jnp.where(outcome.skipped > 0, outcome.culprit, earlier),
        )
        reported = before.pending.value._replace(
            skipped=fresh.value.skipped, streak=fresh.value.streak
        )
        state = base.select(
            outcome.applied,
            new._replace(pending=fresh),
            before._replace(pending=PerReplica(reported)),
        )
        return combined, (updates, state, _as_arrays(outcome))


def _has_momentum(state: LocalState) -> bool:
    return any(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(state.outer))


def _nothing_pending(params: PyTree) -> PerReplica[Pending]:
    # At least float32: steps too small to change a bfloat16 parameter still add up.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")), params)
    return PerReplica(Pending(zeros, jnp.float32(0), jnp.int32(0), jnp.int32(0)))


def _as_arrays(outcome: Outcome) -> Outcome:
    """Both branches of a conditional must give the same types."""
    dtypes = bool, jnp.int32, jnp.int32, jnp.int32, bool, jnp.float32
    fields: Iterator[Any] = map(jnp.asarray, outcome, dtypes)
    return Outcome(*fields)
