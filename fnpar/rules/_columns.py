"""How a quantizer sees a leaf as columns, and which replica owns each of them.

Replica r of R owns the columns r, r + R, r + 2 R and so on of each whole layer. So every shard has
work for all owners, and what an owner holds back lies where it would on any other mesh.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError
from fnpar.collectives import Axes, Names, Part
from fnpar.rules._compressed import matrix_shape

# Neighbouring columns have different owners, so a pair of them can share the room for an owner's
# residual. No shard may end within a pair. With a multiple of this many, none of up to 1,023 does.
_PAIRED = 1024


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """A vector is one column, unless it is so long that several owners should share it."""
    rows, columns = matrix_shape(shape)
    if min(rows, columns) > 1:
        return rows, columns
    size = math.prod(shape)
    lengths = [n for n in range(1024, 255, -1) if size % n == 0 and size > 4096]
    return (lengths[0], size // lengths[0]) if lengths else (size, 1)


@dataclasses.dataclass(frozen=True)
class Columns:
    """Those of one device's `part` of a leaf, as `[layers, height, width]`."""

    part: Part

    @classmethod
    def whole(cls, shape: tuple[int, ...], stacked: bool) -> Columns:
        return cls(Part(shape, ((),) * len(shape), stacked))

    @property
    def rows(self) -> int:
        """The length of a whole column."""
        return as_matrix(self.part.layer)[0]

    @property
    def sharers(self) -> Names:
        """The mesh axes along which the rest of each column lies."""
        return sum(self.part.split[self.part.stacked : -1 if self._is_matrix else None], ())

    @functools.cached_property
    def width(self) -> int:
        return self.part.local[-1] if self._is_matrix else as_matrix(self.part.layer)[1]

    @property
    def height(self) -> int:
        return (
            math.prod(self.part.local) // self.part.layers // self._run * self._span // self.width
        )

    @property
    def growth(self) -> float:
        """How many values `of` makes of each one at hand."""
        return self._span / self._run

    @property
    def room(self) -> tuple[int, ...]:
        """The shape in which an owner keeps its residual, with zeros for the others' columns."""
        if not self._is_paired:
            return self.part.local
        if self.width % 2:
            raise UsageError(
                f"A leaf of shape {self.part.shape} is split in {self.part.ways(-1)} along its "
                f"last axis, which leaves each device {self.width} columns. A quantized rule needs "
                "an even number of them; split that axis in fewer ways, or split another."
            )
        return *self.part.local[:-1], self.width // 2

    def of(self, x: jax.Array) -> jax.Array:
        """Zeros fill the rows of a long vector that begin or end on another device."""
        if self._span > self._run:
            places = jnp.arange(self._span) - self._offsets()
            runs = x.reshape(self.part.layers, -1, self._run)
            taken = jnp.take_along_axis(runs, jnp.clip(places, 0, self._run - 1)[None], 2)
            x = jnp.where((places >= 0) & (places < self._run), taken, 0)
        return x.reshape(self.part.layers, self.height, -1)

    def leaf(self, x: jax.Array) -> jax.Array:
        """The way back."""
        if self._span > self._run:
            places = jnp.arange(self._run) + self._offsets()
            x = jnp.take_along_axis(x.reshape(len(x), -1, self._span), places[None], 2)
        return x.reshape(self.part.local)

    def real(self) -> jax.Array | None:
        """Ones where `of` puts the leaf's values, or None if that is everywhere."""
        return self.of(jnp.ones(self.part.local, "float32")) if self._span > self._run else None

    def by_owner(self, x: jax.Array, replicas: int) -> jax.Array:
        """Sorts the last axis into a stripe for each replica. Zeros make them equally wide."""
        rounds = _in_rounds(x, replicas)
        if self._start_matters(replicas):
            rounds = jnp.roll(rounds, self._start, -1)
        return rounds.mT.reshape(*x.shape[:-1], -1)

    def in_order(self, x: jax.Array, replicas: int) -> jax.Array:
        """The way back."""
        rounds = x.reshape(*x.shape[:-1], replicas, -1).mT
        if self._start_matters(replicas):
            rounds = jnp.roll(rounds, -self._start, -1)
        return lax.collapse(rounds, -2)[..., : self.width]

    def stripe(self, x: jax.Array, axes: Axes, step: int = 1) -> jax.Array:
        """This replica's columns of a matrix, which has one entry for every `step` columns."""
        rounds = _in_rounds(x, axes.size // step)
        return lax.dynamic_index_in_dim(rounds, self._place(axes) // step, -1, keepdims=False)

    def spread(self, stripe: jax.Array, axes: Axes, step: int = 1) -> jax.Array:
        """The way back, with zeros for the others' columns."""
        is_own = jnp.arange(axes.size // step) == self._place(axes) // step
        rounds = jnp.where(is_own, stripe[..., None], 0)
        return lax.collapse(rounds, -2)[..., : self.width // step]

    def held(self, room: jax.Array, axes: Axes) -> jax.Array:
        """This replica's stripe, from the room that it has for it."""
        x = self.of(room.reshape(self.room))  # Which refuses a shard that ends within a pair.
        if self._is_paired and axes.size % 2:
            return self.stripe(jnp.repeat(x, 2, -1), axes)
        return self.stripe(x, axes, 1 + self._is_paired)

    def holding(self, stripe: jax.Array, axes: Axes) -> jax.Array:
        """The way back."""
        if self._is_paired and axes.size % 2:
            return _in_rounds(self.spread(stripe, axes), 2).sum(-1).reshape(self.room)
        if self._is_paired:
            return self.spread(stripe, axes, 2).reshape(self.room)
        return self.leaf(self.spread(stripe, axes))

    def pooled(self, rooms: jax.Array) -> jax.Array:
        """Outside a step: one array like the leaf, from the rooms of all replicas."""
        rooms = jnp.repeat(rooms, 2, -1) if self._is_paired else rooms
        return jnp.where(self._owners(len(rooms)), rooms, 0).sum(0)

    def dealt(self, x: jax.Array, replicas: int) -> jax.Array:
        """The way back, for two replicas or more."""
        rooms = jnp.where(self._owners(replicas), x, 0)
        return _in_rounds(rooms, 2).sum(-1) if self._is_paired else rooms

    def _owners(self, replicas: int) -> jax.Array:
        shape = (self.width,) if self._is_matrix else self.part.layer
        owners = jnp.arange(math.prod(shape)).reshape(shape) % self.width % replicas
        return owners == jnp.arange(replicas).reshape(-1, *[1] * len(self.part.local))

    @property
    def _is_matrix(self) -> bool:
        return min(matrix_shape(self.part.layer)) > 1

    @property
    def _is_paired(self) -> bool:
        return self._is_matrix and self.part.shape[-1] % _PAIRED == 0

    @property
    def _start(self) -> Any:
        """The number of the first column at hand."""
        return self.part.start(-1) if self._is_matrix else 0

    def _start_matters(self, replicas: int) -> bool:
        return bool(self._is_matrix and self.part.split[-1] and self.width % replicas)

    def _place(self, axes: Axes) -> jax.Array:
        """Which of each round of columns at hand this replica owns."""
        index = axes.index()
        return (index - self._start) % axes.size if self._start_matters(axes.size) else index

    @property
    def _last_split(self) -> int:
        return max([self.part.stacked, *(i for i, names in enumerate(self.part.split) if names)])

    @property
    def _run(self) -> int:
        """So many values at hand follow each other in the whole layer too."""
        return math.prod(self.part.local[self._last_split :])

    @property
    def _span(self) -> int:
        """A run with its filling: whole rows, wherever in a row it begins."""
        if self._run % self.width == 0:
            return self._run
        return -(-(self._run + self.width - 1) // self.width) * self.width

    def _offsets(self) -> jax.Array:
        """`[runs, 1]`: the column in which each run begins."""
        starts, part, last = jnp.zeros((), jnp.int32), self.part, self._last_split
        for i in range(part.stacked, last + 1):
            own = part.start(i) + jnp.arange(part.local[i] if i < last else 1, dtype=jnp.int32)
            starts = starts[..., None] + own * math.prod(part.shape[i + 1 :])
        return starts.reshape(-1, 1) % self.width


def _in_rounds(x: jax.Array, length: int) -> jax.Array:
    """Cuts the last axis into `[rounds, length]`, and fills the last round with zeros."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % length)])
    return padded.reshape(*x.shape[:-1], -1, length)
