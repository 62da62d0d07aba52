"""What all compressors share: small leaves, weights, the warm-up and residuals."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar import collectives, kernels
from fnpar._checks import step_count, whole_number
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica, map_per_replica
from fnpar.collectives import (
    WHOLE_LEAVES,
    Axes,
    AxisName,
    Counts,
    Mask,
    Part,
    adasum_of_leaves,
    axes_of,
    holding_parts,
    parts_of,
    require_floats,
    split_columns,
    stacked_leaves,
    typed_like,
    varying_on_shards,
)
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule, all_weights, mean_of_rows, ratio, scaled
from fnpar.rules._shards import in_shards
from fnpar.rules._states import CompressedState, names_in, specs_of

Reduction = Literal["mean", "adasum"]
Choice = TypeVar("Choice")
Leaves = list[jax.Array]
Exchanged = tuple[Leaves, list[Any]]

# Above this many values, copying a leaf costs more than an all-reduce of its own.
_LARGEST_PACKED = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compressor(abc.ABC):
    """Exchanges lists of float32 leaves, each with its own state. `rule` makes a rule of it.

    It sees one device's shards, which `axes.parts` describe, and must give what the whole leaves
    would get, with each layer of a stack as a leaf. A leaf's state has the leaf's dimensions and
    is split like it, unless it has a method `specs`.
    """

    combine: Reduction
    min_size: int
    warmup_steps: int
    kernel: KernelChoice
    stacked: Mask = None

    def __post_init__(self) -> None:
        if self.combine not in ("mean", "adasum"):
            raise UsageError(f'combine={self.combine!r} must be "mean" or "adasum".')
        whole_number("min_size", self.min_size)
        step_count("warmup_steps", self.warmup_steps)
        kernels.require_known(self.kernel)

    @abc.abstractmethod
    def init(self, part: Part) -> Any:
        """The state of a leaf that is compressed."""

    @abc.abstractmethod
    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        """`step` counts from the end of the warm-up.

        `counts` are the replicas' weights, for Adasum. A mean's are already in the leaves.
        """

    def map_unsent(self, function: Callable[..., jax.Array], state: Any, *others: Any) -> Any:
        """`state`, with `function` mapped over what this replica holds back of its own inputs."""
        return jax.tree.map(
            lambda x, *rest: jax.tree.map(function, x, *rest) if is_per_replica(x) else x,
            state,
            *others,
            is_leaf=is_per_replica,
        )

    def residual(self, state: Any) -> jax.Array:
        """What the replicas' mean lacks so far, from a leaf's state with a leading replica axis."""
        return state.residual.value.mean(0)

    def pays_for(self, shape: tuple[int, ...]) -> bool:
        """For a whole layer of this shape, so that the choice is the same on any mesh."""
        return True

    def init_dense(self, part: Part) -> Any:
        return None

    def exchange_dense(
        self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts
    ) -> Exchanged:
        """For the leaves that are not compressed, and for all during the warm-up."""
        return self.reduce(leaves, axes, counts), states

    def resize(self, state: Any, replicas: int) -> Any:
        """Every new replica starts from the mean of the old ones, which keeps the residual."""
        return map_per_replica(
            lambda x: jnp.broadcast_to(mean_of_rows(x), (replicas, *x.shape[1:])), state
        )

    def reduce(self, leaves: Leaves, axes: Axes, counts: Counts) -> Leaves:
        """Takes an array of any shape for each of `axes.parts`. A stack's has its layers first."""
        with holding_parts(leaves, axes.parts):
            if self.combine == "mean":
                return packed_mean(leaves, axes)
            plain = dataclasses.replace(axes, parts=())
            return adasum_of_leaves(axes.varying(leaves), counts, plain, self.kernel)

    def rule(self, name: str, *, uses_kernel: bool = False, conserves: bool = True) -> Rule:
        by_mean = self.combine == "mean"
        return Rule(
            name=name if by_mean else f"adasum({name})",
            init=self._init,
            combine=in_shards(self._combine),
            resize=lambda state, n: state._replace(
                leaves={name: self.resize(x, n) for name, x in state.leaves.items()}
            ),
            residual=self._residual if by_mean and conserves else None,
            by_slices=by_mean,
            on_shards=True,
            kernel=self.kernel if uses_kernel or not by_mean else None,
            stacked=self.stacked,
        )

    def _parts(self, tree: PyTree) -> tuple[Part, ...]:
        return parts_of(jax.tree.leaves(tree), stacked_leaves(self.stacked, tree))

    def _compresses(self, part: Part) -> bool:
        is_large = all(part.shape) and math.prod(part.layer) >= self.min_size
        return is_large and self.pays_for(part.layer)

    def _init(self, tree: PyTree) -> CompressedState:
        def init(part: Part) -> Any:
            state = (self.init if self._compresses(part) else self.init_dense)(part)
            specs = specs_of(state, PartitionSpec(*(names or None for names in part.split)))
            return jax.tree.map(lambda x, spec: varying_on_shards(x, axes_of(spec)), state, specs)

        require_floats(tree, "A compressed rule")
        states = map(init, self._parts(tree))
        return CompressedState(jnp.int32(0), dict(zip(names_in(tree), states, strict=True)))

    def _residual(self, tree: PyTree, state: CompressedState) -> PyTree:
        return flatten(tree)[1].unflatten(
            self.residual(state.leaves[name]).reshape(part.shape)
            if self._compresses(part)
            else jnp.zeros(part.shape)
            for name, part in zip(names_in(tree), self._parts(tree), strict=True)
        )

    def _combine(
        self,
        tree: PyTree,
        state: CompressedState,
        *,
        axis_name: AxisName,
        weight: jax.Array | None = None,
    ) -> tuple[PyTree, CompressedState]:
        axes = Axes.of(axis_name)
        require_floats(tree, "A compressed rule")
        axes.require_varying(tree)
        (given, structure), names = flatten(tree), names_in(tree)
        axes = _with_parts(axes, self._parts(tree))
        before = given, [state.leaves[name] for name in names]
        with jax.named_scope(WHOLE_LEAVES):
            # What travels together must have one type.
            leaves, states = jax.tree.map(varying_on_shards, before)
            after = self._of_leaves(leaves, states, state.step, weight, axes)
            results, states = jax.tree.map(typed_like, after, before)
        kept = dict(zip(names, states, strict=True))
        return structure.unflatten(results), CompressedState(state.step + 1, kept)

    def _of_leaves(
        self, given: Leaves, states: list[Any], step: jax.Array, weight: Any, axes: Axes
    ) -> Exchanged:
        large = list(map(self._compresses, axes.parts))
        leaves = [
            x.astype(jnp.float32 if big else jnp.promote_types(x.dtype, jnp.float32))
            for x, big in zip(given, large, strict=True)
        ]
        counts = None if weight is None else all_weights(weight, axes)
        if counts is not None and self.combine == "mean":
            leaves = scaled(leaves, ratio(jnp.asarray(weight, jnp.float32), counts.mean()))
            counts = None

        def exchange(big: bool, leaves: Leaves, states: list[Any], axes: Axes) -> Exchanged:
            def typed(exchanged: Exchanged) -> Exchanged:
                results, states = jax.tree.map(varying_on_shards, exchanged)
                return results, map_per_replica(axes.varying, states)

            def compressed(leaves: Leaves, states: list[Any]) -> Exchanged:
                send = self.exchange if counts is None else self._exchange_unequal
                return typed(send(leaves, states, step - self.warmup_steps, axes, counts))

            def dense(leaves: Leaves, states: list[Any]) -> Exchanged:
                return typed(self.exchange_dense(leaves, states, axes, counts))

            operands = axes.varying(leaves), states
            if big and self.warmup_steps:
                return lax.cond(step >= self.warmup_steps, compressed, dense, *operands)
            return (compressed if big else dense)(*operands)

        axes = dataclasses.replace(axes, tree_bytes=sum(x.nbytes for x in leaves))
        results, states = by_choice(large, exchange, leaves, states, axes)
        return [new.astype(x.dtype) for new, x in zip(results, given, strict=True)], states

    def _exchange_unequal(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        """Adasum is given unscaled leaves, but what is held back is stored scaled by its share.

        So it counts for as much as in the exchange that left it, whatever the replica's weight is
        when it goes out. A replica of weight 0 sends zeros, and keeps it for later.
        """
        assert counts is not None
        share = own_share(counts, axes)
        leaves = [jnp.where(share > 0, x, 0) for x in leaves]
        unscaled = [self.map_unsent(lambda x: ratio(x, share), state) for state in states]
        results, new = self.exchange(leaves, unscaled, step, axes, counts)

        def stored(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(share > 0, new * share, old)

        return results, [self.map_unsent(stored, *both) for both in zip(new, states, strict=True)]


def by_choice(
    choices: Sequence[Choice],
    exchange: Callable[[Choice, Leaves, list[Any], Axes], Exchanged],
    leaves: Leaves,
    states: list[Any],
    axes: Axes,
) -> Exchanged:
    """Exchanges the leaves of each choice together, and puts all back in their order."""
    results, states = list(leaves), list(states)
    for choice in dict.fromkeys(choices):
        chosen = [i for i, own in enumerate(choices) if own == choice]
        own = _with_parts(axes, tuple(axes.parts[i] for i in chosen))
        exchanged = exchange(choice, [leaves[i] for i in chosen], [states[i] for i in chosen], own)
        for i, result, state in zip(chosen, *exchanged, strict=True):
            results[i], states[i] = result, state
    return results, states


def _with_parts(axes: Axes, parts: tuple[Part, ...]) -> Axes:
    return dataclasses.replace(axes, parts=parts, stacked=tuple(x.stacked for x in parts))


def own_share(counts: jax.Array, axes: Axes) -> jax.Array:
    """This replica's weight over the largest."""
    return ratio(counts, counts.max())[axes.index()]


def packed_mean(leaves: Leaves, axes: Axes) -> Leaves:
    """The mean, with small leaves in one buffer: between CPUs each buffer takes its own rounds."""
    leaves = axes.varying(leaves)
    is_small = [x.size <= _LARGEST_PACKED and x.dtype == jnp.float32 for x in leaves]
    if axes.devices.size == 1 or sum(is_small) < 2:
        return collectives.mean(leaves, axes.name)
    small = [x.reshape(1, -1) for x, flag in zip(leaves, is_small, strict=True) if flag]
    others = [x for x, flag in zip(leaves, is_small, strict=True) if not flag]
    packed, *others = collectives.mean([lax.concatenate(small, 1), *others], axes.name)
    means = {True: iter(split_columns(packed, [x.size for x in small])), False: iter(others)}
    return [next(means[flag]).reshape(x.shape) for x, flag in zip(leaves, is_small, strict=True)]


def own_zeros(*shape: int) -> PerReplica[jax.Array]:
    return PerReplica(jnp.zeros(shape, jnp.float32))


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A column for each output unit, which Flax and Haiku keep in the last axis."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])
