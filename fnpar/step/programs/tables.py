"""Brings to the end of a step the row numbers that its lookups and updates found out of range.

A lookup returns only rows, and may be deep in a loss or a loop, so its note is taken from the
traced program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from fnpar import sparse
from fnpar._errors import UsageError
from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values

_strays_p = Primitive("fnpar_strays")
_strays_p.def_abstract_eval(lambda tables: jax.core.ShapedArray((len(tables), 3), jnp.uint32))


def strays_so_far(tables: Sequence[sparse.TableState]) -> jax.Array:
    """This replica's note for each table. It must be called in the traced function itself."""
    return _strays_p.bind(tables=tuple((x.name, x.table) for x in tables))


def asks_for_strays(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive is _strays_p for equation in jaxprs.opened(jaxpr).eqns)


def run(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
    (tables,) = (x.params["tables"] for x in jaxprs.opened(jaxpr).eqns if x.primitive is _strays_p)

    def noting(body: Jaxpr, args: Sequence[Any]) -> Values:
        """The results, and then the notes. A `while` loop carries those as a last argument."""
        count = len(jaxprs.opened(body).invars)
        notes = [jnp.zeros((1, len(tables), 3), jnp.uint32), *args[count:]]

        def merged() -> jax.Array:
            return sparse.highest(jnp.concatenate([x.reshape(-1, len(tables), 3) for x in notes]))

        def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
            values, name = list(map(read, equation.invars)), equation.primitive.name
            if equation.primitive is _strays_p:
                return [merged()]
            if sparse.is_operation(equation):
                table, note = sparse.stray_of(equation, values)
                notes.append(jnp.stack([note * (table == x) for x in tables]))
            elif _uses_a_table(equation):
                if name in ("shard_map", "custom_linear_solve"):
                    raise UsageError(
                        f"A table cannot be used inside {name}, since all devices use it "
                        "together. Look the rows up before, and pass those in."
                    )
                carried = [merged()] if name == "while" else []
                *results, inner = jaxprs.descend(equation, values + carried, noting)
                notes.append(inner)
                return results
            return jaxprs.bind(equation, values)

        return [*jaxprs.evaluate(body, args[:count], apply), merged()]

    return noting(jaxpr, args)[:-1]


def _uses_a_table(equation: Equation) -> bool:
    inside = (x for body in jaxprs.bodies(equation) for x in jaxprs.everywhere(body))
    return any(map(sparse.is_operation, inside))
