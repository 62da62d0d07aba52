"""Keeps the gradient that reaches a replica of weight 0, an idle one, from the others' losses.

Its rows may feed a statistic of all replicas, and so bear on the parameters' gradient, though a
strategy drops what it computes. So its backward pass is kept free of its own loss, which is often
NaN, and hands what it has at the end to the replicas that count.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Var

from fnpar.collectives import REPLICA_AXES
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import site
from fnpar.step.programs.jaxprs import Equation, Values

_CASTS = (*jaxprs.CASTS, "reshape", "squeeze")


class Received:
    """The cotangents of one program that hold, on an idle replica, only what others have sent.

    Args:
        makers: The equation behind each of the program's variables.
        forward: The sites of all that is differentiated. A `custom_vjp`'s rule is at none of them.
    """

    def __init__(self, makers: Mapping[Any, Equation], forward: Collection[Hashable]) -> None:
        self.weights: dict[Var, jax.Array] = {}
        """Each such variable, with the weight of its backward pass."""
        self._makers, self._forward = makers, forward
        self._masks: set[Hashable] = set()

    def among(self, atoms: Any) -> list[Var]:
        return [var for var in jaxprs.variables(atoms) if var in self.weights]

    def add(self, atoms: Any, weight: jax.Array) -> None:
        floats = (x for x in atoms if jnp.issubdtype(x.aval.dtype, jnp.inexact))
        self.weights |= dict.fromkeys(floats, weight)

    def without_own(self, atoms: Any, values: Values, weight: jax.Array) -> Values:
        """Cotangents, which are 0 on an idle replica unless they were received."""
        return [
            x if self.among([atom]) else jnp.where(weight != 0, x, jnp.zeros_like(x))
            for atom, x in zip(atoms, values, strict=True)
        ]

    def adds_up(self, equation: Equation) -> bool:
        """Whether all its operands are cotangents."""
        name = equation.primitive.name
        return name == "add_any" or (name in ("concatenate", "stack") and self.is_derived(equation))

    def is_derived(self, equation: Equation) -> bool:
        return site(equation) in self._forward

    def note_count(self, count: Var) -> None:
        """If the weight is the sum of a mask, that mask is all 0 on an idle replica."""
        maker = self._makers.get(count)
        if maker and maker.primitive.name == "reduce_sum":
            self._masks.add(self._origin(maker.invars[0]))

    def is_masked(self, equation: Equation) -> bool:
        """Whether it leaves an idle replica nothing, which spares the step the handing on."""
        name, operands = equation.primitive.name, equation.invars
        if name == "select_n" and not self.among(operands[1:2]):
            return self._origin(operands[0]) in self._masks
        return name == "mul" and any(self._origin(x) in self._masks for x in operands)

    def _origin(self, atom: Any) -> Hashable:
        """The same for a mask however it is cast, and however often it is computed."""
        if isinstance(atom, Literal):
            return str(atom.val)
        maker = self._makers.get(atom)
        name = maker.primitive.name if maker else None
        if maker and name in _CASTS:
            return self._origin(maker.invars[0])
        if maker and name in jaxprs.COMPARISONS:
            return name, *map(self._origin, maker.invars)
        return atom


def divisor(weight: jax.Array) -> jax.Array:
    """What an idle replica has received is weighted already."""
    return jnp.where(weight != 0, weight, 1)


def sendable(values: Values, weight: jax.Array) -> Values:
    """An idle replica's rows may be anything, if no statistic takes them."""
    return [jnp.where((weight != 0) | jnp.isfinite(x), x, jnp.zeros_like(x)) for x in values]


def handed_on(grads: Values, weight: jax.Array) -> Values:
    """Gradients whose weighted mean has those of the idle replicas in it."""

    def hand_on() -> Values:
        spare = [jnp.where(weight != 0, 0, x.astype(_wide(x))) for x in sendable(grads, weight)]
        *spare, total = lax.psum([*spare, weight], REPLICA_AXES)
        return [(x + y / divisor(total)).astype(x.dtype) for x, y in zip(grads, spare, strict=True)]

    unchanged: Callable[[], Values] = grads.copy
    return lax.cond(lax.psum(jnp.int32(weight == 0), REPLICA_AXES) > 0, hand_on, unchanged)


def _wide(x: jax.Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)
