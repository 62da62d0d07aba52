"""What all compressors share: small leaves, weights, the warm-up and residuals."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import collectives, kernels
from fnpar._checks import step_count, whole_number
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica, map_per_replica
from fnpar.collectives import (
    Axes,
    AxisName,
    Counts,
    Mask,
    adasum_of_leaves,
    require_floats,
    split_columns,
    stacked_leaves,
)
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule, all_weights, mean_of_rows, ratio, scaled

Reduction = Literal["mean", "adasum"]
Leaves = list[jax.Array]
Exchanged = tuple[Leaves, list[Any]]

# Above this many values, copying a leaf costs more than an all-reduce of its own.
_LARGEST_PACKED = 1 << 16


class CompressedState(NamedTuple):
    step: jax.Array
    """Exchanges so far."""
    leaves: dict[str, Any]
    """By path, so that a checkpoint still fits after a model's fields have been reordered."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compressor(abc.ABC):
    """Exchanges lists of float32 leaves, each with its own state. `rule` makes a rule of it."""

    combine: Reduction
    min_size: int
    warmup_steps: int
    kernel: KernelChoice
    stacked: Mask = None
    """For Adasum. The `Axes` of an exchange say which of its leaves this marks."""

    def __post_init__(self) -> None:
        if self.combine not in ("mean", "adasum"):
            raise UsageError(f'combine={self.combine!r} must be "mean" or "adasum".')
        whole_number("min_size", self.min_size)
        step_count("warmup_steps", self.warmup_steps)
        kernels.require_known(self.kernel)
        if self.stacked is not None and self.combine == "mean":
            raise UsageError('stacked= tells Adasum of the layers; give combine="adasum" too.')

    @abc.abstractmethod
    def init(self, shape: tuple[int, ...]) -> Any:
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
        return True

    def pays_for_stack(self, shape: tuple[int, ...]) -> bool:
        """For a stack of layers, which the exchange must then be able to tell apart."""
        return self.pays_for(shape)

    def init_stack(self, shape: tuple[int, ...]) -> Any:
        return self.init(shape)

    def init_dense(self, shape: tuple[int, ...]) -> Any:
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
        if self.combine == "mean":
            return packed_mean(leaves, axes)
        return adasum_of_leaves(axes.varying(leaves), counts, axes, self.kernel)

    def rule(self, name: str, *, uses_kernel: bool = False, conserves: bool = True) -> Rule:
        by_mean = self.combine == "mean"
        return Rule(
            name=name if by_mean else f"adasum({name})",
            init=self._init,
            combine=self._combine,
            resize=lambda state, n: state._replace(
                leaves={name: self.resize(x, n) for name, x in state.leaves.items()}
            ),
            residual=self._residual if by_mean and conserves else None,
            by_slices=by_mean,
            on_shards=False,
            kernel=self.kernel if uses_kernel or not by_mean else None,
            stacked=self.stacked,
        )

    def _marks(self, tree: PyTree) -> tuple[bool, ...]:
        """A mean is the same whatever the layers are."""
        return tuple(x and self.combine == "adasum" for x in stacked_leaves(self.stacked, tree))

    def _compresses(self, leaf: Any, stacked: bool = False) -> bool:
        shape = jnp.shape(leaf)
        is_large = math.prod(shape) >= max(self.min_size, 1)
        return is_large and (self.pays_for_stack if stacked else self.pays_for)(shape)

    def _init(self, tree: PyTree) -> CompressedState:
        require_floats(tree, "A compressed rule")
        states = {}
        for name, leaf, mark in zip(
            _names(tree), jax.tree.leaves(tree), self._marks(tree), strict=True
        ):
            init = self.init_stack if mark else self.init
            states[name] = (init if self._compresses(leaf, mark) else self.init_dense)(
                jnp.shape(leaf)
            )
        return CompressedState(jnp.int32(0), states)

    def _residual(self, tree: PyTree, state: CompressedState) -> PyTree:
        leaves, structure = flatten(tree)
        return structure.unflatten(
            self.residual(own).reshape(x.shape) if self._compresses(x) else jnp.zeros(x.shape)
            for x, own in zip(leaves, map(state.leaves.__getitem__, _names(tree)), strict=True)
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
        given, structure = flatten(tree)
        names = _names(tree)
        states = [state.leaves[name] for name in names]
        marks = self._marks(tree)
        large = list(map(self._compresses, given, marks))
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
                return exchanged[0], map_per_replica(axes.varying, exchanged[1])

            def compressed(leaves: Leaves, states: list[Any]) -> Exchanged:
                send = self.exchange if counts is None else self._exchange_unequal
                return typed(send(leaves, states, state.step - self.warmup_steps, axes, counts))

            def dense(leaves: Leaves, states: list[Any]) -> Exchanged:
                return typed(self.exchange_dense(leaves, states, axes, counts))

            operands = axes.varying(leaves), states
            if big and self.warmup_steps:
                return lax.cond(state.step >= self.warmup_steps, compressed, dense, *operands)
            return (compressed if big else dense)(*operands)

        axes = dataclasses.replace(axes, stacked=marks, tree_bytes=sum(x.nbytes for x in leaves))
        results, states = by_choice(large, exchange, leaves, states, axes)
        results = [new.astype(x.dtype) for new, x in zip(results, given, strict=True)]
        kept = dict(zip(names, states, strict=True))
        return structure.unflatten(results), CompressedState(state.step + 1, kept)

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
    choices: Sequence[bool],
    exchange: Callable[[bool, Leaves, list[Any], Axes], Exchanged],
    leaves: Leaves,
    states: list[Any],
    axes: Axes,
) -> Exchanged:
    """Exchanges the leaves of each choice together, and puts all back in their order."""
    results, states = list(leaves), list(states)
    for choice in dict.fromkeys(choices):
        chosen = [i for i, own in enumerate(choices) if own == choice]
        own = dataclasses.replace(axes, stacked=tuple(axes.stacked[i] for i in chosen))
        exchanged = exchange(choice, [leaves[i] for i in chosen], [states[i] for i in chosen], own)
        for i, result, state in zip(chosen, *exchanged, strict=True):
            results[i], states[i] = result, state
    return results, states


def own_share(counts: jax.Array, axes: Axes) -> jax.Array:
    """This replica's weight over the largest."""
    return ratio(counts, counts.max())[axes.index()]


def _names(tree: PyTree) -> list[str]:
    """The leaves' paths, whichever container types hold them; numbered if two are spelled alike."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    return names if len(set(names)) == len(names) else [f"{i} {x}" for i, x in enumerate(names)]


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
