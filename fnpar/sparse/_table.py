"""The description of a table."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._checks import is_number, positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.sparse._addresses import Geometry, mix
from fnpar.sparse._features import Features
from fnpar.sparse._ids import Keys
from fnpar.sparse._optimizers import RowOptimizer
from fnpar.sparse._reading import read
from fnpar.sparse._storage import Stored
from fnpar.sparse._strays import require_none

_MOST_ROWS, _MOST_KEYS = 2**47, 2**37


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """An embedding table, for `TrainState.create(..., tables={name: table})`.

    Its rows are float32. They are split over all devices of the mesh and exist once, and a step
    sends only the ids, rows and gradients of its batch. Give either `rows` or `capacity`.

    With `capacity`, an unknown key reads zeros until an update admits it. It then starts from
    `init` with a new optimizer state, and takes that update's step. A key's score is the number of
    times that it has occurred, which halves every `half_life` updates. Each key has up to 64 slots
    to choose from. If they are taken, it evicts the key with the lowest score there, unless that
    is higher than its own or the key is in the same batch. While a table is at most half full,
    evictions are very rare.

    Attributes:
        rows: Ids are row numbers, from 0 to `rows - 1`. Any other raises `OutOfRange`. Above 2**31
            rows, pass them as `keys`.
        capacity: Ids are any 64-bit `keys`, of which the table holds at most so many.
        width: The length of a row.
        optimizer: `adagrad`, `adam` or `sgd` of this package.
        init: Values start uniformly between `-init` and `init`, drawn from the state's seed and
            the table's name. It may also be an initializer such as `jax.nn.initializers.normal()`,
            which is called for each row; or with `rows`, an array of the whole table.
        admit_after: An unknown key that occurs n times in a batch is admitted with probability
            `n / admit_after`, so most keys that are rarer than this never take a row. It starts
            with a score of at least this much.
        half_life: The updates in which a score halves. With `math.inf`, scores never fall.
    """

    rows: int | None = None
    capacity: int | None = None
    width: int
    optimizer: RowOptimizer
    init: Any = 0.01
    admit_after: float = 1
    half_life: float = 10_000

    def __post_init__(self) -> None:
        if (self.rows is None) == (self.capacity is None):
            raise UsageError(
                "Give a Table either rows=, if its ids are row numbers, or capacity=, if they are "
                "any 64-bit keys."
            )
        name, most = ("capacity", _MOST_KEYS) if self.rows is None else ("rows", _MOST_ROWS)
        for field in (name, "width"):
            object.__setattr__(self, field, positive_int(field, getattr(self, field)))
        if self.size > most:
            raise UsageError(f"{name}={self.size:,} must be at most {most:,}.")
        if not isinstance(self.optimizer, RowOptimizer):
            raise TypeError(
                "A table's optimizer must be fnpar.sparse.adagrad(...), adam(...) or sgd(...), "
                f"which touch only a batch's rows, but is a {type(self.optimizer).__name__}."
            )
        if not (is_number(self.admit_after) and 1 <= self.admit_after <= 2**24):
            raise UsageError(f"admit_after={self.admit_after!r} must be a number from 1 to 2**24.")
        if not (is_number(self.half_life) and self.half_life >= 1):
            raise UsageError(f"half_life={self.half_life!r} must be a number from 1 up.")
        if self.rows and (self.admit_after, self.half_life) != (1, Table.half_life):
            raise UsageError("admit_after and half_life are for a table with capacity=, not rows=.")
        is_range = is_number(self.init) and 0 <= self.init < math.inf
        is_whole = getattr(self.init, "shape", None) == (self.rows, self.width)
        if not (is_range or is_whole or callable(self.init)):
            given = f"of shape {self.init.shape}" if np.ndim(self.init) else repr(self.init)
            raise UsageError(
                f"init is {given}, but must be a number from 0 up, an initializer, or in a table "
                "with rows=, an array of shape (rows, width)."
            )

    @property
    def size(self) -> int:
        """Its `rows` or its `capacity`."""
        return self.rows or self.capacity or 0

    def lookup(self, weights: Mapping[str, Any], ids: PyTree) -> PyTree:
        """As `TableState.lookup`, in plain JAX on one device, such as from an export's weights.

        Args:
            weights: The `weights` of this table's state. Those of another size are refused.
            ids: As for `TableState.lookup`. Under `jax.jit`, one that is out of range reads NaN.
        """
        arrays, shape = jax.tree.map(jnp.asarray, dict(weights)), geometry(self)
        values = arrays.pop(values_name(self), None)
        if values is None or values.shape[1] != self.width or bool(arrays) != shape.is_keyed:
            raise UsageError(
                f"The weights {jax.tree.map(jnp.shape, dict(weights))} are not those of a table of "
                f"{self.size:,} {'keys' if shape.is_keyed else 'rows'} of width {self.width}. "
                "Describe the table as it was trained, since an id's place depends on its size."
            )
        features, stored = Features.of(ids, shape), Stored(values, **arrays)
        rows = features.rows(lambda x, stored: read(shape, stored, 0, x.addresses()[0]), stored)
        if not isinstance(jax.tree.leaves(rows)[0], jax.core.Tracer):
            require_none(features.addresses()[1], None, self.size)
        return rows


def values_name(table: Table) -> str:
    """Among its weights. Their shapes do not tell the size, since they are padded for the mesh."""
    return f"values_of_{table.size}"


def geometry(table: Table) -> Geometry:
    return Geometry(table.size, is_keyed=table.rows is None)


def first_values(table: Table, seed: jax.Array, ids: Keys) -> jax.Array:
    """A row for each id, which depends on nothing but that and the two words of the seed."""
    if callable(table.init):

        def row(high: jax.Array, low: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            key = jax.random.fold_in(jax.random.fold_in(key, high), low)
            return jnp.asarray(table.init(key, (table.width,), jnp.float32), jnp.float32)

        return jax.vmap(row)(ids.high, ids.low)
    # A hash is many times cheaper than JAX's generator, and needs no temporary arrays.
    first = mix(ids.low ^ seed[0])[:, None]
    second = mix(first + mix(ids.high ^ seed[1])[:, None])
    columns = jnp.arange(table.width, dtype=jnp.uint32) * np.uint32(0x9E3779B1)
    return uniform(mix(mix(first + columns) ^ second), signed=True) * np.float32(table.init)


def uniform(bits: jax.Array, *, signed: bool = False) -> jax.Array:
    """From 0, or from -1, up to 1. Nothing is rounded, so all back ends agree."""
    top = (bits >> 8).astype(jnp.int32)
    return (2 * top - 2**24 if signed else top).astype(jnp.float32) * np.float32(2**-24)
