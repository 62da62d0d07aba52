"""Keeps an optimizer's schedules and cycles in time while its other state is held or reset."""

from __future__ import annotations

from typing import Any

import jax
import optax
from optax import contrib

from fnpar._trees import PyTree
from fnpar.strategies import _base as base
from fnpar.strategies._local.noise import is_key

_TIMED_WRAPPERS = (
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
    optax.InjectStatefulHyperparamsState,
)
_CLOCKS = (
    *_TIMED_WRAPPERS,
    optax.AddNoiseState,
    optax.ApplyEvery,
    optax.MultiStepsState,
    contrib.ScheduleFreeState,
)
# The states that follow a cycle or a schedule, each with the only fields that a reset clears.
_CLEARED: dict[type, tuple[str, ...]] = {
    **dict.fromkeys(_TIMED_WRAPPERS, ("inner_state",)),
    **dict.fromkeys((optax.AddNoiseState, optax.ApplyEvery, contrib.ReduceLROnPlateauState), ()),
    optax.MultiStepsState: ("inner_opt_state",),
    contrib.SAMState: ("opt_state",),
    # These read their learning rate off a count of their own, which their sums depend on.
    **dict.fromkeys((contrib.MadgradState, contrib.MomoAdamState), ()),
    contrib.MomoState: ("exp_avg", "barf", "gamma"),
    contrib.ScheduleFreeState: ("base_optimizer_state",),
}


def cleared(state: PyTree, fresh: PyTree) -> PyTree:
    """An optimizer's `fresh` state, except that its schedules, cycles and noise go on."""

    def goes_on(node: Any) -> bool:
        return base.is_schedule(node) or type(node) in _CLEARED

    def one(path: tuple[Any, ...], node: Any, fresh: Any) -> Any:
        if not goes_on(node):
            return node if is_key(path, node) else base.select(False, node, fresh)
        fields = _CLEARED.get(type(node), ())
        return node._replace(**{f: cleared(getattr(node, f), getattr(fresh, f)) for f in fields})

    return jax.tree.map_with_path(one, state, fresh, is_leaf=goes_on)


def but_for_schedules(active: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """An optimizer's state: `new` if `active` and else `old`, except that schedules keep time."""

    def is_clock(node: Any) -> bool:
        return base.is_schedule(node) or isinstance(node, _CLOCKS)

    def one(new: Any, old: Any) -> Any:
        if isinstance(new, _TIMED_WRAPPERS):
            return new._replace(
                inner_state=but_for_schedules(active, new.inner_state, old.inner_state)
            )
        if isinstance(new, optax.MultiStepsState):
            # What has been gathered counts until it is applied, which sets mini_step back to 0.
            gathered = base.zero_unless(new.mini_step > 0, old.acc_grads)
            return new._replace(
                inner_opt_state=but_for_schedules(active, new.inner_opt_state, old.inner_opt_state),
                acc_grads=base.select(active, new.acc_grads, gathered),
            )
        if isinstance(new, contrib.ScheduleFreeState):
            inner = but_for_schedules(active, new.base_optimizer_state, old.base_optimizer_state)
            return new._replace(base_optimizer_state=inner, z=base.select(active, new.z, old.z))
        if isinstance(new, optax.ApplyEvery):
            gathered = base.zero_unless(old.count > 0, old.grad_acc)
            return new._replace(grad_acc=base.select(active, new.grad_acc, gathered))
        return new if is_clock(new) else base.select(active, new, old)

    return jax.tree.map(one, new, old, is_leaf=is_clock)
