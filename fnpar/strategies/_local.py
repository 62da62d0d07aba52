"""The shape in which replicas step their own optimizers and combine how far they moved."""

from __future__ import annotations

import dataclasses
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
from fnpar.rules import Rule, inherit, ratio, require_rule
from fnpar.strategies import _base as base
from fnpar.strategies import _refusals as refusals
from fnpar.strategies._average import Average
from fnpar.strategies._base import Exchange, Outcome, Progress, Strategy, Update
from fnpar.strategies._period import Clock, Period
from fnpar.strategies._probes import within_bounds
from fnpar.strategies._schedules import but_for_schedules, cleared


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
    name: str = "local",
) -> Strategy:
    """`local` with all that the named methods need; `outer` is given the number of replicas."""
    require_rule(rule)
    shape = _Local(base.as_optimizer(optimizer), rule, period, outer, reset_optimizer)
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


@dataclasses.dataclass(frozen=True)
class _Local:
    optimizer: optax.GradientTransformationExtraArgs
    rule: Rule
    period: Period
    outer: Callable[[int], optax.GradientTransformation | None]
    reset_optimizer: bool

    def init(self, params: PyTree) -> LocalState:
        outer = self.outer(1)
        state = LocalState(
            PerReplica(self.optimizer.init(params)),
            self.rule.init(params),
            outer.init(params) if outer else (),
        )
        if self.period.longest == 1:
            return state
        return state._replace(pending=_nothing_pending(params), clock=self.period.init())

    def check(self, state: LocalState, params: PyTree, replicas: int) -> None:
        refusals.require_usable(state, params)
        if self._adds_up(replicas):
            refusals.require_fixed_rate(state.optimizer, replicas, "Adasum")
        if replicas > 1 and any(
            jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(state.outer)
        ):
            refusals.require_no_runaway(state.optimizer)
        if replicas > 1 and self.reset_optimizer:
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
        moved, optimizer, faulty = self._step(grads, state, params, weight, extra_args)
        culprit, active = base.poll(faulty, weight, axes)
        stepped = state._replace(optimizer=optimizer)
        combined, updates, new = self._sync(moved, stepped, params, weight, axes)
        outcome = base.judge(culprit, active, updates, weight)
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
        moved, optimizer, faulty = self._step(grads, state, own, weight, extra_args)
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
                ending, state, params, faulty, axes
            )
            return combined, (updates, new, outcome._replace(kept=outcome.applied & (weight > 0)))

        is_over = self.period.is_over(clock)
        combined, (updates, state, outcome) = lax.cond(is_over, at_sync, between_syncs)
        # Without an outer optimizer the two are equal, and the branches then make only one.
        result = combined if self.outer(axes.size) else updates
        return updates, state, outcome._replace(exchange=Exchange(pending.displacement, result))

    def synchronize(self, state: LocalState, params: PyTree, *, axis_name: AxisName) -> Update:
        assert state.clock is not None
        ending = state._replace(clock=self.period.restart(state.clock, None))
        return self._end_period(ending, state, params, jnp.bool_(False), Axes.of(axis_name))[1]

    def local_params(self, state: LocalState, params: PyTree) -> PyTree:
        assert state.pending is not None
        return optax.apply_updates(params, state.pending.value.displacement)

    def progress(self, state: LocalState) -> Progress:
        assert state.pending is not None
        assert state.clock is not None
        return Progress(state.clock.phase, self.period.now(state.clock), state.pending.value.weight)

    def resize(self, state: LocalState, replicas: int) -> LocalState:
        """Optimizers are inherited; mid-period, all go on from the mean of where the old were."""
        resized = inherit(state._replace(rule=()), replicas)
        resized = resized._replace(rule=self.rule.resize(state.rule, replicas))
        if state.pending is None:
            return resized
        old = state.pending.value
        shares = ratio(old.weight, old.weight.sum())
        displacement = jax.tree.map(
            lambda x: jnp.broadcast_to(
                jnp.tensordot(shares, x, 1, precision="highest"), (replicas, *x.shape[1:])
            ).astype(x.dtype),
            old.displacement,
        )
        none = jnp.zeros(replicas, jnp.int32)
        weight = jnp.full(replicas, old.weight.sum() / replicas)
        pending = Pending(
            displacement, weight, none.at[0].set(old.skipped.sum(dtype=jnp.int32)), none
        )
        return resized._replace(pending=PerReplica(pending))

    def _adds_up(self, replicas: int) -> bool:
        """Whether Adasum, plain or within another rule, combines the moves."""
        return "adasum" in self.rule.name and replicas > (self.rule.adasum_group or 1)

    def _check_inputs(
        self, grads: PyTree, state: LocalState, params: PyTree, weight: Any, axes: Axes
    ) -> jax.Array | None:
        self.check(state, grads, axes.size)
        if (adds_up := self._adds_up(axes.size)) or (self.reset_optimizer and axes.size > 1):
            cause = "Adasum" if adds_up else "reset_optimizer=True"
            refusals.warn_if_anchored(self.optimizer.init, params, cause)
        return base.check_inputs(grads, params, weight, axes)

    def _step(
        self,
        grads: PyTree,
        state: LocalState,
        params: PyTree,
        weight: jax.Array | None,
        extra_args: dict[str, Any],
    ) -> tuple[PyTree, PerReplica[PyTree], jax.Array]:
        """Steps this replica's optimizer: the move, its new state, and whether it is faulty."""
        old = state.optimizer.value
        with jax.named_scope("fnpar/optimizer"):
            moved, new = self.optimizer.update(grads, old, params, **extra_args)
        faulty = base.is_faulty((base.as_moments_see(grads, old), moved, extra_args), weight)
        if weight is not None:
            moved, new = (
                base.zero_unless(weight > 0, moved),
                but_for_schedules(weight > 0, new, old),
            )
        return moved, PerReplica(new), faulty

    def _sync(
        self, moved: PyTree, state: LocalState, params: PyTree, weight: jax.Array | None, axes: Axes
    ) -> tuple[PyTree, PyTree, LocalState]:
        """The rule's result, the updates that the outer optimizer makes of it, and the state."""
        with jax.named_scope("fnpar/combine"):
            combined, rule = self.rule.combine(
                axes.varying(moved), state.rule, axis_name=axes.name, weight=weight
            )
        updates, state = combined, state._replace(rule=rule)
        if outer := self.outer(axes.size):
            with jax.named_scope("fnpar/outer_optimizer"):
                gradient = jax.tree.map(jnp.negative, combined)
                updates, outer_state = outer.update(gradient, state.outer, params)
            state = state._replace(outer=outer_state)
        updates = within_bounds(self.optimizer, updates, params)
        if self.reset_optimizer:
            # Some optimizers remember where they start, and would go back there.
            start = None if params is None else optax.apply_updates(params, updates)
            fresh = PerReplica(self.optimizer.init(start))
            state = state._replace(optimizer=cleared(state.optimizer, fresh))
        return combined, updates, state

    def _end_period(
        self, stepped: LocalState, before: LocalState, params: PyTree, faulty: jax.Array, axes: Axes
    ) -> tuple[PyTree, Update]:
        """Syncs from `stepped`, and gives the rule's result beside the update.

        If the sync is skipped, `before` stands and the next call tries again.
        """
        assert stepped.pending is not None
        assert before.pending is not None
        pending = stepped.pending.value
        culprit, active = base.poll(faulty, pending.weight, axes)
        combined, updates, new = self._sync(
            pending.displacement, stepped, params, pending.weight, axes
        )
        outcome = base.judge(culprit, active, updates, pending.weight)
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
            culprit=jnp.where(outcome.skipped > 0, culprit, earlier),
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


def _nothing_pending(params: PyTree) -> PerReplica[Pending]:
    # At least float32: steps too small to change a bfloat16 parameter still add up.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")), params)
    return PerReplica(Pending(zeros, jnp.float32(0), jnp.int32(0), jnp.int32(0)))


def _as_arrays(outcome: Outcome) -> Outcome:
    """Both branches of a conditional must give the same types."""
    dtypes = bool, jnp.int32, jnp.int32, jnp.int32, bool, jnp.float32
    fields: Iterator[Any] = map(jnp.asarray, outcome, dtypes)
    return Outcome(*fields)
