"""Row numbers out of range, which compiled code cannot raise an error for.

It notes one as three words instead: 1 if there is any, and the number's upper and lower half.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._errors import UsageError
from fnpar.sparse._ids import Keys


class OutOfRange(UsageError):
    """A table was given a row number that it does not have.

    Attributes:
        state: If a step raised the error, the state that it would have returned, since the one
            that it was given is donated. No update with such a row number has been applied.
    """

    state: Any = None


def is_stray(ids: Keys, rows: int) -> jax.Array:
    high, low = map(np.uint32, divmod(rows, 2**32))
    return (ids.high > high) | ((ids.high == high) & (ids.low >= low))


def note(ids: Keys, strays: jax.Array) -> jax.Array:
    words = strays.astype(jnp.uint32), ids.high, ids.low
    return jnp.stack(largest([jnp.where(strays, x, 0) for x in words]))


def highest(notes: jax.Array) -> jax.Array:
    """One of the notes along the leading axis, whatever their order."""
    return jnp.stack(largest(list(jnp.moveaxis(notes, -1, 0))), -1)


def largest(words: list[jax.Array]) -> list[jax.Array]:
    """Along the leading axis, of numbers whose most significant word comes first."""
    leading: Any = True
    found = []
    for word in words:
        found.append(jnp.where(leading, word, 0).max(0, initial=0))
        leading &= word == found[-1]
    return found


def require_none(noted: Any, name: str | None, rows: int) -> None:
    """Waits for a note, or for several along leading axes."""
    for found, high, low in np.asarray(jax.block_until_ready(noted)).reshape(-1, 3):
        if found:
            raise OutOfRange(
                f"The table{f' {name!r}' if name else ''} has the rows 0 to {rows - 1:,}, but was "
                f"given the id {int(Keys(high, low).to_numpy()):,}. Mark padding with "
                "fnpar.sparse.bags(ids, padding=...); for ids that are no row numbers, use "
                "Table(capacity=...)."
            )
