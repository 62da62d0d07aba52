"""Carries a batch's ids and gradients to the devices that hold their rows, and the rows back.

Each device sends each of its ids once. An all-to-all has a fixed size, which is chosen to suffice
for ids that spread evenly over the devices. If they do not, it is repeated until all have gone.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar.sparse._addresses import NOWHERE, Address, Geometry
from fnpar.sparse._reading import read, take
from fnpar.sparse._storage import Counts, Stored
from fnpar.sparse._strays import largest

Write = Callable[[Stored, Address, jax.Array, Any, Any], tuple[Stored, jax.Array]]
"""The last five arguments of `_writing.write`, and its results."""


@dataclasses.dataclass(frozen=True)
class Exchange:
    """On one device, inside a `shard_map` over all `axes`."""

    geometry: Geometry
    axes: tuple[str, ...]

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axes)

    @property
    def device(self) -> Any:
        return lax.axis_index(self.axes) if self.devices > 1 else 0

    def fetch(self, stored: Stored, address: Address) -> jax.Array:
        """The row at each address."""
        if self.devices == 1:
            return read(self.geometry, stored, 0, address)
        count, width = len(address[0]), stored.values.shape[1]
        unique, inverse = _distinct(address)
        edges, room = self._edges(unique), self._room(count)
        span = self.geometry.share(self.devices) * self.geometry.stride
        owner = jnp.minimum(address[0] // np.uint32(span), self.devices - 1).astype(jnp.int32)
        place = jnp.where(address[0] == NOWHERE, -1, inverse - edges[owner])

        def turn(carry: Any) -> Any:
            done, rows, _ = carry
            asked = self._swapped(_parcels(unique, edges[:-1] + done, edges[1:], room))
            found = read(self.geometry, stored, self.device, tuple(x.ravel() for x in asked))
            answers = self._all_to_all(found.reshape(self.devices, room, width))
            is_due = (done <= place) & (place < done + room)
            got = take(answers.reshape(-1, width), owner * room + place - done)
            more = lax.pmax(jnp.diff(edges).max(), self.axes) > done + room
            return done + room, jnp.where(is_due[:, None], got, rows), more

        start = jnp.int32(0), jnp.zeros((count, width), jnp.float32), jnp.bool_(True)
        return _repeated(turn, start, once=room == count)[1]

    def push(
        self, stored: Stored, address: Address, terms: jax.Array, write: Write
    ) -> tuple[Stored, jax.Array]:
        """Has `write` step each row by the sum of all devices' `terms`, and adds up its counts.

        All terms of a row must arrive in one turn. So in each, a device takes only the addresses
        below the first that some sender had no room for, and the others are sent again. If keys
        take several turns they go round twice, and all known ones are seen before any is evicted.
        """
        unique, totals = _summed(address, terms)
        if self.devices == 1:
            return write(stored, unique, totals, True, True)
        edges, room = self._edges(unique), self._room(len(terms))

        def turn(carry: Any) -> Any:
            stored, counts, starts, is_first, is_again, _ = carry
            sent = _parcels(unique, starts, edges[1:], room + 1)
            arrived = self._swapped(sent)
            theirs = self._all_to_all(take(totals, starts[:, None] + jnp.arange(room)))
            limit = [~x for x in largest([~x[:, room] for x in arrived])]
            limits = lax.all_gather(jnp.stack(limit), self.axes)
            is_last = (limits[:, 0] == NOWHERE).all()
            is_taken = _is_before([x[:, :room] for x in arrived], limit)
            taken = tuple(jnp.where(is_taken, x[:, :room], NOWHERE).ravel() for x in arrived)
            admits = is_again | (is_first & is_last)
            own = _summed(taken, theirs.reshape(-1, theirs.shape[-1]))
            stored, more = write(stored, *own, ~is_again, admits)
            gone = _is_before(sent, limits.T[..., None]).sum(1, dtype=jnp.int32)
            starts = jnp.where(is_last, edges[:-1], starts + gone)
            goes_on = ~is_last | (~admits & self.geometry.is_keyed)
            return stored, counts + more, starts, jnp.bool_(False), is_again | is_last, goes_on

        none, (no, yes) = jnp.zeros(len(Counts._fields), jnp.int32), jnp.array([False, True])
        start = stored, none, edges[:-1], yes, no, yes
        stored, counts, *_ = _repeated(turn, start, once=room == len(terms))
        return stored, lax.psum(counts, self.axes) if self.geometry.is_keyed else counts

    def _room(self, count: int) -> int:
        """For so many ids: the share of one device, and six standard deviations."""
        mean = count * self.geometry.share(self.devices) / self.geometry.blocks
        return min(count, math.ceil(mean + 6 * math.sqrt(mean)) + 2)

    def _edges(self, unique: Address) -> jax.Array:
        """Where each device's addresses begin among sorted ones, and where the last one's end."""
        shape = self.geometry
        blocks = np.minimum(np.arange(self.devices + 1) * shape.share(self.devices), shape.blocks)
        method = "compare_all" if self.devices <= 32 else "scan_unrolled"
        firsts = (blocks * shape.stride).astype(np.uint32)
        return jnp.searchsorted(unique[0], firsts, method=method).astype(jnp.int32)

    def _swapped(self, parcels: Address) -> Address:
        return tuple(jnp.unstack(self._all_to_all(jnp.stack(parcels, 1)), axis=1))

    def _all_to_all(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.axes, 0, 0)


def _distinct(address: Address) -> tuple[Address, jax.Array]:
    """Each address once, sorted and padded; and the place of each original among those."""
    count = len(address[0])
    numbers = jnp.arange(count, dtype=jnp.int32)
    *words, order = lax.sort((*address, numbers), num_keys=len(address), is_stable=False)
    differs = functools.reduce(jnp.logical_or, (x[1:] != x[:-1] for x in words))
    places = jnp.pad(jnp.cumsum(differs, dtype=jnp.int32), (1, 0))
    unique = (jnp.full(count, NOWHERE).at[places].set(x, indices_are_sorted=True) for x in words)
    return tuple(unique), jnp.zeros_like(numbers).at[order].set(places, unique_indices=True)


def _summed(address: Address, terms: jax.Array) -> tuple[Address, jax.Array]:
    unique, inverse = _distinct(address)
    # Padding is dropped, since its terms would all queue for one row on a GPU.
    inverse = jnp.where(address[0] == NOWHERE, len(terms), inverse)
    return unique, jax.ops.segment_sum(terms, inverse, len(terms))


def _parcels(unique: Address, starts: jax.Array, ends: jax.Array, room: int) -> Address:
    """For each device, `room` of its addresses from its start on, or padding."""
    places = starts[:, None] + jnp.arange(room, dtype=jnp.int32)
    return tuple(jnp.where(places < ends[:, None], take(x, places), NOWHERE) for x in unique)


def _is_before(address: Any, limit: Any) -> jax.Array:
    result: Any = False
    for word, bound in reversed(list(zip(address, limit, strict=True))):
        result = (word < bound) | ((word == bound) & result)
    return result


def _repeated(turn: Callable[[Any], Any], start: Any, *, once: bool) -> Any:
    """For as long as the last value that is carried holds."""
    return turn(start) if once else lax.while_loop(lambda carry: carry[-1], turn, start)
