"""The operations that can be carried out on slices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar import collectives
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation
from fnpar.step.programs.slices.values import DEVICES, Value, masked
from fnpar.step.sharding import Cut

_BY_ELEMENT = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "tanh", "sin", "cos", "atan", "atan2", "erf", "erf_inv", "nextafter"),
    *("floor", "ceil", "round", "is_finite", "eq", "ne", "lt", "le", "gt", "ge", "select_n"),
    *("and", "or", "xor", "not", "real", "imag", "conj", "complex", "convert_element_type"),
    *("reduce_precision", "copy", "stop_gradient", "name"),
}


def on_slices(equation: Equation, values: list[Value]) -> Value | None:
    """Its result, or None if it needs whole operands. All of them are the same on all replicas."""
    name = equation.primitive.name
    rule = _by_element if name in _BY_ELEMENT else _RULES.get(name)
    return rule(equation, values) if rule else None


def _by_element(equation: Equation, values: list[Value]) -> Value:
    """Where operands are cut in different ways, the smaller ones are gathered."""
    lead = max((x for x in values if x.is_sliced), key=lambda x: (x.part.size, len(x.spec)))
    cut = lead.cut
    assert cut
    operands = [
        x.sliced(cut) if var.aval.shape[cut.dimension :][:1] == (cut.length,) else x.gathered()
        for x, var in zip(values, equation.invars, strict=True)
    ]
    return Value(None, _bound(equation, operands), cut, lead.spec)


def _reduced(equation: Equation, values: list[Value]) -> Value:
    (x,), axes, name = values, equation.params["axes"], equation.primitive.name
    assert x.cut
    if x.cut.dimension not in axes:
        dimension = x.cut.dimension - sum(axis < x.cut.dimension for axis in axes)
        return Value(None, _bound(equation, [x.part]), x.cut._replace(dimension=dimension))
    own = _bound(equation, [masked(x.cut, x.part, _neutral(name, x.part.dtype))])
    if name == "reduce_sum":
        return Value(collectives.sum(own, DEVICES))
    # A device's own maximum keeps a NaN, which a collective's may drop.
    return Value(_bound(equation, [lax.all_gather(own, DEVICES)], axes=(0,)))


def _neutral(name: str, dtype: Any) -> Any:
    if name in ("reduce_sum", "reduce_or", "reduce_prod"):
        return name == "reduce_prod"
    if dtype == jnp.bool_:
        return name != "reduce_max"
    if name == "reduce_and":
        return ~jnp.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if name == "reduce_max" else jnp.iinfo(dtype).max
    return -math.inf if name == "reduce_max" else math.inf


def _broadcast(equation: Equation, values: list[Value]) -> Value:
    (x,) = values
    assert x.cut
    cut = x.cut._replace(dimension=equation.params["broadcast_dimensions"][x.cut.dimension])
    return Value(None, _bound(equation, [x.part], shape=cut.of(equation.params["shape"])), cut)


def _transposed(equation: Equation, values: list[Value]) -> Value:
    (x,), order = values, equation.params["permutation"]
    assert x.cut
    spec = PartitionSpec(*((*x.spec, *[None] * len(order))[i] for i in order))
    cut = x.cut._replace(dimension=order.index(x.cut.dimension))
    return Value(None, _bound(equation, [x.part]), cut, spec)


def _reshaped(equation: Equation, values: list[Value]) -> Value | None:
    """If the dimension that is cut stays, or begins a longer one."""
    (x,), old, new = values, equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    assert x.cut
    if equation.primitive.name == "reshape" and equation.params["dimensions"]:
        return None
    before = math.prod(old[: x.cut.dimension])
    for dimension, length in enumerate(new):
        if math.prod(new[:dimension]) == before and length % x.cut.length == 0:
            cut = Cut(dimension, x.cut.size * length // x.cut.length, length)
            return Value(None, x.part.reshape(cut.of(new)), cut)
    return None


def _contracted(equation: Equation, values: list[Value]) -> Value | None:
    """A dot product of two arrays, whose result is too small to be worth a gather."""
    (contracting, _), first = equation.params["dimension_numbers"], values[0].is_sliced
    cut = values[not first].cut
    assert cut
    if equation.outvars[0].aval.size > 1 or cut.dimension not in contracting[not first]:
        return None
    place = contracting[not first].index(cut.dimension)
    cuts = [cut._replace(dimension=dimensions[place]) for dimensions in contracting]
    parts = [masked(own, x.sliced(own)) for x, own in zip(values, cuts, strict=True)]
    return Value(collectives.sum(_bound(equation, parts), DEVICES))


def _bound(equation: Equation, operands: list[Any], **changes: Any) -> Any:
    params = jaxprs.meshless(equation.params) | changes
    return jaxprs.bind(equation.replace(params=params), operands)[0]


_RULES: dict[str, Callable[[Equation, list[Value]], Value | None]] = {
    **{f"reduce_{name}": _reduced for name in ("sum", "prod", "max", "min", "and", "or")},
    "broadcast_in_dim": _broadcast,
    "dot_general": _contracted,
    "reshape": _reshaped,
    "sharding_constraint": lambda _, values: values[0],
    "squeeze": _reshaped,
    "transpose": _transposed,
}
