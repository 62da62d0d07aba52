"""Keeps the gradient that reaches the table rows of a replica of weight 0.

Each replica looks up other rows, so an idle one cannot hand that gradient on. It is followed from
the backward pass to `apply_gradients` beside the replica's own, which is scaled away to nothing.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Values
from fnpar.step.programs.weights import idle
from fnpar.step.programs.weights.factors import Factors

_SCALING = ("mul", "div", "select_n", "max", "min", "clamp")

# It gives back all its operands but the first, unless `Spare.taken` takes its place.
_received_p = Primitive("fnpar_received")
_received_p.multiple_results = True
_received_p.def_abstract_eval(lambda _, *rest: rest)
mlir.register_lowering(_received_p, lambda _, weight, *rest: rest)
ad.primitive_jvps[_received_p] = lambda primals, tangents: (
    _received_p.bind(*primals),
    list(tangents[1:]),
)
batching.fancy_primitive_batchers[_received_p] = lambda _, x, dims: (x[1:], dims[1:])


def with_received(grads: PyTree, weight: Any) -> tuple[PyTree, Any]:
    """The gradients of rows, and whether they count by a weight of 1, though the replica's is 0."""
    leaves, structure = flatten(grads)
    if not (leaves and isinstance(weight, jax.core.Tracer)):
        return grads, False
    counts, *leaves = _received_p.bind(weight, jnp.bool_(False), *map(jnp.asarray, leaves))
    return structure.unflatten(leaves), counts


def is_mark(equation: Equation) -> bool:
    return equation.primitive is _received_p


class Spare:
    """What an idle replica has received, in one program. It is weighted already.

    Shared factors and masks apply to it. A replica's own factors are part of a weight, and
    clipping is for its own gradient, so those pass it by.
    """

    def __init__(self, factors: Factors) -> None:
        self.of: dict[Any, jax.Array | None] = {}
        """The part of each variable, or None if something other than scaling was done to it."""
        self._factors = factors
        self._normed: set[Any] = set()
        """What has been divided by a norm, so that a further factor may be a limit."""

    def add(self, var: Var, cotangent: jax.Array, weight: jax.Array) -> None:
        self.of[var] = jnp.where(weight != 0, 0, idle.sendable([cotangent], weight)[0])

    def follow(self, equation: Equation, values: Values) -> None:
        name, operands = equation.primitive.name, equation.invars
        first = int(name == "select_n")
        given = {i: self.of[x] for i, x in enumerate(operands) if i >= first and self._has(x)}
        if not given:
            return
        known = {i: x for i, x in given.items() if x is not None}
        results: Values = [None] * len(equation.outvars)
        if len(known) == len(given) and (name in jaxprs.LINEAR or self._masks(equation)):
            parts = [known.get(i, jnp.zeros_like(x)) for i, x in enumerate(values)]
            results = jaxprs.bind(equation, values[:first] + parts[first:])
        elif len(known) == 1 and name in _SCALING and (name != "div" or 0 in known):
            ((place, part),) = known.items()
            if name not in ("mul", "div") or not self._factors.is_alike(operands[1 - place]):
                results = [jnp.broadcast_to(part, equation.outvars[0].aval.shape)]
            elif operands[place] not in self._normed:
                results = jaxprs.bind(equation, [known.get(i, x) for i, x in enumerate(values)])
            self._normed.update(equation.outvars if name == "div" and 1 in given else ())
        self.of |= dict(zip(equation.outvars, results, strict=True))

    def _masks(self, equation: Equation) -> bool:
        """Whether it chooses by something other than the gradient's size or the replica's count."""
        flag = equation.invars[0]
        if equation.primitive.name != "select_n" or self._has(flag):
            return False
        return self._factors.is_alike(flag) or not self._factors.is_number(flag)

    def enters(self, outer: Spare, equation: Equation, inputs: Any) -> None:
        """It is followed into a branch, but not into a loop."""
        for atom, var in zip(equation.invars[::-1], inputs[::-1], strict=False):
            if outer._has(atom):
                self.of[var] = outer.of[atom] if equation.primitive.name == "cond" else None

    def leaves(self, inner: Spare, outputs: Any, equation: Equation) -> dict[Var, jax.Array]:
        """What a loop must stack besides, for its results that have a part. Others lose theirs."""
        more = {}
        for i, (atom, var) in enumerate(zip(outputs, equation.outvars, strict=False)):
            if inner._has(atom):
                self.of[var] = None
                if i in jaxprs.stacked(equation) and (part := inner.of[atom]) is not None:
                    more[var] = part
        return more

    def _has(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self.of

    def taken(self, equation: Equation, values: Values) -> Values:
        """The results of `with_received`."""
        weight, counts, *grads = values
        for i, var in enumerate(equation.invars[2:]):
            if not self._has(var):
                grads[i] = jnp.where(weight != 0, grads[i], 0)
            elif (part := self.of[var]) is None:
                raise UsageError(
                    "The loss communicates between replicas, so the rows of a replica of weight 0 "
                    "can have a gradient, which fnpar cannot follow through what the step does to "
                    "it. Give apply_gradients the rows' gradients as jax.grad or fnpar.gradients "
                    "returns them, or only scale, mask or clip them."
                )
            else:
                own = jnp.where(weight != 0, grads[i], 0)
                grads[i] = (own + part / idle.divisor(weight)).astype(own.dtype)
                counts |= (weight == 0) & (part != 0).any()
        return [counts, *grads]
