"""Optimizers that keep their state for each row, and touch only the rows of a batch."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnpar._checks import fraction, is_number
from fnpar._errors import UsageError

State = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class RowOptimizer(abc.ABC):
    learning_rate: Any

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            _require_number("learning_rate", self.learning_rate, " or a schedule")

    def rate(self, updates: jax.Array) -> jax.Array:
        rate = self.learning_rate
        return jnp.asarray(rate(updates) if callable(rate) else rate, jnp.float32)

    @abc.abstractmethod
    def init(self, rows: int, width: int) -> State: ...

    @abc.abstractmethod
    def direction(self, grads: jax.Array, state: State) -> tuple[jax.Array, State]:
        """For some rows: what to subtract at a rate of 1, and their new state."""


def sgd(learning_rate: optax.ScalarOrSchedule) -> RowOptimizer:
    """Plain SGD, which keeps no state.

    Args:
        learning_rate: A number, or a schedule over the table's updates, as in all three optimizers.
    """
    return _Sgd(learning_rate)


def adagrad(
    learning_rate: optax.ScalarOrSchedule, *, initial_accumulator: float = 0.0, eps: float = 1e-8
) -> RowOptimizer:
    """Row-wise Adagrad, whose state is one number for each row.

        accumulator += mean(g**2)
        row -= learning_rate * g / (sqrt(accumulator) + eps)

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator: Above 0, it damps a row's first steps.
        eps: Keeps the divisor above 0.
    """
    _require_number("initial_accumulator", initial_accumulator)
    return _Adagrad(learning_rate, float(initial_accumulator), _checked_eps(eps))


def adam(
    learning_rate: optax.ScalarOrSchedule, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> RowOptimizer:
    """Lazy Adam: each row has an Adam of its own, which steps only when the row has a gradient.

    The bias is corrected by the row's own count of steps. A gradient that is all zero, such as that
    of a masked example, is no step. The state is twice the size of the table.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the gradient's average.
        b2: The decay of its square's.
        eps: Keeps the divisor above 0.
    """
    return _Adam(learning_rate, fraction("b1", b1), fraction("b2", b2), _checked_eps(eps))


@dataclasses.dataclass(frozen=True)
class _Sgd(RowOptimizer):
    def init(self, rows: int, width: int) -> State:
        return {}

    def direction(self, grads: jax.Array, state: State) -> tuple[jax.Array, State]:
        return grads, state


@dataclasses.dataclass(frozen=True)
class _Adagrad(RowOptimizer):
    initial_accumulator: float
    eps: float

    def init(self, rows: int, width: int) -> State:
        return {"accumulator": jnp.full(rows, self.initial_accumulator, jnp.float32)}

    def direction(self, grads: jax.Array, state: State) -> tuple[jax.Array, State]:
        total = state["accumulator"] + jnp.square(grads).mean(1)
        return grads / (jnp.sqrt(total) + self.eps)[:, None], {"accumulator": total}


@dataclasses.dataclass(frozen=True)
class _Adam(RowOptimizer):
    b1: float
    b2: float
    eps: float

    def init(self, rows: int, width: int) -> State:
        zeros = jnp.zeros((rows, width), jnp.float32)
        return {"count": jnp.zeros(rows, jnp.int32), "mu": zeros, "nu": zeros}

    def direction(self, grads: jax.Array, state: State) -> tuple[jax.Array, State]:
        steps = (grads != 0).any(1, keepdims=True)
        count = state["count"] + steps[:, 0]

        def average(old: jax.Array, new: jax.Array, decay: float) -> tuple[jax.Array, jax.Array]:
            value = jnp.where(steps, decay * old + (1 - decay) * new, old)
            share = -jnp.expm1(count.astype(jnp.float32) * math.log(decay)) if decay else 1.0
            return value, value / jnp.reshape(share, (-1, 1))

        mu, mean = average(state["mu"], grads, self.b1)
        nu, square = average(state["nu"], jnp.square(grads), self.b2)
        direction = jnp.where(steps, mean / (jnp.sqrt(square) + self.eps), 0)
        return direction, {"count": count, "mu": mu, "nu": nu}


def _require_number(name: str, value: Any, alternative: str = "") -> None:
    if not (is_number(value) and 0 <= value < math.inf):
        raise UsageError(f"{name}={value!r} must be a finite number from 0 up{alternative}.")


def _checked_eps(eps: Any) -> float:
    if not (is_number(eps) and 1e-30 <= eps < math.inf):
        raise UsageError(f"eps={eps!r} must be a finite number from 1e-30 up.")
    return float(eps)
