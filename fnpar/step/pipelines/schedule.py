"""Which microbatch, and which run of layers, a stage works on at each tick."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError


class Turn(NamedTuple):
    is_real: jax.Array
    """If not, the stage computes on filler."""
    microbatch: jax.Array
    run: jax.Array
    """Of the `stages * repeats` runs of consecutive layers."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The stages form a ring. Microbatches enter it in groups of `stages`, which fill it.

    A group goes round `repeats` times before the next enters, so nothing ever waits in a buffer.
    With one repeat, this is GPipe.
    """

    stages: int
    microbatches: int
    repeats: int

    @property
    def ticks(self) -> int:
        group, place = divmod(self.microbatches - 1, self.stages)
        return (group + 1) * self.repeats * self.stages + place

    @property
    def idle_share(self) -> float:
        return 1 - self.microbatches * self.repeats / self.ticks

    def require_layers(self, layers: int) -> None:
        runs = self.stages * self.repeats
        if layers % runs:
            divisors = [n for n in range(1, layers + 1) if layers % n == 0]
            raise UsageError(
                f"{layers} layers do not split into stages x repeats = {self.stages} x "
                f"{self.repeats} = {runs} equal runs; make that product one of {divisors}."
            )

    def turn(self, tick: jax.Array, stage: Any) -> Turn:
        laps, place = divmod(tick - stage, self.stages)
        group, repeat = divmod(laps, self.repeats)
        microbatch = group * self.stages + place
        is_real = (microbatch >= 0) & (microbatch < self.microbatches)
        return Turn(is_real, microbatch, repeat * self.stages + stage)

    def entering(self, microbatches: jax.Array) -> jax.Array:
        """A row for each tick, with each microbatch at the tick when the first stage takes it."""
        rest = microbatches.shape[1:]
        groups = _resized(microbatches, self._groups * self.stages)
        laps = _resized(groups.reshape(self._groups, 1, self.stages, *rest), self.repeats, axis=1)
        return _resized(lax.collapse(laps, 0, 3), self.ticks)

    def leaving(self, rows: jax.Array) -> jax.Array:
        """The finished microbatches among what the last stage gave at each tick."""
        shape = self._groups, self.repeats, self.stages
        laps = _resized(rows[self.stages - 1 :], math.prod(shape)).reshape(*shape, *rows.shape[1:])
        return lax.collapse(laps[:, -1], 0, 2)[: self.microbatches]

    def dealt(self, runs: jax.Array, stage: jax.Array, axis: str) -> jax.Array:
        """From the consecutive runs that a stage stores to those that it computes, by `slot`.

        In each round, a stage sends one run and receives one.
        """
        if self.repeats == 1:
            return runs
        received = []
        for slot in range(self.repeats):
            moving = (n for n in range(self.stages * self.repeats) if self.slot(n) == slot)
            pairs = [(n // self.repeats, n % self.stages) for n in moving]
            own = (slot - self.slot(stage * self.repeats)) % self.repeats
            received.append(lax.ppermute(lax.dynamic_index_in_dim(runs, own), axis, pairs))
        return jnp.concatenate(received)

    def slot(self, run: Any) -> Any:
        """Differs between the runs that one stage stores, and between those that one computes."""
        if self.repeats == 1:
            return 0
        return (run + run // math.lcm(self.stages, self.repeats)) % self.repeats

    @property
    def _groups(self) -> int:
        return -(-self.microbatches // self.stages)


def _resized(x: jax.Array, length: int, axis: int = 0) -> jax.Array:
    """Cut, or filled with zeros, at its end."""
    edges = [(0, length - n if i == axis else 0, 0) for i, n in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)
