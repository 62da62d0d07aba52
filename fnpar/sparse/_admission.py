"""Which keys have a row: scores, admission and eviction, among the keys of one device.

Keys come in the order of their addresses, each once. The result is that of a loop over them, so it
is the same if they come in several calls, provided that `rescored` has seen all before `admitted`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar._compat import in_order
from fnpar.sparse._addresses import Address, mix
from fnpar.sparse._reading import local, put, take
from fnpar.sparse._storage import Stored
from fnpar.sparse._table import Table, geometry, uniform

_LEAST_SCORE = np.float32(1e-30)  # 0 marks a free slot.


def rescored(
    table: Table, stored: Stored, index: jax.Array, gains: jax.Array, now: jax.Array
) -> Stored:
    """With `gains` added to the scores of the rows at `index`."""
    at = divmod(index, geometry(table).slots)
    scores, seen = (x.at[at].get(mode="fill", fill_value=0) for x in (stored.scores, stored.seen))
    scores = jnp.maximum(scores * jnp.exp2(-_halvings(table, seen, now)) + gains, _LEAST_SCORE)
    scores, at = in_order(scores, at)
    return _written(stored, at, scores=scores, seen=now)


def admitted(
    table: Table,
    stored: Stored,
    device: jax.Array,
    address: Address,
    gains: jax.Array,
    now: jax.Array,
    salt: jax.Array,
) -> tuple[Stored, jax.Array, jax.Array]:
    """Gives slots to unknown keys, of which those without `gains` do not ask for one.

    Returns:
        The new arrays, each key's index as from `locate`, and the number of evictions.
    """
    shape = geometry(table)
    block, is_here = local(shape, stored, device, address)
    luck = uniform(mix(mix(mix(address[2] ^ salt) + address[1]) ^ salt))
    asks = is_here & (luck * np.float32(table.admit_after) < gains)
    block = jnp.where(asks, block, len(stored.scores))  # The others' blocks need not be read.
    score = jnp.maximum(gains, np.float32(table.admit_after))

    # As logarithms, so that a score of long ago does not vanish. A free slot's is minus infinity.
    seen = take(stored.seen, block)
    rivals = jnp.log2(take(stored.scores, block)) - _halvings(table, seen, now)
    whole, extra = divmod(table.size, shape.blocks)
    exists = jnp.arange(shape.slots) < (whole + (address[0] < extra))[:, None]
    rivals = jnp.where(exists & (seen != now), rivals, jnp.inf)

    slot, evictions = _contest(block, asks, jnp.log2(score), rivals)
    at = jnp.where(slot < shape.slots, block, len(stored.scores)), slot
    stored = _written(stored, at, high=address[1], low=address[2], scores=score, seen=now)
    index = jnp.where(slot < shape.slots, block * shape.slots + slot, len(stored.values))
    return stored, index, evictions


def _contest(
    block: jax.Array, asks: jax.Array, score: jax.Array, rivals: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The slot that each key wins, or else the number of slots; and how many were not free.

    Each turn gives away the weakest slot of every block, to the first key that is strong enough.
    So there are as many turns as one block admits keys: a few, and never more than its slots.
    """
    slots = rivals.shape[1]
    numbers = jnp.arange(slots, dtype=jnp.int32)

    def turn(carry: Any) -> Any:
        asks, rivals, won, evictions = carry
        weakest = rivals.min(1)
        slot = jnp.where(rivals == weakest[:, None], numbers, slots).min(1)
        asks &= weakest <= score
        before = lax.cummax(jnp.where(asks, block, -1))
        wins = asks & (jnp.pad(before[:-1], (1, 0), constant_values=-1) != block)
        return (
            asks & ~wins,
            jnp.where(numbers == slot[:, None], jnp.inf, rivals),
            jnp.where(wins, slot, won),
            evictions + (wins & (weakest > -jnp.inf)).sum(dtype=jnp.int32),
        )

    start = asks, rivals, jnp.full(len(block), slots, jnp.int32), jnp.int32(0)
    return lax.while_loop(lambda carry: carry[0].any(), turn, start)[2:]


def _halvings(table: Table, seen: jax.Array, now: jax.Array) -> jax.Array:
    return (now - seen).astype(jnp.float32) * np.float32(1 / table.half_life)


def _written(stored: Stored, at: tuple[jax.Array, jax.Array], **fields: jax.Array) -> Stored:
    changes: Any = {name: put(getattr(stored, name), at, x) for name, x in fields.items()}
    return dataclasses.replace(stored, **changes)
