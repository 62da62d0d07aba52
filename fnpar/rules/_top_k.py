"""Sends each leaf's largest values, and keeps the rest for later."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar import collectives
from fnpar._checks import fraction, step_count
from fnpar._errors import UsageError
from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Mask, Part, count_layers, split_columns
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule
from fnpar.rules._compressed import Compressor, Exchanged, Leaves, Reduction, by_choice, own_zeros

_STEPS_A_LEVEL = 20


def top_k(
    sparsity: float | Sequence[float] = 0.999,
    *,
    ramp_steps: int | None = None,
    momentum: float = 0.0,
    nesterov: bool = False,
    combine: Reduction = "mean",
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Rule:
    """Each replica sends the k values of largest magnitude of each leaf, as (index, value) pairs.

    `k = max(1, trunc(size (1 - sparsity)))`, and what is not sent is added to the next input. A
    device receives `8 k (replicas - 1)` bytes, so the saving shrinks as replicas are added. Where
    none is left, the same values travel as whole leaves, with zeros for the rest.

    Args:
        sparsity: The share of values held back, or a ramp of such shares. Each level of a ramp
            adds to the compilation.
        ramp_steps: The exchanges over which a ramp climbs, in equal stairs; 20 a level by default.
        momentum: Above 0, each replica applies momentum before it selects, and clears the velocity
            of what it sends (Lin et al., arXiv:1712.01887). The optimizer must then have none.
        nesterov: Whether that momentum is Nesterov's.
        combine: How the contributions are combined: by their "mean" or by "adasum".
        min_size: Leaves with fewer values are sent whole.
        warmup_steps: This many exchanges at the start send everything; a ramp starts after them.
        kernel: For "adasum", as for `fnpar.collectives.adasum`.
        stacked: For "adasum", as for `fnpar.collectives.adasum`. Each layer sends its own k values.
    """
    ramp = sparsity if isinstance(sparsity, Sequence) else [sparsity]
    if not ramp:
        raise UsageError(
            "sparsity is an empty ramp; give a number such as 0.999, or a list of them."
        )
    levels = tuple(fraction("sparsity", level) for level in ramp)
    if ramp_steps is None:
        ramp_steps = _STEPS_A_LEVEL * len(levels)
    compressor = TopK(
        levels=levels,
        ramp_steps=step_count("ramp_steps", ramp_steps, least=1),
        momentum=fraction("momentum", momentum),
        nesterov=nesterov,
        combine=combine,
        min_size=min_size,
        warmup_steps=warmup_steps,
        kernel=kernel,
        stacked=stacked,
    )
    return compressor.rule("top_k(momentum)" if momentum else "top_k", conserves=not momentum)


class Unsent(NamedTuple):
    """Both are flat. A leaf that is sent whole has no residual, and a shared velocity."""

    residual: PerReplica[jax.Array] | None
    velocity: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopK(Compressor):
    levels: tuple[float, ...]
    ramp_steps: int
    momentum: float
    nesterov: bool

    def init(self, part: Part) -> Unsent:
        size = int(np.prod(part.local))
        return Unsent(own_zeros(size), own_zeros(size) if self.momentum else None)

    def init_dense(self, part: Part) -> Unsent | None:
        return (
            Unsent(None, jnp.zeros(int(np.prod(part.local)), jnp.float32))
            if self.momentum
            else None
        )

    def exchange_dense(
        self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts
    ) -> Exchanged:
        """Ordinary momentum. The velocity of a warm-up carries over."""
        combined = self.reduce(leaves, axes, counts)
        if not self.momentum:
            return combined, states
        results, new_states = [], []
        for x, state in zip(combined, states, strict=True):
            before = state.velocity
            if state.residual is not None:  # In a warm-up every replica holds the same velocity.
                before = axes.invariant(axes.local_rows(before.value)[0])
            velocity = self.momentum * before + x.reshape(-1).astype(jnp.float32)
            step = x.reshape(-1) + self.momentum * velocity if self.nesterov else velocity
            results.append(step.reshape(x.shape))
            kept = velocity if state.residual is None else PerReplica(velocity)
            new_states.append(state._replace(velocity=kept))
        return results, new_states

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        states = [self._accumulate(x.reshape(-1), s) for x, s in zip(leaves, states, strict=True)]
        # k is an array's length, so each level of the ramp is a branch of its own.
        layers = count_layers(leaves, axes.stacked)

        def send(sparsity: float, states: list[Any]) -> Exchanged:
            def exchange(
                as_pairs: bool, leaves: Leaves, states: list[Any], axes: Axes
            ) -> Exchanged:
                how = self._send_pairs if as_pairs else self._send_whole
                flat, states = how(
                    sparsity, count_layers(leaves, axes.stacked), axes, counts, states
                )
                return [x.reshape(y.shape) for x, y in zip(flat, leaves, strict=True)], states

            sizes = [x.size // n for x, n in zip(leaves, layers, strict=True)]
            pays = [axes.size * count_sent(size, sparsity) <= size for size in sizes]
            return by_choice(pays, exchange, leaves, states, axes)

        branches = [functools.partial(send, level) for level in self.levels]
        level = jnp.minimum(step, self.ramp_steps) * len(self.levels) // self.ramp_steps
        return lax.switch(level, branches, states)

    def _accumulate(self, x: jax.Array, state: Any) -> Unsent:
        if not self.momentum:
            return Unsent(PerReplica(state.residual.value + x), None)
        if self.nesterov:
            velocity = self.momentum * (state.velocity.value + x)
            return Unsent(PerReplica(state.residual.value + velocity + x), PerReplica(velocity))
        velocity = self.momentum * state.velocity.value + x
        return Unsent(PerReplica(state.residual.value + velocity), PerReplica(velocity))

    def _send_whole(
        self, sparsity: float, layers: Sequence[int], axes: Axes, counts: Counts, states: list[Any]
    ) -> Exchanged:
        kept = [new for _, new in _selected(sparsity, layers, states)]
        pairs = zip(states, kept, layers, strict=True)
        sent = [(old.residual.value - new.residual.value).reshape(n, -1) for old, new, n in pairs]
        return self.reduce(sent, axes, counts), kept

    def _send_pairs(
        self, sparsity: float, layers: Sequence[int], axes: Axes, counts: Counts, states: list[Any]
    ) -> Exchanged:
        def combine(size: int, indices: jax.Array, bits: jax.Array) -> jax.Array:
            values = lax.bitcast_convert_type(bits, jnp.float32)
            if self.combine == "mean":
                return _mean(indices, values, size)
            return _adasum(indices, values, size, counts, self.kernel)

        sent = _selected(sparsity, layers, states)
        words = [x for pair, _ in sent for x in pair]
        with jax.named_scope("fnpar/all_gather"):
            received = split_columns(axes.all_rows(jnp.concatenate(words)), list(map(len, words)))
        results = [
            _by_layer(functools.partial(combine, len(state.residual.value) // n), n, indices, bits)
            for n, state, indices, bits in zip(
                layers, states, received[::2], received[1::2], strict=True
            )
        ]
        return results, [kept for _, kept in sent]


def _selected(sparsity: float, layers: Sequence[int], states: list[Any]) -> list[Any]:
    """For each leaf, the indices and the bits of the values to send, and the state without them."""

    def select(state: Unsent) -> tuple[list[jax.Array], Unsent]:
        assert state.residual
        values = state.residual.value
        _, indices = lax.top_k(jnp.abs(values), count_sent(len(values), sparsity))
        words = [indices, lax.bitcast_convert_type(values[indices], jnp.int32)]
        return words, jax.tree.map(lambda x: x.at[indices].set(0), state)

    with jax.named_scope("fnpar/select"):
        return [_by_layer(select, n, state) for n, state in zip(layers, states, strict=True)]


def _by_layer(function: Callable[..., Any], layers: int, *trees: Any) -> Any:
    """Maps `function` over the layers, which lie side by side in each array's last axis."""
    if layers == 1:
        return function(*trees)
    apart = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], layers, -1), trees)
    return jax.tree.map(jnp.ravel, jax.vmap(function, -2)(*apart))


def count_sent(size: int, sparsity: float) -> int:
    """In float32, as Paddle computes it: 99 of 100,000 values at 0.999."""
    return int(np.clip(int(np.float32(size) * (np.float32(1) - np.float32(sparsity))), 1, size))


def _mean(indices: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """A replica at a time: in one scatter, a GPU would add in another order on each device."""

    def add(total: jax.Array, sent: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[sent[0]].add(sent[1], unique_indices=True), None

    zeros = jnp.zeros_like(values, shape=size)
    return lax.scan(add, zeros, (indices, values / len(values)))[0]


def _adasum(
    indices: jax.Array, values: jax.Array, size: int, counts: Counts, kernel: KernelChoice
) -> jax.Array:
    """On the positions that some replica sent, which are far fewer than the leaf's."""
    used = min(indices.size, size)
    positions, columns = jnp.unique(indices, return_inverse=True, size=used, fill_value=size)
    rows = jnp.zeros_like(values, shape=(len(values), used))
    rows = rows.at[jnp.arange(len(values))[:, None], columns.reshape(indices.shape)].set(values)
    combined = collectives.adasum_stacked(rows, kernel, weights=counts)
    return jnp.zeros_like(values, shape=size).at[positions].set(combined, mode="drop")
