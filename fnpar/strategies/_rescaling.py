"""An optimizer's update for a batch that is several times the one that its settings are for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.strategies._base import WRAPPER, Strategy, is_schedule
from fnpar.strategies._probes import TracedStep, find_bounds, find_copies, find_scaling

_REMEDY = "Use an optimizer such as optax.sgd or optax.adamw, or keep the batch fixed."
# Those that `find_copies` and `find_scaling` cannot tell from any other.
_REFUSED: dict[type, str] = {
    contrib.DAdaptAdamWState: "finds the length of its own step",
    optax.MultiStepsState: "gathers gradients itself",
    optax.ApplyEvery: "gathers updates itself",
    optax.ConditionallyTransformState: "switches between steps that may scale differently",
}


def rescaled(strategy: Strategy, times: jax.Array) -> Strategy:
    """`strategy` for one update, on the mean gradient of `times` batches.

    Where an update is proportional to the gradient, it is multiplied by `times` (Goyal et al.,
    arXiv:1706.02677), and elsewhere by the square root of that (Malladi et al., arXiv:2205.10287).
    Decoupled weight decay is multiplied by `times` and schedules advance by it, so both keep their
    pace in examples. Momenta and bias corrections count updates.

    It is the optimizer that gets the gradients whose step is rescaled. So Adasum and AdaScale add
    their gain to a step that suits one replica, and an outer optimizer stays as it is.
    """
    if "period=adaptive" in strategy.name:
        raise _refusal("an adaptive period counts updates", "Use a fixed period.")

    def update(*args: Any, **kwargs: Any) -> Any:
        kwargs[WRAPPER] = wrapper = _Rescaling(times)
        result = strategy.update(*args, **kwargs)
        if not wrapper.is_used:
            raise _refusal(
                f"the strategy {strategy.name} keeps its optimizer's rate out of reach",
                "Build it with strategies.synchronous or strategies.local, and pass the extra "
                "arguments of its update on.",
            )
        return result

    return dataclasses.replace(strategy, update=update)


@dataclasses.dataclass(eq=False)
class _Rescaling:
    times: jax.Array
    is_used: bool = False

    def __call__(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        **extra_args: Any,
    ) -> tuple[PyTree, PyTree]:
        self.is_used = True
        if any(map(callable, extra_args.values())):
            raise _refusal("the optimizer would compute the loss again, on only a part of it")
        step = TracedStep(functools.partial(optimizer.update, **extra_args), grads, state, params)
        _require_plain(optimizer.init, step)
        arrays = {name: x for name, x in extra_args.items() if _holds_arrays(x)}

        def update(grads: PyTree, state: PyTree, params: PyTree, arrays: Any) -> Any:
            return optimizer.update(grads, state, params, **extra_args | arrays)

        scaling = find_scaling(update, grads, state, params, arrays)
        if scaling.reads_arguments:
            raise _refusal(f"the optimizer reads one of {list(arrays)}, from only a part of it")

        times = self.times.astype(jnp.float32)
        gains = [times if x else jnp.sqrt(times) for x in scaling.is_proportional]
        if scaling.decays:
            params = _multiplied(params, [times / gain for gain in gains])
        # A momentum is stored with its gain. Or at a growth, all its noise would count double.
        state = _multiplied(state, [1 / times if x else None for x in scaling.momenta])
        updates, new = step.run(grads, _advanced(state, self.times - 1), params)
        new = _multiplied(new, [times if x else None for x in scaling.momenta])
        return _multiplied(updates, gains), new


def _require_plain(init: Callable[[PyTree], PyTree], step: TracedStep) -> None:
    for node in jax.tree.leaves(step.state, is_leaf=lambda node: type(node) in _REFUSED):
        if cause := _REFUSED.get(type(node)):
            raise _refusal(f"the optimizer {cause}")
    if find_copies(init, step):
        raise _refusal("the optimizer steps from its own copy of the parameters")
    if any(find_bounds(step)):
        raise _refusal("a longer step would leave the bounds that the optimizer sets")


def _holds_arrays(tree: PyTree) -> bool:
    return all(isinstance(x, jax.Array) for x in jax.tree.leaves(tree))


def _advanced(state: PyTree, steps: jax.Array) -> PyTree:
    def one(node: Any) -> Any:
        if not is_schedule(node):
            return node
        return node._replace(count=node.count + steps.astype(node.count.dtype))

    return jax.tree.map(one, state, is_leaf=is_schedule)


def _multiplied(tree: PyTree, factors: Sequence[jax.Array | None]) -> PyTree:
    leaves, structure = flatten(tree)
    pairs = zip(leaves, factors, strict=True)
    return structure.unflatten(x if by is None else (x * by).astype(x.dtype) for x, by in pairs)


def _refusal(cause: str, remedy: str = _REMEDY) -> UsageError:
    return UsageError(f"The batch cannot grow, because {cause}. {remedy}")
