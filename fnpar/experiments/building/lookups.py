"""How large a model's integer inputs may be, by the embeddings in which it looks them up.

JAX answers an index beyond a table with NaN or with the last row, and never with an error. So the
inputs are followed through the traced model. One that the model computes with before it looks it
up, as when it hashes or clips it, has no limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.lax import GatherScatterMode

from fnpar._trees import PyTree, flatten

_KEEPING_ORDER = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
_KEEPING_ORDER |= {"reshard", "sharding_constraint"}
_PICKING = {"slice", "split", "transpose", "unstack"}
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}


class _Inputs(NamedTuple):
    """An array of inputs, each given by its place in an example."""

    places: np.ndarray
    shifted: bool = False  # Something was added, as it is to a negative index.


def input_limits(forward: Callable[..., Any], variables: Sequence[PyTree], inputs: PyTree) -> Any:
    """For each place in a flattened example, the rows of the smallest table that it indexes.

    Each array of `inputs` gets a list, in which a single item stands for all places.
    """
    arrays, structure = flatten(inputs)
    sizes = [math.prod(x.shape[1:]) if np.issubdtype(x.dtype, np.integer) else 0 for x in arrays]
    limits, edges = np.full(sum(sizes), np.inf), np.cumsum(sizes)[:-1]
    if limits.size:
        program = jax.make_jaxpr(forward)(*variables, inputs).jaxpr
        places = np.split(np.arange(limits.size, dtype=np.int32), edges)
        pairs = zip(places, arrays, strict=True)
        known = [_Inputs(np.resize(own, x.shape)) if own.size else None for own, x in pairs]
        _follow(program, [*[None] * (len(program.invars) - len(known)), *known], limits)
    return structure.unflatten(
        [None if x == np.inf else int(x) for x in own[: None if len(set(own)) > 1 else 1]] or [None]
        for own in np.split(limits, edges)
    )


def _follow(
    program: core.Jaxpr, arguments: Sequence[_Inputs | None], limits: np.ndarray
) -> list[_Inputs | None]:
    """Which of the program's results are inputs. On the way it lowers `limits`."""
    known = dict(zip(program.invars, arguments, strict=True))

    def read(variables: Sequence[Any]) -> list[_Inputs | None]:
        return [known.get(x) if isinstance(x, core.Var) else None for x in variables]

    for equation in program.eqns:
        if any(operands := read(equation.invars)):
            known.update(zip(equation.outvars, _results(equation, operands, limits), strict=False))
    return read(program.outvars)


def _results(
    equation: Any, operands: list[_Inputs | None], limits: np.ndarray
) -> Iterator[_Inputs | None]:
    name, options, first = equation.primitive.name, equation.params, operands[0]
    if name in _CALLS:
        yield from _follow(next(core.jaxprs_in_params(options)), operands, limits)
    elif name == "gather":
        axes, indices = options["dimension_numbers"].start_index_map, operands[1]
        if indices and not indices.shifted and len(axes) == 1 and not _expects_any(options):
            np.minimum.at(limits, indices.places.ravel(), equation.invars[0].aval.shape[axes[0]])
    elif name == "select_n" and operands[-1] and operands[-1].shifted:
        yield operands[1]
    elif first and name == "add":
        yield first._replace(shifted=True)
    elif first and name in _KEEPING_ORDER and first.places.size == equation.outvars[0].aval.size:
        yield first._replace(places=first.places.reshape(equation.outvars[0].aval.shape))
    elif first and name in _PICKING:
        for places in jax.tree.leaves(equation.primitive.bind(first.places, **options)):
            yield first._replace(places=np.asarray(places))


def _expects_any(options: dict[str, Any]) -> bool:
    """Whether the model has said what an index beyond the table gives."""
    fill = options["fill_value"]
    return options["mode"] == GatherScatterMode.CLIP or (fill is not None and not np.isnan(fill))
