"""The rule: what is added to the residual, what is taken from it, and how that travels."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._checks import fraction, is_number, positive_int, step_count
from fnpar._errors import UsageError
from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Mask, Part, split_columns
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule
from fnpar.rules._compressed import Compressor, Exchanged, Leaves, Reduction, by_choice, own_zeros
from fnpar.rules._top_k.bundles import Bundle, Index, Policy, added, cleared

_STEPS_A_LEVEL = 20
_MOST_BITS = 8
_LARGEST_CHUNK = 2**31 - 2**20  # Positions are 32-bit integers, with room for padding.


def top_k(
    sparsity: float | Sequence[float] = 0.999,
    *,
    chunk: int | None = None,
    bits: int | None = None,
    decay: float = 1.0,
    ramp_steps: int | None = None,
    momentum: float = 0.0,
    nesterov: bool = False,
    combine: Reduction = "mean",
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Rule:
    """Each replica sends the k values of largest magnitude of each leaf, with their positions.

    `k = max(1, trunc(size (1 - sparsity)))`, and of equal values the earlier is chosen. What is not
    sent is added to the next input. A position takes about `2 + log2(size / k)` bits. A device
    receives the message of every other replica, so the saving shrinks as replicas are added. Where
    none is left, the same values travel as whole leaves, with zeros for the rest.

    Args:
        sparsity: The share of values held back, or a ramp of such shares. Each level of a ramp
            adds to the compilation.
        chunk: Cuts each leaf into tiles of at most this many values, which send their own k each.
            4,096 gives 64 by 64. Devices that hold whole tiles of a split leaf select on their
            own; any others first agree on the k-th value, in up to 20 small rounds.
        bits: From 1 to 8: a value is sent as a sign and one of `2 ** (bits - 1)` magnitudes, which
            are fitted to each chunk, and not as float32. The rounding error is held back too.
        decay: What is held back is multiplied by this before the next input is added.
        ramp_steps: The exchanges over which a ramp climbs, in equal stairs; 20 a level by default.
        momentum: Above 0, each replica applies momentum before it selects, and clears the velocity
            of what it sends (Lin et al., arXiv:1712.01887). The optimizer must then have none.
        nesterov: Whether that momentum is Nesterov's.
        combine: How the contributions are combined: by their "mean" or by "adasum".
        min_size: Leaves with fewer values are sent whole.
        warmup_steps: This many exchanges at the start send everything; a ramp starts after them.
        kernel: For "adasum", as for `fnpar.collectives.adasum`.
        stacked: As for `fnpar.collectives.adasum`. Each layer then counts as a leaf.
    """
    ramp = sparsity if isinstance(sparsity, Sequence) else [sparsity]
    if not ramp:
        raise UsageError(
            "sparsity is an empty ramp; give a number such as 0.999, or a list of them."
        )
    if bits is not None and (bits := positive_int("bits", bits)) > _MOST_BITS:
        raise UsageError(f"bits={bits} must be at most {_MOST_BITS}; leave it out for float32.")
    if not is_number(decay) or not 0 <= decay <= 1:
        raise UsageError(f"decay={decay!r} must be a number from 0 to 1; 1 keeps all the residual.")
    chunk = None if chunk is None else positive_int("chunk", chunk)
    levels = tuple(Policy(fraction("sparsity", level), chunk, bits) for level in ramp)
    if ramp_steps is None:
        ramp_steps = _STEPS_A_LEVEL * len(levels)
    compressor = TopK(
        levels=levels,
        ramp_steps=step_count("ramp_steps", ramp_steps, least=1),
        decay=float(decay),
        momentum=fraction("momentum", momentum),
        nesterov=nesterov,
        combine=combine,
        min_size=min_size,
        warmup_steps=warmup_steps,
        kernel=kernel,
        stacked=stacked,
    )
    name = "top_k(momentum)" if momentum else "top_k"
    return compressor.rule(name, conserves=not momentum and decay == 1)


class Unsent(NamedTuple):
    """A leaf that is sent whole has no residual, and a shared velocity."""

    residual: PerReplica[jax.Array] | None
    velocity: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopK(Compressor):
    levels: tuple[Policy, ...]
    ramp_steps: int
    decay: float
    momentum: float
    nesterov: bool

    def init(self, part: Part) -> Unsent:
        size = math.prod(part.layer)
        if min(size, self.levels[0].chunk or size) > _LARGEST_CHUNK:
            raise UsageError(
                f"top_k selects among at most {_LARGEST_CHUNK:,} values, but a leaf has the shape "
                f"{part.shape}. Give chunk=4096, or mark the leaf's layers with stacked=."
            )
        return Unsent(own_zeros(*part.local), own_zeros(*part.local) if self.momentum else None)

    def init_dense(self, part: Part) -> Unsent | None:
        return Unsent(None, jnp.zeros(part.local, jnp.float32)) if self.momentum else None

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
                before = axes.invariant(axes.local_rows(before.value)[0]).reshape(x.shape)
            velocity = self.momentum * before + x.astype(jnp.float32)
            results.append(x + self.momentum * velocity if self.nesterov else velocity)
            kept = velocity if state.residual is None else PerReplica(velocity)
            new_states.append(state._replace(velocity=kept))
        return results, new_states

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        def send(policy: Policy, states: list[Any]) -> Exchanged:
            pays = [policy.pays(part, axes.size) for part in axes.parts]
            exchange = functools.partial(self._send, policy, counts)
            return by_choice(pays, exchange, leaves, states, axes)

        # k is an array's length, so each level of the ramp is a branch of its own.
        branches = [functools.partial(send, level) for level in self.levels]
        level = jnp.minimum(step, self.ramp_steps) * len(self.levels) // self.ramp_steps
        return lax.switch(level, branches, list(map(self._accumulate, leaves, states)))

    def _accumulate(self, x: jax.Array, state: Any) -> Unsent:
        held = self.decay * state.residual.value
        if not self.momentum:
            return Unsent(PerReplica(held + x), None)
        if self.nesterov:
            velocity = self.momentum * (state.velocity.value + x)
            return Unsent(PerReplica(held + velocity + x), PerReplica(velocity))
        velocity = self.momentum * state.velocity.value + x
        return Unsent(PerReplica(held + velocity), PerReplica(velocity))

    def _send(
        self,
        policy: Policy,
        counts: Counts,
        as_messages: bool,
        leaves: Leaves,
        states: list[Any],
        axes: Axes,
    ) -> Exchanged:
        bundles, results, kept = policy.bundles(axes), list(leaves), list(states)
        with jax.named_scope("fnpar/select"):
            chosen = [x.select([states[i].residual.value for i in x.members]) for x in bundles]
            for bundle, (positions, exact) in zip(bundles, chosen, strict=True):
                placed = bundle.place(positions, bundle.format.rounded(exact))
                for i, (index, values) in zip(bundle.members, placed, strict=True):
                    kept[i] = _without(states[i], index, values)
                    if not as_messages:
                        results[i] = added(jnp.zeros_like(leaves[i]), index, values)
        if not as_messages:
            return self.reduce(results, axes, counts), kept
        with jax.named_scope("fnpar/all_gather"):
            shares = list(map(Bundle.own_share, bundles, chosen))
            received = split_columns(axes.all_rows(jnp.concatenate(shares)), list(map(len, shares)))
        for bundle, rows in zip(bundles, received, strict=True):
            if self.combine == "mean":
                combined = bundle.mean(bundle.joined(rows))
            else:
                parts = [axes.parts[i] for i in bundle.members]
                combined = bundle.adasum(bundle.joined(rows), parts, counts, self.kernel)
            for i, x in zip(bundle.members, combined, strict=True):
                results[i] = x.reshape(leaves[i].shape)
        return results, kept


def _without(state: Any, index: Index, values: jax.Array) -> Unsent:
    velocity = state.velocity and PerReplica(cleared(state.velocity.value, index))
    return Unsent(PerReplica(added(state.residual.value, index, -values)), velocity)
