"""Which of Optax's optimizers a strategy refuses. `benchmarks/optimizers.py` shows the reasons."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import optax
from optax import contrib

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.rules import Rule
from fnpar.strategies._base import is_schedule
from fnpar.strategies._probes import Bounds, Copy, TracedStep, unread_leaves

_NAMES: dict[type, str] = {
    contrib.COCOBState: "cocob",
    contrib.DAdaptAdamWState: "dadapt_adamw",
    contrib.DoGState: "dog",
    contrib.DoWGState: "dowg",
    contrib.MadgradState: "madgrad",
    contrib.MechanicState: "mechanize",
    contrib.MomoState: "momo",
    contrib.ProdigyState: "prodigy",
    # Optax does not export this type.
    type(optax.scale_by_distance_over_gradients().init(())): "scale_by_distance_over_gradients",
}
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
        "scale_by_distance_over_gradients": 2,
    },
    "AdaScale": {
        "cocob": 2,
        "dadapt_adamw": 2,
        "dog": 2,
        "dowg": 1,
        "mechanize": 2,
        "prodigy": 2,
        "scale_by_distance_over_gradients": 2,
    },
}


def require_usable(state: PyTree, grads: PyTree) -> None:
    """Refuses the optimizers that need more than one gradient like the parameters."""
    if _nodes(state, contrib.DifferentiallyPrivateAggregateState):
        raise UsageError(
            "Optax's dpsgd and differentially_private_aggregate need each example's gradient, but "
            "a strategy gets their mean. In the step, apply optax.per_example_global_norm_clip and "
            "add noise drawn from state.key; then use optax.sgd."
        )
    if _nodes(state, optax.LookaheadState) and not _nodes(grads, optax.LookaheadParams):
        raise UsageError(
            "optax.lookahead needs gradients of another form than the parameters. This is the same "
            "method: strategies.local(fast_optimizer, rules.mean(), period=sync_period, "
            "outer=optax.sgd(slow_step_size))."
        )


def require_fixed_rate(state: PyTree, replicas: int, method: str) -> None:
    """For a strategy that lengthens the optimizer's steps as replicas are added."""
    limits = _MOST_REPLICAS.get(method, _MOST_REPLICAS["Adasum"])
    names = {name for name, most in limits.items() if replicas > most}
    _refuse(state, names, f"{method} lengthens that step too far for {replicas} replicas", _REMEDY)


def require_no_runaway(state: PyTree, *, is_reset: bool) -> None:
    """For an outer optimizer with momentum."""
    cause = "the momentum of the outer optimizer lengthens that step until it diverges"
    _refuse(state, {"dadapt_adamw", "prodigy"}, cause, _REMEDY)
    if is_reset:
        return
    _refuse(state, {"momo"}, cause, _REMEDY)
    if _nodes(state, contrib.ScaleBySimplifiedAdEMAMixState):
        raise UsageError(
            "optax.contrib.simplified_ademamix has so much momentum that it diverges with that of "
            "an outer optimizer, at a lower rate too. Use strategies.local_sgd, or strategies.bmuf "
            "with its reset."
        )


def require_resettable(state: PyTree) -> None:
    names = {"dadapt_adamw", "dog", "mechanize", "prodigy", "scale_by_distance_over_gradients"}
    _refuse(state, names, "would forget it at every sync", "Pass reset_optimizer=False.")


def require_no_acprop(step: TracedStep) -> None:
    """For a reset. AdaBelief has the same state, but unlike ACProp it uses its first moment."""
    if not _nodes(step.state, optax.ScaleByBeliefState):
        return
    unread = unread_leaves(step)
    if any(
        jax.tree.leaves(node.mu)[:1] == [True] for node in _nodes(unread, optax.ScaleByBeliefState)
    ):
        raise UsageError(
            "optax.contrib.acprop divides by the spread of earlier gradients alone, so after each "
            "reset it would divide by next to nothing. Pass reset_optimizer=False."
        )


def unknown(state: PyTree, copies: list[Copy], *also_known: type) -> list[Copy]:
    """Those of `copies` that belong to no optimizer for which there is a rule here."""
    kinds = (*_NAMES, contrib.ScheduleFreeState, *also_known)
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    is_known = [isinstance(node, kinds) for node in nodes for _ in jax.tree.leaves(node)]
    return [copy for copy in copies if not is_known[copy.leaf]]


def require_no_copies(state: PyTree, copies: list[Copy], cause: str) -> None:
    """An optimizer that steps from its own copy of the parameters is like those refused by name."""
    for copy in unknown(state, copies):
        path = jax.tree_util.keystr(jax.tree.leaves_with_path(state)[copy.leaf][0])
        raise UsageError(
            f"The optimizer derives its step from its own copy of the parameters, in state{path}, "
            f"as dog and sam do, so under {cause} it would stall or diverge. Use strategies.mean "
            "or strategies.local_sgd. For a pull towards the first weights, keep those in extras "
            "and add the pull to the loss."
        )


def require_no_projection(bounds: Bounds, cause: str) -> None:
    if bounds.projects:
        raise UsageError(
            f"The optimizer projects the parameters onto a set that {cause} would step out of; "
            "only constant lower and upper bounds are kept. Use strategies.mean, or a local "
            "strategy with outer=optax.chain(optax.sgd(1.0), projection)."
        )


def require_one_momentum(state: PyTree, rule: Rule) -> None:
    if "top_k(momentum)" in rule.name and _nodes(state, optax.TraceState):
        raise UsageError(
            "rules.top_k(momentum=) applies momentum before it selects, and the optimizer would "
            "apply it again. Use optax.sgd(learning_rate) without momentum."
        )


def require_one_clock(state: PyTree) -> None:
    """For AdaScale's gain as the clock of all schedules."""
    for node in _nodes(state, optax.MultiStepsState):
        if any(map(is_schedule, jax.tree.leaves(node.inner_opt_state, is_leaf=is_schedule))):
            raise UsageError(
                'With clock="gain" a schedule inside optax.MultiSteps would count microbatches, '
                "and run out early. Accumulate with fnpar.gradients(..., microbatches=) instead."
            )


def _refuse(state: PyTree, names: Collection[str], cause: str, remedy: str) -> None:
    for kind, name in _NAMES.items():
        if name in names and _nodes(state, kind):
            module = "optax.contrib" if hasattr(contrib, name) else "optax"
            raise UsageError(
                f"{module}.{name} finds the length of its own step, and {cause}. {remedy}"
            )


def _nodes(tree: PyTree, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
