"""The update of one device's rows. It gathers and scatters, and never passes over a whole array."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnpar._compat import in_order
from fnpar.sparse import _admission as admission
from fnpar.sparse._addresses import NOWHERE, Address, mix
from fnpar.sparse._ids import Keys
from fnpar.sparse._reading import locate, put, take
from fnpar.sparse._storage import Counts, Stored
from fnpar.sparse._table import Table, first_values, geometry


class Moment(NamedTuple):
    """What an update needs beside its rows. All devices have the same."""

    rate: jax.Array
    number: jax.Array
    """Of this update, from 1."""
    seed: jax.Array

    @property
    def salt(self) -> jax.Array:
        return mix(mix(self.number.astype(jnp.uint32) + self.seed[0]) ^ self.seed[1])


def shuffled(table: Table, address: Address, moment: Moment) -> Address:
    """Addresses in which a block's keys sort in another order at each update; or the keys again.

    Where too many ask for a slot, the same ones would otherwise always come first.
    """
    if not geometry(table).is_keyed:
        return address
    block, *words = address
    return block, *(jnp.where(block == NOWHERE, NOWHERE, x ^ moment.salt) for x in words)


def write(
    table: Table,
    moment: Moment,
    device: Any,
    stored: Stored,
    address: Address,
    totals: jax.Array,
    known: Any,
    unknown: Any,
) -> tuple[Stored, jax.Array]:
    """Steps the rows at distinct, sorted addresses, and gives `Counts` as an array.

    A key's `totals` end with how often it occurred, and with what it adds to its score. `known` and
    `unknown` say whether to attend to the keys that have a row, and to those that have none.
    """
    shape, length = geometry(table), len(stored.values)
    address = shuffled(table, address, moment)
    index = locate(shape, stored, device, address)
    if not shape.is_keyed:
        return _stepped(table, moment, stored, index, totals), jnp.zeros(len(Counts._fields), "i4")

    grads, occurrences, gains = totals[:, :-2], totals[:, -2].astype(jnp.int32), totals[:, -1]
    index, address = in_order(index, address)
    is_found = index < length
    is_missing = (address[0] != NOWHERE) & ~is_found
    index = jnp.where(known, index, length)
    stored = admission.rescored(table, stored, index, gains, moment.number)
    asking = jnp.where(is_missing & unknown, gains, 0)
    stored, fresh, evictions = admission.admitted(
        table, stored, device, address, asking, moment.number, moment.salt
    )
    is_new = fresh < length
    first = first_values(table, moment.seed, Keys(*address[1:]))
    stored = _stepped(table, moment, stored, jnp.minimum(index, fresh), grads, (is_new, first))
    met = (jnp.where(known & x, occurrences, 0) for x in (is_found, is_missing))
    return stored, jnp.stack([*(x.sum(dtype=jnp.int32) for x in (*met, is_new)), evictions])


def _stepped(
    table: Table,
    moment: Moment,
    stored: Stored,
    index: jax.Array,
    grads: jax.Array,
    newcomers: tuple[jax.Array, jax.Array] | None = None,
) -> Stored:
    values = stored.values
    state, index = in_order(jax.tree.map(lambda x: take(x, index), stored.optimizer), index)
    if newcomers:
        is_new, first = newcomers
        values = put(values, (jnp.where(is_new, index, len(values)),), first)
        state = jax.tree.map(
            lambda new, old: jnp.where(jnp.expand_dims(is_new, range(1, old.ndim)), new, old),
            table.optimizer.init(len(index), table.width),
            state,
        )
    direction, state = table.optimizer.direction(grads, state)
    return dataclasses.replace(
        stored,
        values=put(values, (index,), -moment.rate * direction, add=True),
        optimizer=jax.tree.map(lambda x, rows: put(x, (index,), rows), stored.optimizer, state),
    )
