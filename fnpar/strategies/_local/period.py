"""When the replicas of a `local` strategy sync."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

# Paddle's bound on an adaptive period.
_LONGEST_ADAPTIVE = 16


class Clock(NamedTuple):
    """Shared by all replicas, so that all take the same branch."""

    steps: jax.Array
    phase: jax.Array
    """Steps since the last sync."""
    period: jax.Array
    first_loss: jax.Array
    """For an adaptive period: the replicas' mean loss at the first step."""

    def tick(self) -> Clock:
        return self._replace(steps=self.steps + 1, phase=self.phase + 1)


@dataclasses.dataclass(frozen=True)
class Period:
    length: int
    warmup_steps: int = 0
    adaptive: bool = False
    learning_rate: optax.ScalarOrSchedule = 1.0

    @property
    def longest(self) -> int:
        return max(self.length, _LONGEST_ADAPTIVE) if self.adaptive else self.length

    def init(self) -> Clock:
        return Clock(jnp.int32(0), jnp.int32(0), jnp.int32(self.length), jnp.float32(0))

    def now(self, clock: Clock) -> jax.Array | int:
        """A fixed period is not read from the clock, so that it cannot go stale in a checkpoint."""
        return clock.period if self.adaptive else self.length

    def is_over(self, clock: Clock) -> jax.Array:
        return (clock.steps <= self._warmup) | (clock.phase >= self.now(clock))

    def restart(self, clock: Clock, loss: jax.Array | None) -> Clock:
        """The clock after a sync, at which the replicas' mean loss was `loss`."""
        clock = clock._replace(phase=jnp.int32(0))
        if loss is None:
            return clock
        first = jnp.where(clock.steps == 1, loss, clock.first_loss).astype(jnp.float32)
        growth = self._rate(jnp.int32(0)) / self._rate(clock.steps - 1) * (loss / first)
        period = jnp.clip(jnp.ceil(jnp.sqrt(self.length * growth)), 1, _LONGEST_ADAPTIVE)
        # A negative ratio or 0 / 0 says nothing, and leaves the period as it is.
        adapts = (clock.steps > self._warmup) & (growth >= 0)
        period = jnp.where(adapts, period, clock.period).astype(jnp.int32)
        return clock._replace(period=period, first_loss=first)

    @property
    def _warmup(self) -> int:
        return max(self.warmup_steps, self.adaptive)

    def _rate(self, count: jax.Array) -> jax.Array:
        rate = self.learning_rate
        return jnp.asarray(rate(count) if callable(rate) else 1, jnp.float32)
