"""Passes the notes of a step's lookups on to its updates, and to the end of the step.

A note tells of a row number out of range, and that the table has been read. A lookup returns only
rows, and may be deep in a loss or a loop, so its note is taken from the traced program.
"""

from __future__ import annotations

import functools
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
    """This replica's note for each table."""
    return _strays_p.bind(tables=tuple((x.name, x.table) for x in tables))


def matter(jaxpr: Jaxpr) -> bool:
    return bool(_tables(jaxpr))


def run(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
    tables = _tables(jaxpr)

    def noting(before: jax.Array, body: Jaxpr, args: Sequence[Any]) -> Values:
        """The results, and then the notes. A `while` loop carries those as a last argument."""
        count = len(jaxprs.opened(body).invars)
        notes = args[count] if len(args) > count else before

        def add(more: jax.Array) -> None:
            nonlocal notes
            notes = sparse.highest(jnp.concatenate([notes[None], more.reshape(-1, *notes.shape)]))

        def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
            values, name = list(map(read, equation.invars)), equation.primitive.name
            if equation.primitive is _strays_p:
                return [jnp.stack([notes[tables.index(x)] for x in equation.params["tables"]])]
            if sparse.is_operation(equation):
                own = [x == _table_of(equation) for x in tables]
                if sparse.is_update(equation):
                    results = jaxprs.bind(equation, [notes[own.index(True)], *values[1:]])
                else:
                    results = jaxprs.bind(equation, values)
                note = values[0] if sparse.is_update(equation) else results[1]
                add(jnp.stack([note * is_own for is_own in own]))
                return results
            if not any(map(matter, jaxprs.bodies(equation))):
                return jaxprs.bind(equation, values)
            if name in ("shard_map", "custom_linear_solve"):
                raise UsageError(
                    f"A table cannot be used inside {name}, since all devices use it together. "
                    "Look the rows up before, and pass those in."
                )
            values += [notes] if name == "while" else []
            *results, inner = jaxprs.descend(equation, values, functools.partial(noting, notes))
            add(inner)
            return results

        results = jaxprs.evaluate(body, args[:count], apply)
        return [*results, notes]

    return noting(jnp.zeros((len(tables), 3), jnp.uint32), jaxpr, args)[:-1]


def _tables(jaxpr: Jaxpr) -> list[tuple[str, sparse.Table]]:
    found = []
    for equation in jaxprs.everywhere(jaxpr):
        if equation.primitive is _strays_p:
            found += equation.params["tables"]
        elif sparse.is_operation(equation):
            found.append(_table_of(equation))
    return list(dict.fromkeys(found))


def _table_of(equation: Equation) -> tuple[str, sparse.Table]:
    return equation.params["name"], equation.params["table"]
