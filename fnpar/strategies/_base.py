"""The interface of a strategy, and what the two shapes share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, named_leaves
from fnpar.collectives import Axes, AxisName, sum_over_shards, typed_like
from fnpar.kernels import KernelChoice
from fnpar.rules import Rule, inherit
from fnpar.strategies._average import Average

WRAPPER = "fnpar_wrapper"


class Exchange(NamedTuple):
    """The tree that one replica gave a rule, and the tree that all got back."""

    given: PyTree
    result: PyTree


class Progress(NamedTuple):
    """How far the replicas are on their way to the next sync."""

    phase: jax.Array
    """Steps since the last sync."""
    period: jax.Array | int
    """The period now in force."""
    weight: jax.Array
    """What each replica's steps since the last sync weigh together."""


class Outcome(NamedTuple):
    """What became of one call of a strategy. The defaults say that the update was applied.

    The first four fields are equal on all replicas; the others are this replica's own.
    """

    applied: Any = True
    """Whether the replicas were combined, and the updates are to be added to the parameters."""
    skipped: Any = 0
    """Updates lost to non-finite values since the last exchange; 0 between exchanges."""
    streak: Any = 0
    """Of those, how many in a row up to now."""
    culprit: Any = -1
    """A replica to blame for them, or -1."""
    kept: Any = True
    """Whether this replica's step counts: its model state is kept if so."""
    weight: Any = None
    """This replica's weight in what was combined, or None if all counted alike."""
    exchange: Exchange | None = None
    """What was combined, if `applied`. It costs nothing unless an observer reads it."""


Update = tuple[PyTree, PyTree, Outcome]


class UpdateFn(Protocol):
    def __call__(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
        **extra_args: Any,
    ) -> Update: ...


class SynchronizeFn(Protocol):
    def __call__(self, state: PyTree, params: PyTree, *, axis_name: AxisName) -> Update: ...


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Strategy:
    """Pure functions over explicit state that turn each replica's gradients into shared updates.

    Most strategies are a rule in one of the two shapes, `synchronous` and `local`. For anything
    else, build one directly or change one with `dataclasses.replace`. That is experimental: only
    `name`, `period` and `rule` are promised.

    Attributes:
        name: Stored in checkpoints, which refuse to restore under another.
        init: One replica's state, from the parameters. Wrap what differs between replicas in
            `fnpar.PerReplica`; the rest is stored once and must stay equal on all.
        update: `(grads, state, params, *, axis_name, weight, **extra_args)` gives `(updates,
            state, outcome)` on every replica. `params` are the shared parameters, and `updates`,
            the same on all replicas, are added to them; they are zero unless `outcome.applied`.
        resize: As for a rule.
        period: Calls from one exchange to the next; the most, if that varies.
        local_params: `(state, params)` gives the parameters that this replica has moved to since
            the last exchange. Needed for a period above 1.
        synchronize: `(state, params, *, axis_name)` is like `update`, but takes no step and
            exchanges at once. Needed for a period above 1.
        progress: From the state to its `Progress`. Without it, syncs are taken to come every
            `period` calls.
        rule: The rule that it combines by, if there is one.
        average: Gives the weights to evaluate, if its optimizer keeps an average for that.
        check: `(state, params, replicas)` refuses an optimizer that the strategy would break.
        sharded: The fields of its state, such as "optimizer", whose leaves the devices along "data"
            divide among them. They must be shared ones. All its functions still see whole leaves.
    """

    name: str
    init: Callable[[PyTree], PyTree]
    update: UpdateFn
    resize: Callable[[PyTree, int], PyTree] = inherit
    period: int = 1
    local_params: Callable[[PyTree, PyTree], PyTree] | None = None
    synchronize: SynchronizeFn | None = None
    progress: Callable[[PyTree], Progress] | None = None
    rule: Rule | None = None
    average: Average | None = None
    check: Callable[[PyTree, PyTree, int], None] = lambda state, params, replicas: None
    sharded: tuple[str, ...] = ()

    @property
    def kernel(self) -> KernelChoice | None:
        return self.rule.kernel if self.rule else None

    def __post_init__(self) -> None:
        if self.period > 1 and not (self.local_params and self.synchronize):
            raise UsageError(
                f"Strategy {self.name!r} has period={self.period}, so replicas move apart between "
                "exchanges. Give it local_params= and synchronize= too."
            )

    def __repr__(self) -> str:
        return f"<Strategy {self.name}>"


def require_strategy(strategy: Any) -> None:
    if not isinstance(strategy, Strategy):
        raise TypeError(
            f"Expected a strategy, but got a {type(strategy).__name__}. Wrap an Optax optimizer in "
            "one, such as fnpar.strategies.adasum(optax.adam(1e-3))."
        )


def as_optimizer(optimizer: Any, role: str = "optimizer") -> optax.GradientTransformationExtraArgs:
    """One that takes extra arguments. The one named `WRAPPER` is called in its place, with it."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"{role} must be an Optax transformation such as optax.sgd(0.1), but is {optimizer!r}."
        )
    plain = optax.with_extra_args_support(optimizer)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        if wrapper := extra_args.pop(WRAPPER, None):
            return wrapper(plain, updates, state, params, **extra_args)
        return plain.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(plain.init, update)


def check_inputs(grads: PyTree, params: PyTree, weight: Any, axes: Axes) -> jax.Array | None:
    """Refuses gradients that do not fit the parameters, and returns the weight as float32."""
    if params is not None:
        if flatten(grads)[1] != flatten(params)[1]:
            raise UsageError(
                f"The gradients have the structure {jax.tree.structure(grads)}, but the parameters "
                f"{jax.tree.structure(params)}. Differentiate with respect to the parameters."
            )
        for (path, grad), param in zip(named_leaves(grads), jax.tree.leaves(params), strict=True):
            if jnp.shape(grad) != jnp.shape(param):
                raise UsageError(
                    f"The gradient of {path} has shape {jnp.shape(grad)}, but the parameter "
                    f"{jnp.shape(param)}. Pass one replica's gradient of its mean loss."
                )
    axes.require_varying(grads)
    if weight is None:
        return None
    if jnp.shape(weight):
        raise UsageError(
            f"weight has shape {jnp.shape(weight)}, but must be a scalar: this replica's count of "
            "real examples, such as mask.sum()."
        )
    if isinstance(weight, int | float | np.number) and not 0 <= weight < np.inf:
        raise UsageError(f"weight={weight} must be a count of examples: finite, and 0 or more.")
    return jnp.asarray(weight, jnp.float32)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether each leaf's sum is finite, which XLA finds three times as fast as each value's flag.

    So a leaf also fails if its values add up to more than float32 holds.
    """
    floats = [x for x in jax.tree.leaves(tree) if is_inexact(x)]
    sums = [jnp.sum(x, dtype=jnp.promote_types(x.dtype, jnp.float32)) for x in floats]
    return jnp.isfinite(jnp.stack(sums)).all() if sums else jnp.bool_(True)


def squared_norm(tree: PyTree) -> jax.Array:
    wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in jax.tree.leaves(tree)]
    squares = sum_over_shards([jnp.sum(jnp.square(jnp.abs(x))) for x in wide])
    return jnp.asarray(sum(squares), jnp.float32)


def select(keep: Any, new: PyTree, old: PyTree) -> PyTree:
    """`new` in the dtypes of `old` where `keep` holds, else `old`."""

    def one(new: Any, old: Any) -> Any:
        if new is old:
            return old
        if not jax.dtypes.issubdtype(dtype := jax.typeof(old).dtype, jax.dtypes.prng_key):
            new = jnp.asarray(new, dtype)
        if keep is True and jax.typeof(new) == jax.typeof(old):
            return new
        return jnp.where(keep, new, old)

    return jax.tree.map(one, new, old)


def same_on_shards(new: PyTree, old: PyTree) -> PyTree:
    """Types a state's scalars as before. A count of bad steps cannot differ once all have voted."""
    return jax.tree.map(lambda x, like: x if jnp.ndim(x) else typed_like(x, like), new, old)


def zero_unless(keep: Any, tree: PyTree) -> PyTree:
    return tree if keep is True else jax.tree.map(lambda x: _or_zero(keep, x), tree)


@jax.jit  # So that leaves of one shape are traced once.
def _or_zero(keep: Any, x: jax.Array) -> jax.Array:
    return jnp.where(keep, x, jnp.zeros_like(x))


def is_inexact(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_schedule(node: Any) -> bool:
    """Whether an Optax state is a schedule's count. By form, since some types are private."""
    return isinstance(node, tuple) and getattr(node, "_fields", ()) == ("count",)
