"""When replicas step and when they sync, and which of the two counts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnpar._checks import step_count
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree
from fnpar.collectives import Axes, AxisName
from fnpar.rules import Rule, require_rule
from fnpar.strategies import _base as base
from fnpar.strategies import _refusals as refusals
from fnpar.strategies._average import Average
from fnpar.strategies._base import Exchange, Outcome, Progress, Strategy, Update
from fnpar.strategies._consensus import consensus
from fnpar.strategies._local.period import Period
from fnpar.strategies._local.resizing import resized
from fnpar.strategies._local.safeguard import Safeguard
from fnpar.strategies._local.state import LocalState, Pending, nothing_pending
from fnpar.strategies._local.stepping import OwnStep, own_step
from fnpar.strategies._local.syncing import Combined, Sync
from fnpar.strategies._local.upkeep import Upkeep
from fnpar.strategies._probes import TracedStep, find_bounds, without_arguments
from fnpar.strategies._sharded import in_slices, require_flag


def local(
    optimizer: optax.GradientTransformation,
    rule: Rule,
    period: int = 1,
    outer: optax.GradientTransformation | None = None,
    *,
    shard_optimizer: bool = False,
) -> Strategy:
    """Each replica takes `period` steps of its own optimizer; `rule` combines the displacements.

    The result moves the shared parameters, directly or through `outer`, an optimizer that is given
    its negative as a gradient. Nothing is exchanged between syncs. Everything in `optimizer`,
    clipping and weight decay included, acts on each replica separately.

    >>> import optax, fnpar
    >>> fnpar.strategies.local(optax.adam(1e-3), fnpar.rules.mean(), period=8)
    <Strategy local(mean, period=8)>

    Args:
        shard_optimizer: Splits the state of `outer` over the devices, as `synchronous` does with
            its optimizer. The replicas' own optimizers hold different values, and stay as they are.
    """
    fixed = None if outer is None else base.as_optimizer(outer, "outer")
    return build(
        optimizer,
        rule,
        Period(step_count("period", period, least=1)),
        lambda _: fixed,
        is_sharded=shard_optimizer,
    )


def build(
    optimizer: optax.GradientTransformation,
    rule: Rule,
    period: Period,
    outer: Callable[[int], optax.GradientTransformation | None] = lambda _: None,
    *,
    reset_optimizer: bool = False,
    safeguard: Safeguard | None = None,
    name: str = "local",
    is_sharded: bool = False,
) -> Strategy:
    """`local` with all that the named methods need; `outer` is given the number of replicas."""
    require_rule(rule)
    if require_flag(is_sharded) and not outer(1):
        raise UsageError(
            "shard_optimizer=True splits an optimizer that all replicas share, but here each has "
            "its own and there is no outer one. Split those within a replica with "
            "fnpar.fully_sharded or mesh.fsdp, or use a synchronous strategy such as mean."
        )
    rule = in_slices(rule) if is_sharded else rule
    sync = Sync(rule, outer, safeguard, has_period=period.longest > 1, is_sharded=is_sharded)
    shape = _Local(base.as_optimizer(optimizer), sync, period, reset_optimizer)
    name = f"{name}({rule.name}, period={'adaptive' if period.adaptive else period.length})"
    strategy = Strategy(
        name=name,
        init=shape.init,
        update=shape.update,
        resize=functools.partial(resized, sync),
        rule=rule,
        average=Average(shape.init),
        check=shape.check,
        sharded=("outer", *["rule.recent"] * bool(safeguard)) * is_sharded,
    )
    if not sync.has_period:
        return strategy
    return dataclasses.replace(
        strategy,
        period=period.longest,
        local_params=shape.local_params,
        synchronize=shape.synchronize,
        progress=shape.progress,
    )


@dataclasses.dataclass(frozen=True)
class _Local:
    optimizer: optax.GradientTransformationExtraArgs
    sync: Sync
    period: Period
    reset_optimizer: bool

    def init(self, params: PyTree) -> LocalState:
        outer, rule = self.sync.outer(1), self.sync.rule.init(params)
        if self.sync.safeguard:
            rule = self.sync.safeguard.init(rule, params, has_period=self.sync.has_period)
        state = LocalState(
            PerReplica(self.optimizer.init(params)),
            rule,
            outer.init(params) if outer else (),
        )
        if not self.sync.has_period:
            return state
        return state._replace(pending=PerReplica(nothing_pending(params)), clock=self.period.init())

    def check(self, state: LocalState, params: PyTree, replicas: int) -> None:
        refusals.require_usable(state, params)
        if method := self.sync.adds_up(replicas):
            refusals.require_fixed_rate(state.optimizer, replicas, method)
        if _has_momentum(state):
            refusals.require_no_runaway(state.optimizer, is_reset=self.reset_optimizer)
        if self.reset_optimizer:
            refusals.require_resettable(state.optimizer)

    def update(
        self,
        grads: PyTree,
        state: LocalState,
        params: PyTree,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
        **extra_args: Any,
    ) -> Update:
        if self.period.adaptive and "value" not in extra_args:
            raise UsageError(
                "An adaptive period follows the loss: apply_gradients(..., value=loss)."
            )
        axes, has_period = Axes.of(axis_name), self.sync.has_period
        self.check(state, grads, axes.size)
        weight = base.check_inputs(grads, params, weight, axes)
        old, own = state.optimizer.value, self.local_params(state, params) if has_period else params
        step = own_step(self.optimizer, grads, old, own, weight, extra_args, axes)
        upkeep = self._checked_upkeep(step.traced, state.outer, axes.size)
        if not has_period:
            return self._sync_now(step, upkeep, state, params, weight, axes)
        weight = jnp.float32(1) if weight is None else weight
        return self._sync_if_due(step, upkeep, state, params, weight, extra_args.get("value"), axes)

    def _sync_now(
        self,
        step: OwnStep,
        upkeep: Upkeep,
        state: LocalState,
        params: PyTree,
        weight: jax.Array | None,
        axes: Axes,
    ) -> Update:
        combined = self.sync.combine(step.moved, state, params, weight, axes)
        synced = self.sync.conclude(combined, state, params, step.faulty, weight, axes)
        outcome = synced.outcome._replace(exchange=Exchange(step.moved, combined.result))
        updates = upkeep.bounded(synced.updates, params, step.moved, weight, axes, outcome.applied)
        optimizer = step.commit(
            outcome.applied, lambda new: upkeep(new, updates, params, step.moved, weight, axes)
        )
        return updates, LocalState(PerReplica(optimizer), synced.rule, synced.outer), outcome

    def _sync_if_due(
        self,
        step: OwnStep,
        upkeep: Upkeep,
        state: LocalState,
        params: PyTree,
        weight: jax.Array,
        own_loss: Any,
        axes: Axes,
    ) -> Update:
        assert state.pending is not None
        assert state.clock is not None
        before, clock = state.pending.value, state.clock.tick()
        pending = before._replace(
            displacement=jax.tree.map(jnp.add, before.displacement, step.moved),
            weight=before.weight + weight,
        )
        is_over = self.period.is_over(clock)
        is_own = ~is_over & ~step.faulty
        # XLA would hold a second copy of much that a branch writes. So the optimizer's state stays
        # out of them, and each of two branches turns one buffer into the next, in place.
        rest = state._replace(
            optimizer=PerReplica(()), pending=PerReplica(base.select(is_own, pending, before))
        )

        def exchange() -> Combined:
            found = self.sync.combine(pending.displacement, rest, params, pending.weight, axes)
            result = jax.tree.map(
                lambda x, like: x.astype(like.dtype), found.result, before.displacement
            )
            return found._replace(result=result)

        def between_syncs() -> Update:
            assert rest.pending is not None
            counted = rest.pending.value._replace(
                skipped=before.skipped + step.faulty,
                streak=jnp.where(
                    step.faulty, before.streak + 1, jnp.where(weight > 0, 0, before.streak)
                ),
            )
            outcome = Outcome(False, kept=~step.faulty & (weight > 0), weight=pending.weight)
            new = rest._replace(pending=PerReplica(counted), clock=clock)
            # Slices would be gathered after the branches, and so at every step.
            unused = (
                jax.tree.map(jnp.zeros_like, combined.result)
                if self.sync.is_sharded
                else combined.result
            )
            return unused, new, _as_arrays(outcome)

        def at_sync() -> Update:
            loss = None
            if self.period.adaptive:
                loss = consensus(jnp.asarray(own_loss, jnp.float32), weight, axes)
            updates, new, outcome = self._end_period(
                combined, rest, pending, params, step.faulty, upkeep, axes
            )
            after = base.select(outcome.applied, self.period.restart(clock, loss), state.clock)
            kept = outcome.applied & (weight > 0)
            return updates, new._replace(clock=after), outcome._replace(kept=kept)

        combined = lax.cond(
            is_over, exchange, lambda: self.sync.idle(pending.displacement, rest, axes)
        )
        updates, new, outcome = lax.cond(is_over, at_sync, between_syncs)
        updates = base.zero_unless(outcome.applied, updates)
        optimizer = step.commit(is_own | outcome.applied)
        new = new._replace(
            optimizer=_kept_up(optimizer, upkeep, outcome.applied, updates, params, pending, axes)
        )
        return (
            updates,
            new,
            outcome._replace(exchange=Exchange(pending.displacement, combined.result)),
        )

    def synchronize(self, state: LocalState, params: PyTree, *, axis_name: AxisName) -> Update:
        assert state.pending is not None
        assert state.clock is not None
        axes, own = Axes.of(axis_name), self.local_params(state, params)
        old, pending = state.optimizer.value, state.pending.value
        upkeep = self._upkeep(without_arguments(self.optimizer, own, old, own), axes.size)
        combined = self.sync.combine(pending.displacement, state, params, pending.weight, axes)
        updates, new, outcome = self._end_period(
            combined, state, pending, params, jnp.bool_(False), upkeep, axes
        )
        optimizer = _kept_up(old, upkeep, outcome.applied, updates, params, pending, axes)
        clock = base.select(outcome.applied, self.period.restart(state.clock, None), state.clock)
        return updates, new._replace(optimizer=optimizer, clock=clock), outcome

    def local_params(self, state: LocalState, params: PyTree) -> PyTree:
        assert state.pending is not None
        return optax.apply_updates(params, state.pending.value.displacement)

    def progress(self, state: LocalState) -> Progress:
        assert state.pending is not None
        assert state.clock is not None
        return Progress(state.clock.phase, self.period.now(state.clock), state.pending.value.weight)

    def _checked_upkeep(self, step: TracedStep, outer_state: PyTree, replicas: int) -> Upkeep:
        """Refuses what only the optimizer's traced step shows. A sync alone refuses nothing."""
        upkeep = self._upkeep(step, replicas)
        outer, method = self.sync.outer(replicas), self.sync.adds_up(replicas)
        if upkeep.bounds.projects and (method or outer):
            last = outer and without_arguments(outer, step.params, outer_state, step.params)
            if not (last and find_bounds(last).projects):
                refusals.require_no_projection(upkeep.bounds, method or "the outer optimizer")
        if self.reset_optimizer:
            refusals.require_no_acprop(step)
        if cause := method or (self.reset_optimizer and "reset_optimizer=True"):
            refusals.require_no_copies(step.state, upkeep.anchors, cause)
        return upkeep

    def _upkeep(self, step: TracedStep | None, replicas: int) -> Upkeep:
        is_plain = replicas == 1 and not self.sync.outer(replicas)
        options = {"resets": self.reset_optimizer, "every_step": not self.sync.has_period}
        return Upkeep.of(self.optimizer.init, None if is_plain else step, **options)

    def _end_period(
        self,
        combined: Combined,
        before: LocalState,
        pending: Pending,
        params: PyTree,
        faulty: jax.Array,
        upkeep: Upkeep,
        axes: Axes,
    ) -> Update:
        """Concludes the sync of what is `pending`, but for the optimizer and the clock.

        If the sync is skipped, `before` stands and the next call tries again.
        """
        assert before.pending is not None
        moved, fresh = pending.displacement, nothing_pending(params)
        updates, rule, outer, outcome = self.sync.conclude(
            combined, before, params, faulty, pending.weight, axes
        )
        updates = upkeep.bounded(updates, params, moved, pending.weight, axes, outcome.applied)

        # Skips since the last sync are reported now. A streak goes on only if this call fails too.
        counts = axes.all_rows(jnp.stack([pending.skipped, pending.streak]))
        earlier = jnp.where(counts[:, 0].any(), counts[:, 0].argmax(), -1)
        outcome = outcome._replace(
            skipped=outcome.skipped + counts[:, 0].sum(),
            streak=outcome.streak * (1 + counts[:, 1].max()),
            culprit=jnp.where(outcome.skipped > 0, outcome.culprit, earlier),
        )
        reported = before.pending.value._replace(skipped=fresh.skipped, streak=fresh.streak)
        left = PerReplica(base.select(outcome.applied, fresh, reported))
        state = before._replace(rule=rule, outer=outer, pending=left)
        return base.select(True, updates, fresh.displacement), state, _as_arrays(outcome)


def _kept_up(
    optimizer: PyTree,
    upkeep: Upkeep,
    applied: jax.Array,
    updates: PyTree,
    params: PyTree,
    pending: Pending,
    axes: Axes,
) -> PerReplica[PyTree]:
    """The optimizer's state after a sync of what was `pending`, if that was `applied`."""

    def synced() -> PyTree:
        new = upkeep(optimizer, updates, params, pending.displacement, pending.weight, axes)
        return base.select(True, new, optimizer)

    if not upkeep.changes(optimizer):
        return PerReplica(optimizer)
    return PerReplica(lax.cond(applied, synced, lambda: optimizer))


def _has_momentum(state: LocalState) -> bool:
    return any(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(state.outer))


def _as_arrays(outcome: Outcome) -> Outcome:
    """Both branches of a conditional must give the same types."""
    dtypes = bool, jnp.int32, jnp.int32, jnp.int32, bool, jnp.float32
    fields: Iterator[Any] = map(jnp.asarray, outcome, dtypes)
    return Outcome(*fields)
