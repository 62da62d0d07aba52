"""Other ways to run the operations that `vmap`, or a partly manual `shard_map`, cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching
from jax.sharding import AbstractMesh, PartitionSpec

from fnpar import _compat, collectives
from fnpar._errors import UsageError
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Handler, Run, Values

_WITH_EFFECTS = ("io_callback", "debug_callback", "debug_print")
_ON_ONE_DEVICE = (*_WITH_EFFECTS, "pure_callback", "pallas_call")


def handler(equation: Equation, mesh: AbstractMesh) -> Handler | None:
    """How to run an equation of a step whose automatic axes are those of `mesh`."""
    name, found = equation.primitive.name, None
    is_split_twice = sum(mesh.shape[axis] > 1 for axis in mesh.auto_axes) > 1
    if mesh.auto_axes and name in _ON_ONE_DEVICE:
        found = _on_whole_arrays
    elif name.startswith(("gather", "scatter")) and is_split_twice:
        found = _on_independent_slices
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


def in_turns(inner: Handler) -> Handler:
    """A loop over the replicas on a device, if the operands differ between them."""

    def handle(equation: Equation, values: Values, run: Run) -> Values:
        def one(*values: Any) -> Values:
            return inner(equation, list(values), run)

        return jax.custom_batching.sequential_vmap(one)(*values)

    return handle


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

    def call(*values: Any) -> Values:
        if equation.primitive.name not in _WITH_EFFECTS or not names:
            return jaxprs.bind(equation, values)
        results = lax.cond(
            lax.axis_index(names) == 0,
            lambda: jaxprs.bind(equation, values),
            lambda: [jnp.zeros(var.aval.shape, var.aval.dtype) for var in equation.outvars],
        )
        return collectives.broadcast(results, names)

    return _manually(call, PartitionSpec(), PartitionSpec(), values)


def _on_independent_slices(equation: Equation, values: Values, _: Run) -> Values:
    """A gather or scatter, split along dimensions that it does not index.

    XLA may abort if it has to split one over two axes itself, beside a manual axis. This way no
    device needs another's part, and neither an embedding nor the logits are ever whole on one.
    """
    mesh, is_gather = jax.sharding.get_abstract_mesh(), equation.primitive.name == "gather"
    windows, collapsed, indexed, batched, batched_indices = equation.params["dimension_numbers"]
    # The third array is the gather's result or the scatter's updates.
    third = equation.outvars[0].aval if is_gather else values[2]
    shapes = [jnp.shape(values[0]), jnp.shape(values[1]), third.shape]
    others = [d for d in range(len(shapes[2])) if d not in windows]
    kept = [d for d in range(len(shapes[0])) if d not in (*collapsed, *batched)]
    free: list[tuple[Any, ...]] = [
        (a, b, others[b]) for a, b in sorted(zip(batched, batched_indices, strict=True))
    ]
    free += [
        (a, None, c)
        for a, c in zip(kept, windows, strict=True)
        if a not in indexed and shapes[0][a] == shapes[2][c]
    ]
    entries: list[list[tuple[str, ...]]] = [[()] * len(shape) for shape in shapes]
    for name in mesh.auto_axes:
        for dimensions in free:
            names = (*entries[0][dimensions[0]], name)
            if shapes[0][dimensions[0]] % math.prod(mesh.shape[x] for x in names) == 0:
                for entry, dimension in zip(entries, dimensions, strict=True):
                    if dimension is not None:
                        entry[dimension] = names
                break
    specs = tuple(PartitionSpec(*(names or None for names in entry)) for entry in entries)

    def call(*values: Any) -> Values:
        params = dict(equation.params)
        if is_gather:
            params["slice_sizes"] = tuple(map(min, params["slice_sizes"], values[0].shape))
        return jaxprs.bind(equation.replace(params=params), values)

    return _manually(call, specs[: len(values)], specs[2 if is_gather else 0], values)


def _manually(
    function: Callable[..., Values], inputs: Any, outputs: Any, values: Sequence[Any]
) -> Values:
    if names := set(jax.sharding.get_abstract_mesh().auto_axes):
        function = jax.shard_map(
            function, in_specs=inputs, out_specs=outputs, axis_names=names, check_vma=False
        )
    return function(*values)
