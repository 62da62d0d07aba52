"""Gives each replica and step its own numbers from the random streams stored in an NNX model.

A stored key is the same everywhere, so all replicas would draw one dropout mask. The keys that
streams draw from are found in the traced program, wherever the model is kept, and are changed only
on their way there. Other keys, such as that of a fixed projection, are meant to be shared.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnpar import _compat
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Handler, Jaxpr, Values

_SCOPE = "fnpar_streams"


def are_drawn(jaxpr: Jaxpr) -> bool:
    return "flax.nnx" in sys.modules and any(map(_is_draw, jaxprs.everywhere(jaxpr)))


def run(jaxpr: Jaxpr, args: Sequence[Any], salts: Sequence[Any], fixed: Collection[int]) -> Values:
    """Runs the program with `salts` folded into stored keys, but for the arguments at `fixed`."""
    shapes = jax.tree.map(jax.ShapeDtypeStruct.like, list(args))
    # A jitted function keeps what it closes over to itself.
    jaxpr = jax.make_jaxpr(lambda args: jaxprs.rewriter(_lift_keys)(jaxpr, args))(shapes)
    program = jaxprs.opened(jaxpr)
    stored = {*program.constvars, *program.invars} - {program.invars[i] for i in fixed}
    uses = _trace_back(program, [])[1]

    def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
        given = list(map(read, equation.invars))
        drawn = {i for i in uses[equation] if equation.invars[i] in stored}
        results = jaxprs.bind(
            equation, [salted(x, salts) if i in drawn else x for i, x in enumerate(given)]
        )
        for i, var in enumerate(equation.outvars):
            # A key that a scanned model hands back is the stored one again.
            if drawn and (source := _handed_on(equation, i)) in drawn:
                results[i] = given[source]
                stored.add(var)
        return results

    return jaxprs.evaluate(jaxpr, args, apply)


def with_own_streams(function: Callable[..., Any], *shapes: Any) -> Callable[..., Any]:
    """`function` with one more argument, first: a number for the streams that it closes over."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    if not are_drawn(jaxpr):
        return lambda _, *args: function(*args)

    def numbered(salt: jax.Array, *args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        return jax.tree.unflatten(
            jax.tree.structure(results), run(jaxpr, leaves, [salt], range(len(leaves)))
        )

    return numbered


def is_stream(node: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(node, sys.modules["flax.nnx"].RngKey)


def salted(key: jax.Array, salts: Sequence[Any]) -> jax.Array:
    """`key` may be an array of keys, or of their bits."""
    with jax.named_scope(_SCOPE):
        if key.dtype == jnp.uint32:
            return key ^ jax.random.bits(
                salted(jax.random.key(0), salts), key.shape[-1:], key.dtype
            )
        for salt in salts:
            key = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), salt).reshape(key.shape)
    return key


def _handed_on(equation: Equation, result: int) -> int | None:
    """Which operand of a call or a loop that result is, if it is simply one of them."""
    found = set()
    for body in jaxprs.bodies(equation):
        if len(body.outvars) != len(equation.outvars):
            continue
        var = body.outvars[result]
        for inner in reversed(body.eqns):
            if (
                var in inner.outvars
                and (i := _handed_on(inner, inner.outvars.index(var))) is not None
            ):
                var = inner.invars[i]
        skipped = len(equation.invars) - len(body.invars)
        found.add(skipped + body.invars.index(var) if var in body.invars else None)
    source = found.pop() if len(found) == 1 else None
    shape = equation.outvars[result].aval.shape
    return source if source is not None and equation.invars[source].aval.shape == shape else None


def _is_draw(equation: Equation) -> bool:
    traceback = equation.source_info.traceback
    if equation.primitive.name != "random_fold_in" or traceback is None:
        return False
    return sys.modules["flax.nnx"].RngStream.__call__.__code__ in traceback.raw_frames()[0]


def _is_key(x: Any) -> bool:
    """Or a key's bits."""
    dtype = getattr(x, "dtype", bool)
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == jnp.uint32 and x.ndim > 0)


def _lift_keys(equation: Equation) -> Handler | None:
    constants = equation.params["jaxpr"].consts if equation.primitive.name == "jit" else ()
    return jaxprs.descend if any(map(_is_key, constants)) else None


def _trace_back(jaxpr: Any, outputs: Iterable[int]) -> tuple[set[int], dict[Equation, set[int]]]:
    """Which inputs of the program, and which operands of each equation, become a stream's key."""
    keys, uses = set(jaxprs.variables(jaxpr.outvars[i] for i in outputs)), {}
    for equation in reversed(jaxpr.eqns):
        wanted = {i for i, var in enumerate(equation.outvars) if var in keys}
        found = {i for i in _operands(equation, wanted) if _is_key(equation.invars[i].aval)}
        uses[equation] = {i for i in found if jaxprs.variables([equation.invars[i]])}
        keys |= {equation.invars[i] for i in uses[equation]}
    return {i for i, var in enumerate(jaxpr.invars) if var in keys}, uses


def _operands(equation: Equation, wanted: set[int]) -> set[int]:
    name, count = equation.primitive.name, len(equation.invars)
    if _is_draw(equation):
        return {0}
    if name == "optimization_barrier":
        return wanted
    if name in (
        "random_fold_in",
        "random_split",
        "random_seed",
    ):  # A key that the user derives is theirs.
        return {0} if wanted and _SCOPE in str(equation.source_info.name_stack) else set()
    if not (bodies := jaxprs.bodies(equation)):
        return set(range(count)) if wanted and name != "random_bits" else set()
    if name == "while":
        bodies = [jaxprs.opened(equation.params["body_jaxpr"])]
    if name == "scan":  # A key that is carried comes out of one turn and into the next.
        fixed, carried = _compat.scan_operands(equation.params)
        inputs = _trace_back(bodies[0], wanted)[0]
        wanted |= {i - fixed for i in inputs if 0 <= i - fixed < carried}
    return {
        count - len(body.invars) + i
        for body in bodies
        if len(body.outvars) == len(equation.outvars)
        for i in _trace_back(body, wanted)[0]
    }
