"""Finding rows among those of one device, and indexing its arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar.sparse._addresses import NOWHERE, Address, Geometry
from fnpar.sparse._storage import Stored


def read(geometry: Geometry, stored: Stored, device: Any, address: Address) -> jax.Array:
    """The rows at these addresses, or zeros. `stored` is the part of the device of that number."""
    return take(stored.values, locate(geometry, stored, device, address))


def locate(geometry: Geometry, stored: Stored, device: Any, address: Address) -> jax.Array:
    """Each address's index in `stored.values`; or its length, where a scatter drops it."""
    length, slots = len(stored.values), geometry.slots
    first, is_here = local(geometry, stored, device, address)
    if not geometry.is_wide:
        return jnp.where(is_here, first, length)
    if geometry.is_keyed:
        pairs = zip((stored.high, stored.low), address[1:], strict=True)
        high, low = (take(words, first) == word[:, None] for words, word in pairs)
        slot = jnp.where(high & low, jnp.arange(slots, dtype=jnp.int32), slots).min(1)
        # A free slot holds the key 0, but comes after all that are taken.
        is_here &= stored.scores.at[first, slot].get(mode="fill", fill_value=0) > 0
    else:
        slot = address[1].astype(jnp.int32)
    return jnp.where(is_here, first * slots + slot, length)


def local(
    geometry: Geometry, stored: Stored, device: Any, address: Address
) -> tuple[jax.Array, jax.Array]:
    """The first word of each address as counted on this device, and whether it is there at all."""
    span = np.uint32(len(stored.values) // geometry.slots * geometry.stride)
    first = address[0] - jnp.asarray(device, jnp.uint32) * span
    is_here = (address[0] != NOWHERE) & (first < span)
    return jnp.where(is_here, first, span).astype(jnp.int32), is_here


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(
    array: jax.Array, at: tuple[jax.Array, ...], values: Any, *, add: bool = False
) -> jax.Array:
    """At distinct places. Those past the end are dropped, and made distinct too, for GPUs."""
    first = jnp.where(at[0] < len(array), at[0], -1 - jnp.arange(len(at[0]), dtype=jnp.int32))
    places = array.at[first, *at[1:]]
    options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
    return places.add(values, **options) if add else places.set(values, **options)
