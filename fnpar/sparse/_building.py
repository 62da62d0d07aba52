"""The first values of tables, of which each device makes only its own part."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar.sparse._addresses import MOST_ON_A_DEVICE
from fnpar.sparse._ids import Keys
from fnpar.sparse._pages import on_large_pages
from fnpar.sparse._state import TableState
from fnpar.sparse._storage import Counts, Stored, all_axes, spread
from fnpar.sparse._table import Table, first_values, geometry

_VALUES_AT_ONCE = 1 << 22


def checked(tables: Any, devices: int) -> dict[str, Table]:
    tables = {} if tables is None else tables
    if not isinstance(tables, Mapping) or not all(
        isinstance(name, str) and isinstance(table, Table) for name, table in tables.items()
    ):
        raise TypeError('tables must be a dict such as {"items": fnpar.sparse.Table(...)}.')
    for name, table in tables.items():
        if (rows := _rows_on_each(table, devices)) > MOST_ON_A_DEVICE:
            raise UsageError(
                f"The table {name!r} would have {rows:,} rows on each of {devices:,} devices, and "
                f"the limit is {MOST_ON_A_DEVICE:,}. Use more devices, or a smaller table."
            )
    return dict(tables)


def abstract(name: str, table: Table, devices: int) -> TableState:
    def whole(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((x.shape[0] * devices, *x.shape[1:]), x.dtype)

    stored = jax.tree.map(whole, jax.eval_shape(lambda: _blank(table, devices)))
    rest = jax.eval_shape(lambda: _without_rows(name, table, np.zeros(2, np.uint32)))
    return dataclasses.replace(rest, stored=stored)


def create(name: str, table: Table, mesh: Any, seed: np.ndarray) -> TableState:
    """`seed` is the state's."""
    digest = hashlib.sha256(f"{seed.tolist()} {name}".encode()).digest()
    seed = np.frombuffer(digest[:8], "<u4")
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, spread(mesh))
    state = jax.jit(functools.partial(_without_rows, name, table), out_shardings=whole)(seed)
    stored = _filled(state.table, mesh, state.seed, is_given=_is_given(table))
    if _is_given(table):
        shape = _rows_on_each(table, mesh.size) * mesh.size, table.width
        values = jax.make_array_from_callback(shape, split, functools.partial(_part, table, shape))
        stored = dataclasses.replace(stored, values=values)
    return dataclasses.replace(state, stored=on_large_pages(stored))


def _is_given(table: Table) -> bool:
    return bool(getattr(table.init, "shape", ()))


def _rows_on_each(table: Table, devices: int) -> int:
    return geometry(table).share(devices) * geometry(table).slots


def _without_rows(name: str, table: Table, seed: Any) -> TableState:
    is_keyed = geometry(table).is_keyed
    return TableState(
        stored=Stored(None),
        updates=jnp.int32(0),
        counts=Counts(*jnp.zeros(len(Counts._fields), jnp.int32)) if is_keyed else None,
        seed=jnp.array(seed),
        stray=None if is_keyed else jnp.zeros(3, jnp.uint32),
        name=name,
        table=dataclasses.replace(table, init=0.0) if _is_given(table) else table,
    )


def _blank(table: Table, devices: int) -> Stored:
    """One device's part."""
    shape, rows = geometry(table), _rows_on_each(table, devices)
    types = {"high": jnp.uint32, "low": jnp.uint32, "scores": jnp.float32, "seen": jnp.int32}
    slots = {name: jnp.zeros((shape.share(devices), shape.slots), x) for name, x in types.items()}
    values = jnp.zeros((rows, table.width), jnp.float32)
    return Stored(
        values, table.optimizer.init(rows, table.width), **slots if shape.is_keyed else {}
    )


@functools.partial(jax.jit, static_argnames=("table", "mesh", "is_given"))
def _filled(table: Table, mesh: Mesh, seed: jax.Array, *, is_given: bool) -> Stored:
    shape, rows = geometry(table), _rows_on_each(table, mesh.size)
    count = min(rows, max(1, _VALUES_AT_ONCE // table.width))

    def on_device(seed: jax.Array) -> Stored:
        stored = _blank(table, mesh.size)
        if shape.is_keyed or is_given:
            return dataclasses.replace(stored, values=None) if is_given else stored
        first = lax.axis_index(all_axes(mesh)) * shape.share(mesh.size)

        def fill(i: jax.Array, values: jax.Array) -> jax.Array:
            start = jnp.minimum(i * count, rows - count)
            block, slot = divmod(start + jnp.arange(count), shape.slots)
            places = Keys((first + block).astype(jnp.uint32), slot.astype(jnp.uint32))
            return lax.dynamic_update_slice_in_dim(
                values, first_values(table, seed, places), start, 0
            )

        values = lax.fori_loop(0, -(-rows // count), fill, stored.values)
        return dataclasses.replace(stored, values=values)

    specs: Any = {"in_specs": PartitionSpec(), "out_specs": spread(mesh)}
    return jax.shard_map(on_device, mesh=mesh, **specs, check_vma=False)(seed)


def _part(table: Table, shape: tuple[int, int], index: Any) -> np.ndarray:
    rows = geometry(table).rows_at(np.arange(*index[0].indices(shape[0])))
    return np.asarray(np.asarray(table.init)[np.minimum(rows, table.size - 1)], np.float32)
