"""Other ways to run the operations that `vmap`, or a partly manual `shard_map`, cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from fnpar import _compat, collectives
from fnpar._errors import UsageError
from fnpar.collectives import axes_of
from fnpar.step.layout import Layout
from fnpar.step.programs import indexing, jaxprs
from fnpar.step.programs.jaxprs import Equation, Handler, Run, Values

_WITH_EFFECTS = ("io_callback", "debug_callback", "debug_print")
_SHORT = (jnp.bfloat16, jnp.float16)


def handler(equation: Equation, layout: Layout) -> Handler | None:
    name, mesh = equation.primitive.name, layout.inner_mesh
    found: Handler | None = None
    if mesh.auto_axes and name in (*_WITH_EFFECTS, "pure_callback"):
        found = _on_whole_arrays
    elif mesh.auto_axes and _is_short_reduction(equation):
        found = in_float32
    elif indexing.is_at_risk(equation, mesh):
        found = indexing.Split(layout.batch_axis)
    elif layout.per_device > 1 and indexing.would_be_at_risk(equation, mesh):
        return in_turns(jaxprs.bind)
    elif name == "sharding_constraint" and len(mesh.auto_axes) > 2:
        found = functools.partial(_weights_axes_first, layout)
    elif name in ("cond", "while") and _calls_the_host(equation):
        return in_turns(jaxprs.descend)  # `vmap` would make the calls of both branches.
    return in_turns(found or jaxprs.bind) if vmap_refuses(equation) else found


def vmap_refuses(equation: Equation) -> bool:
    name, params = equation.primitive.name, equation.params
    if name in ("pure_callback", "ffi_call"):
        return params["vmap_method"] is None
    if name in ("ragged_dot_general", "ragged_all_to_all", "io_callback"):
        return True
    has_rule = equation.primitive in batching.fancy_primitive_batchers or jaxprs.bodies(equation)
    return bool(equation.invars) and not has_rule


def asks_the_host(equation: Equation) -> bool:
    """Whether it is an `io_callback` with results, or a branch or loop that takes turns at one."""
    if equation.primitive.name in ("cond", "while") and _calls_the_host(equation):
        inside = (x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body))
        return any(map(asks_the_host, inside))
    return equation.primitive.name == "io_callback" and bool(equation.outvars)


def in_turns(inner: Handler) -> Handler:
    """A loop over the replicas on a device, if the operands differ between them."""

    def handle(equation: Equation, values: Values, run: Run) -> Values:
        def one(*values: Any) -> Values:
            return inner(equation, list(values), run)

        return jax.custom_batching.sequential_vmap(one)(*values)

    return handle


def _weights_axes_first(layout: Layout, equation: Equation, values: Values, _: Run) -> Values:
    """On three axes, XLA gets a product's derivative wrong if its rows are split over two, and only
    the second splits the weights too. Their order changes no value."""
    used = {name for leaf in (*layout.params, *layout.extras) for name in axes_of(leaf.spec)}

    def ordered(part: Any) -> Any:
        return tuple(sorted(part, key=lambda x: x not in used)) if isinstance(part, tuple) else part

    sharding = equation.params["sharding"]
    sharding = sharding.update(spec=PartitionSpec(*map(ordered, sharding.spec)))
    return jaxprs.bind(equation.replace(params=equation.params | {"sharding": sharding}), values)


def _calls_the_host(equation: Equation) -> bool:
    """And does not communicate, which replicas that take turns could not."""
    inside = [x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body)]
    calls = any(x.primitive.name in _WITH_EFFECTS for x in inside)
    return calls and not any(map(jaxprs.axis_names, inside))


def _on_whole_arrays(equation: Equation, values: Values, _: Run) -> Values:
    """All devices of the replica get the operands, and only the first makes a call with effects."""
    names = jax.sharding.get_abstract_mesh().auto_axes
    is_ordered = equation.primitive.name == "io_callback" and equation.params["ordered"]
    if is_ordered and not _compat.ORDERS_CALLBACKS_IN_PARTLY_MANUAL_CODE:
        raise UsageError(
            f"JAX {jax.__version__} cannot order the callbacks of a replica that spans devices. "
            "Write io_callback(..., ordered=False), or upgrade JAX."
        )

    equation = equation.replace(params=jaxprs.meshless(equation.params)) if names else equation

    def call(*values: Any) -> Values:
        if equation.primitive.name not in _WITH_EFFECTS or not names:
            return jaxprs.bind(equation, values)
        results = lax.cond(
            lax.axis_index(names) == 0,
            lambda: jaxprs.bind(equation, values),
            lambda: [jnp.zeros(var.aval.shape, var.aval.dtype) for var in equation.outvars],
        )
        return collectives.broadcast(results, names)

    return on_whole(call, values)


def on_whole(function: Callable[..., Values], values: Values) -> Values:
    """Runs it on each device of a replica, where XLA has nothing to split."""
    if names := set(jax.sharding.get_abstract_mesh().auto_axes):
        specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
        function = jax.shard_map(function, **specs, axis_names=names, check_vma=False)
    return function(*values)


def in_float32(equation: Equation, values: Values, _: Run) -> Values:
    """XLA's CPU compiler aborts at a reduction of 16-bit floats beside automatic axes."""
    if not (_is_short_reduction(equation) and jax.sharding.get_abstract_mesh().auto_axes):
        return jaxprs.bind(equation, values)
    results = jaxprs.bind(equation, [jnp.asarray(x, jnp.float32) for x in values])
    return [x.astype(var.aval.dtype) for x, var in zip(results, equation.outvars, strict=True)]


def _is_short_reduction(equation: Equation) -> bool:
    is_reduction = equation.primitive.name in ("psum", "pmax", "pmin", "reduce_scatter")
    return is_reduction and all(x.aval.dtype in _SHORT for x in equation.invars)
