"""Splits gathers and scatters over a replica's devices.

Beside a manual axis, XLA may abort if it has to split one in two ways itself. So each gets a
`shard_map` with the layout that is usual for an embedding or for logits: the examples over the
batch's axis, and the indexed dimension over the others if that sends less.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Run, Values

SMALLEST_SPLIT = 1024
"""Below so many values, splitting saves less than it costs."""

Dimensions = tuple[int | None, int | None, int | None]
"""One dimension in the operand, the indices, and the gather's result or the scatter's updates."""


def is_at_risk(equation: Equation, mesh: AbstractMesh) -> bool:
    return equation.primitive.name.startswith(("gather", "scatter")) and _has_room(mesh)


def would_be_at_risk(equation: Equation, mesh: AbstractMesh) -> bool:
    """Under `vmap`, which makes a gather or a scatter of a slice at a replica's own index."""
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(equation.primitive.name)
    return bool(first and jaxprs.variables(equation.invars[first:])) and _has_room(mesh)


def _has_room(mesh: AbstractMesh) -> bool:
    """To be split in two ways."""
    return math.prod(mesh.shape[name] for name in mesh.auto_axes) > 3


@dataclasses.dataclass(frozen=True)
class Split:
    """A handler for `jaxprs.rewriter`."""

    batch_axis: str | None

    def __call__(self, equation: Equation, values: Values, _: Run) -> Values:
        mesh, is_gather = jax.sharding.get_abstract_mesh(), equation.primitive.name == "gather"
        if not mesh.auto_axes:
            return jaxprs.bind(equation, values)
        shapes = [var.aval.shape for var in (*equation.invars, *equation.outvars)[:3]]
        chosen: dict[Dimensions, tuple[str, ...]] = {}
        axes = mesh.auto_axes if max(map(math.prod, shapes)) >= SMALLEST_SPLIT else ()
        for name in sorted(axes, key=lambda name: name != self.batch_axis):
            for option in _options(equation, shapes, is_batch=name == self.batch_axis):
                names = (*chosen.get(option, ()), name)
                length = next(x[i] for x, i in zip(shapes, option, strict=True) if i is not None)
                if length % math.prod(mesh.shape[x] for x in names) == 0:
                    chosen[option] = names
                    break
        specs = []
        for i, shape in enumerate(shapes):
            by_dimension = {option[i]: names for option, names in chosen.items()}
            specs.append(PartitionSpec(*map(by_dimension.get, range(len(shape)))))
        rows = next((names for option, names in chosen.items() if option[1:] == (None, None)), ())
        examples = tuple(x for option, names in chosen.items() if option[0] is None for x in names)

        def on_device(*values: Any) -> Values:
            if is_gather:
                return [_gather(equation, values[0], values[1], rows)]
            return [_scatter(equation, values[0], values[1], values[2], rows, examples)]

        return jax.shard_map(
            on_device,
            in_specs=tuple(specs[: len(values)]),
            out_specs=specs[2 if is_gather else 0],
            axis_names=set(mesh.auto_axes),
            check_vma=False,
        )(*values)


def _options(equation: Equation, shapes: list[Any], *, is_batch: bool) -> list[Dimensions]:
    """The dimensions that an axis could split, best first."""
    windows, collapsed, indexed, batched, batched_indices = equation.params["dimension_numbers"]
    others = [d for d in range(len(shapes[2])) if d not in windows]
    kept = [d for d in range(len(shapes[0])) if d not in (*collapsed, *batched)]
    free: list[Dimensions] = [
        (a, b, others[b]) for a, b in sorted(zip(batched, batched_indices, strict=True))
    ]
    widths: list[Dimensions] = [
        (a, None, c)
        for a, c in zip(kept, windows, strict=True)
        if a not in indexed and shapes[0][a] == shapes[2][c]
    ]
    is_linear = equation.primitive.name in ("gather", "scatter-add", "scatter_add")
    if not (is_linear and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)):
        return free + widths
    if is_batch:
        return free + [(None, b, c) for b, c in enumerate(others) if b not in batched_indices]
    is_lookup = len(indexed) == 1 and indexed[0] in collapsed
    rows: list[Dimensions] = [(indexed[0], None, None)] if is_lookup else []
    has_few = math.prod(shapes[2]) < math.prod(shapes[0])
    return rows + free + widths if has_few else free + widths + rows


def _own(params: dict[str, Any], operand: Any, indices: Any, rows: Any) -> tuple[Any, Any]:
    """The indices into this device's rows, and which of them were in the whole operand's range."""
    _, _, (indexed,), _, _ = params["dimension_numbers"]
    length = operand.shape[indexed]
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    clipped = jnp.clip(indices, 0, length * lax.axis_size(rows) - 1)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        indices = clipped
    params |= {"mode": lax.GatherScatterMode.FILL_OR_DROP, "unique_indices": False}
    return indices - length * lax.axis_index(rows), (indices == clipped)[..., 0]


def _gather(equation: Equation, operand: Any, indices: Any, rows: Any) -> Any:
    params = jaxprs.meshless(equation.params)
    params["slice_sizes"] = tuple(map(min, params["slice_sizes"], operand.shape))
    if not rows:
        return jaxprs.bind(equation.replace(params=params), [operand, indices])[0]
    indices, is_inside = _own(params, operand, indices, rows)
    (own,) = jaxprs.bind(equation.replace(params=params | {"fill_value": 0}), [operand, indices])
    is_inside = jnp.expand_dims(is_inside, params["dimension_numbers"].offset_dims)
    return jnp.where(is_inside, lax.psum(own, rows), params["fill_value"] or 0)


def _scatter(
    equation: Equation, operand: Any, indices: Any, updates: Any, rows: Any, examples: Any
) -> Any:
    params = jaxprs.meshless(equation.params)
    if rows:
        indices, _ = _own(params, operand, indices, rows)
    start = jnp.zeros_like(operand) if examples else operand
    (result,) = jaxprs.bind(equation.replace(params=params), [start, indices, updates])
    return operand + lax.psum(result, examples) if examples else result
