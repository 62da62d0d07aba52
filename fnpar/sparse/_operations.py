"""A lookup and an update as operations of a traced step, and how a device carries them out.

A step is traced for one replica, but a table belongs to devices. So the trace only records these
two, and `carry_out` later pools the ids of a device's replicas for one exchange over the mesh.
Their operands are the note of a stray id, the arrays with an entry for each id, and the table.

A lookup hands its note on once it has read the table, and an update waits for the note that it is
given. So the notes also tell XLA that it may overwrite the table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from fnpar._compat import in_order
from fnpar._errors import UsageError
from fnpar._trees import flatten
from fnpar.sparse._addresses import NOWHERE, Address
from fnpar.sparse._exchange import Exchange
from fnpar.sparse._storage import Counts, Stored, all_axes
from fnpar.sparse._strays import highest
from fnpar.sparse._table import Table, geometry
from fnpar.sparse._writing import Moment, shuffled, write

_lookup_p, _update_p = Primitive("fnpar_lookup"), Primitive("fnpar_update_rows")
_lookup_p.multiple_results = _update_p.multiple_results = True


def lookup(name: str, table: Table, stored: Stored, address: Address, note: jax.Array) -> jax.Array:
    leaves, structure = flatten((address, stored.for_reading()))
    return _lookup_p.bind(note, *leaves, name=name, table=table, structure=structure)[0]


def update(
    name: str,
    table: Table,
    stored: Stored,
    moment: Moment,
    address: Address,
    terms: jax.Array,
    note: jax.Array,
) -> tuple[Stored, Counts]:
    leaves, structure = flatten(((address, terms), (stored, moment)))
    *new, counts = _update_p.bind(note, *leaves, name=name, table=table, structure=structure)
    return flatten(stored)[1].unflatten(new), Counts(*counts)


def is_operation(equation: Any) -> bool:
    return equation.primitive in (_lookup_p, _update_p)


def is_update(equation: Any) -> bool:
    return equation.primitive is _update_p


def carry_out(equation: Any, values: Sequence[Any], *_: Any) -> list[jax.Array]:
    """Inside a step's `shard_map` over "data", and its `vmap` over the replicas of a device."""
    is_lookup, table = equation.primitive is _lookup_p, equation.params["table"]
    function = functools.partial(_fetch if is_lookup else _push, table)

    @jax.custom_batching.custom_vmap
    def operation(own: Any, held: Any) -> Any:
        return function(*own, held)

    @operation.def_vmap
    def pooled(size: int, batched: Any, own: Any, held: Any) -> Any:
        _require_unmapped(any(jax.tree.leaves(batched[1])))
        own = jax.tree.map(lambda x, has: _pooled(x, 0 if has else None, size), own, batched[0])
        results = function(*own, held)
        if is_lookup:
            results = tuple(x.reshape(size, len(x) // size, *x.shape[1:]) for x in results)
        return results, jax.tree.map(lambda _: is_lookup, results)

    each, held = equation.params["structure"].unflatten(values[1:])
    with jax.named_scope("fnpar/lookup" if is_lookup else "fnpar/update_rows"):
        return jax.tree.leaves(operation((values[0], each), held))


@functools.partial(jax.jit, static_argnums=0)
def _fetch(table: Table, note: jax.Array, address: Address, stored: Stored) -> tuple[Any, Any]:
    def fetch(exchange: Exchange, address: Address, stored: Stored) -> tuple[jax.Array, None]:
        return exchange.fetch(stored, address), None

    return in_order(_on_each_device(fetch, table, address, stored)[0][: len(address[0])], note)


@functools.partial(jax.jit, static_argnums=0)
def _push(table: Table, note: jax.Array, own: Any, held: tuple[Stored, Moment]) -> tuple[Any, Any]:
    def push(exchange: Exchange, own: Any, stored: Stored, moment: Moment) -> Any:
        step = functools.partial(write, table, moment, exchange.device)
        return exchange.push(stored, shuffled(table, own[0], moment), own[1], step)

    (first, *rest), terms = own
    first = jnp.where(note[0] > 1, NOWHERE, first)  # It never is, but XLA must wait to know.
    return _on_each_device(push, table, ((first, *rest), terms), *held)


def _on_each_device(
    function: Callable[..., Any], table: Table, own: Any, stored: Stored, *shared: Any
) -> Any:
    """Where a replica spans devices, each takes some of its ids. The first result is split too."""
    mesh = jax.sharding.get_abstract_mesh()
    function = functools.partial(function, Exchange(geometry(table), all_axes(mesh)))
    others = tuple(name for name in all_axes(mesh) if name in mesh.auto_axes)
    ways, count = math.prod(mesh.shape[name] for name in others), len(jax.tree.leaves(own)[0])

    def padded(x: jax.Array) -> jax.Array:
        widths = [(0, -count % ways if count else ways), *[(0, 0)] * (x.ndim - 1)]
        return jnp.pad(x, widths, constant_values=NOWHERE if x.dtype == jnp.uint32 else 0)

    if others:
        split, whole = PartitionSpec(others), PartitionSpec()
        function = jax.shard_map(
            function,
            in_specs=(split, split, *[whole] * len(shared)),
            out_specs=(split, whole),
            axis_names=set(others),
            check_vma=False,
        )
    return function(jax.tree.map(padded, own), stored, *shared)


def _pooled(x: jax.Array, axis: int | None, size: int) -> jax.Array:
    x = jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
    return jax.lax.collapse(x, 0, 2)


def _require_unmapped(is_mapped: bool) -> None:
    if is_mapped:
        raise UsageError(
            "All replicas use a table together, so a lookup or an update cannot be in a branch "
            "that only some take, or in a vmap over tables. Do it in any case, and mask the ids "
            "with fnpar.sparse.bags(ids, mask=...)."
        )


@_lookup_p.def_abstract_eval
def _looked_up(note: Any, first: Any, *rest: Any, table: Table, **params: Any) -> list[Any]:
    return [jax.core.ShapedArray((*first.shape, table.width), jnp.float32), note]


@_update_p.def_abstract_eval
def _updated(_: Any, *operands: Any, structure: Any, **params: Any) -> list[Any]:
    stored = structure.unflatten(operands)[1][0]
    return [*jax.tree.leaves(stored), jax.core.ShapedArray((len(Counts._fields),), jnp.int32)]


def _mapped_lookup(axis: Any, values: Any, dims: Any, **params: Any) -> Any:
    """Under a `vmap` of the user's own."""
    if all(dim is None for dim in dims):
        return _lookup_p.bind(*values, **params), [None, None]
    end = 1 + params["structure"].children()[0].num_leaves
    _require_unmapped(any(dim is not None for dim in dims[end:]))
    pairs = zip(values[:end], dims[:end], strict=True)
    notes, *address = (_pooled(x, dim, axis.size) for x, dim in pairs)
    rows, note = _lookup_p.bind(highest(notes.reshape(-1, 3)), *address, *values[end:], **params)
    return [rows.reshape(axis.size, len(rows) // axis.size, rows.shape[1]), note], [0, None]


def _refuse_derivative(*_: Any, name: str, **params: Any) -> Any:
    raise UsageError(
        f"The gradient with respect to the table {name!r} would be as large as all of it. Call "
        "lookup first, and differentiate with respect to the rows that it returns."
    )


batching.fancy_primitive_batchers[_lookup_p] = _mapped_lookup
ad.primitive_jvps[_lookup_p] = ad.primitive_jvps[_update_p] = _refuse_derivative
