"""Which of Optax's optimizers a strategy refuses. `benchmarks/optimizers.py` shows the reasons."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import optax
from optax import contrib

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.strategies._probes import keeps_values

_NAMES: dict[type, str] = {
    contrib.COCOBState: "cocob",
    contrib.DAdaptAdamWState: "dadapt_adamw",
    contrib.DoGState: "dog",
    contrib.DoWGState: "dowg",
    contrib.MadgradState: "madgrad",
    contrib.MechanicState: "mechanize",
    contrib.ProdigyState: "prodigy",
}
# These remember parameters too, and suit every strategy.
_HARMLESS = (contrib.SAMState, contrib.ScheduleFreeState)
_REMEDY = "Use strategies.mean or strategies.local_sgd, or an optimizer with a fixed learning rate."
# The most replicas at which each still does about as well as on one.
_MOST_REPLICAS = {
    "Adasum": {
        "cocob": 1,
        "dadapt_adamw": 2,
        "dog": 2,
        "dowg": 1,
        "madgrad": 8,
        "mechanize": 1,
        "prodigy": 2,
    },
    "AdaScale": {"cocob": 2, "dadapt_adamw": 2, "dog": 2, "dowg": 1, "mechanize": 2, "prodigy": 2},
}


def require_usable(state: PyTree, grads: PyTree) -> None:
    """Refuses the optimizers that need more than one gradient like the parameters."""
    if _holds(state, contrib.DifferentiallyPrivateAggregateState):
        raise UsageError(
            "Optax's dpsgd and differentially_private_aggregate need each example's gradient, but "
            "a strategy gets their mean. In the step, apply optax.per_example_global_norm_clip and "
            "add noise drawn from state.key; then use optax.sgd."
        )
    if _holds(state, optax.LookaheadState) and not _holds(grads, optax.LookaheadParams):
        raise UsageError(
            "optax.lookahead needs gradients of another form than the parameters. This is the same "
            "method: strategies.local(fast_optimizer, rules.mean(), period=sync_period, "
            "outer=optax.sgd(slow_step_size))."
        )


def require_fixed_rate(state: PyTree, replicas: int, method: str) -> None:
    """For a strategy that lengthens the optimizer's steps as replicas are added."""
    names = {name for name, most in _MOST_REPLICAS[method].items() if replicas > most}
    _refuse(state, names, f"{method} lengthens that step too far for {replicas} replicas", _REMEDY)


def require_no_runaway(state: PyTree) -> None:
    """For an outer optimizer with momentum."""
    cause = "the momentum of the outer optimizer lengthens that step until it diverges"
    _refuse(state, {"dadapt_adamw", "prodigy"}, cause, _REMEDY)


def require_resettable(state: PyTree) -> None:
    cause = "would forget it at every sync"
    _refuse(state, {"dog", "mechanize"}, cause, "Pass reset_optimizer=False.")


def warn_if_anchored(init: Callable[[PyTree], PyTree], params: PyTree, cause: str) -> None:
    """An unknown optimizer that remembers the parameters may be like those that are refused."""

    def is_known(node: Any) -> bool:
        return isinstance(node, (*_NAMES, *_HARMLESS))

    def unknown(params: PyTree) -> list[Any]:
        return [x for x in jax.tree.leaves(init(params), is_leaf=is_known) if not is_known(x)]

    if params is not None and keeps_values(unknown, params):
        message = (
            "The optimizer keeps a copy of the first parameters. If it derives its step from them, "
            f"as scale_by_distance_over_gradients does, {cause} makes it stall or diverge. "
            + _REMEDY
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _refuse(state: PyTree, names: Collection[str], cause: str, remedy: str) -> None:
    for kind, name in _NAMES.items():
        if name in names and _holds(state, kind):
            raise UsageError(
                f"optax.contrib.{name} finds the length of its own step, and {cause}. {remedy}"
            )


def _holds(tree: PyTree, kind: type) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
