"""Exponential moving averages that need no warm-up, and in which a value may be missing."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar.rules import ratio


class Average(NamedTuple):
    mean: jax.Array
    mass: jax.Array
    """The values behind each mean, older ones counting for less."""

    @classmethod
    def empty(cls, *shape: int) -> Average:
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def after(self, values: jax.Array, valid: jax.Array, decay: float) -> Average:
        """A value that is not `valid` leaves its mean as it is, but lets its mass fade."""
        mass = decay * self.mass + valid
        mean = jnp.where(valid, self.mean + ratio(values - self.mean, mass), self.mean)
        return Average(mean, mass)
