"""The slice of each leaf's last axis that a member of a group takes across, in `two_level`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._trees import PyTree, flatten
from fnpar.collectives import Axes, Names, Part, Shard, from_wire, holding, parts_of, to_wire


@dataclasses.dataclass(frozen=True)
class Slices:
    """A slice is split like its leaf, but not along the last axis if that would be uneven."""

    parts: tuple[Part, ...]
    count: int | None
    """None if every member takes the leaves as they are."""

    @classmethod
    def of(cls, tree: PyTree, count: int | None) -> Slices:
        leaves = jax.tree.leaves(tree)
        return cls(parts_of(leaves, [False] * len(leaves)) if count else (), count)

    def taken(self, tree: PyTree, member: Any) -> PyTree:
        def take(x: jax.Array, part: Part) -> jax.Array:
            x, names, width = jnp.atleast_1d(x), _last_axes(part), self._width(part)
            rows = _to_rows(x, names)
            own = lax.dynamic_index_in_dim(self._cut(rows, width), member, -2, keepdims=False)
            return _to_columns(own, names, x.shape[:-1], is_split=self._is_even(part))

        return self._map(take, tree)

    def holding(self, slices: PyTree) -> contextlib.AbstractContextManager[None]:
        """The scope in which the rule across sees them."""

        def shard(x: jax.Array, part: Part) -> Shard:
            split = *part.split[:-1], _last_axes(part) if self._is_even(part) else ()
            return Shard(x.shape, sum(split, ()), sum(split[1:], ()), split)

        if not self.count:
            return contextlib.nullcontext()
        return holding(list(map(shard, jax.tree.leaves(slices), self.parts)))

    def gathered(self, slices: PyTree, members: Axes) -> PyTree:
        """The leaves again, from the slices that the members have."""

        def gather(x: jax.Array, part: Part) -> jax.Array:
            names = _last_axes(part)
            own = _to_rows(x, names) if self._is_even(part) else _own_rows(x, names)
            rows = from_wire(members.all_rows(to_wire(own)), x.dtype).reshape(
                members.size, *own.shape
            )
            return _to_columns(_joined(rows, part), names, x.shape[:-1]).reshape(part.local)

        return self._map(gather, slices)

    def joined(self, slices: PyTree) -> PyTree:
        """Outside a step: the leaves, from all members' slices along a leading axis."""
        if not self.count:
            return jax.tree.map(lambda x: x[0], slices)
        return self._map(lambda x, part: _joined(x, part).reshape(part.shape), slices)

    def _map(self, function: Callable[[jax.Array, Part], jax.Array], tree: PyTree) -> PyTree:
        leaves, structure = flatten(tree)
        return structure.unflatten(map(function, leaves, self.parts)) if self.count else tree

    def _width(self, part: Part) -> int:
        return -(-math.prod(part.shape[-1:]) // (self.count or 1))

    def _is_even(self, part: Part) -> bool:
        return not part.local or self._width(part) % part.ways(-1) == 0

    def _cut(self, x: jax.Array, width: int) -> jax.Array:
        count = self.count or 1
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * width - x.shape[-1])])
        return padded.reshape(*x.shape[:-1], count, width)


def _last_axes(part: Part) -> Names:
    return sum(part.split[-1:], ())


def _joined(slices: jax.Array, part: Part) -> jax.Array:
    return lax.collapse(jnp.moveaxis(slices, 0, -2), -2)[..., : math.prod(part.shape[-1:])]


def _in_rows(x: jax.Array, names: Names) -> jax.Array:
    """A matrix whose rows divide among the devices along `names`."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jnp.pad(rows, ((0, -len(rows) % lax.axis_size(names)), (0, 0)))


def _to_rows(x: jax.Array, names: Names) -> jax.Array:
    """From some columns of all rows to some whole rows, among the devices along `names`."""
    if not names:
        return x
    return from_wire(lax.all_to_all(to_wire(_in_rows(x, names)), names, 0, 1, tiled=True), x.dtype)


def _own_rows(x: jax.Array, names: Names) -> jax.Array:
    """The same from whole rows, which all those devices have."""
    rows = _in_rows(x, names)
    count = len(rows) // lax.axis_size(names)
    return lax.dynamic_slice_in_dim(rows, lax.axis_index(names) * count, count)


def _to_columns(
    x: jax.Array, names: Names, leading: tuple[int, ...], *, is_split: bool = True
) -> jax.Array:
    """The way back from either."""
    if not names:
        return x
    if is_split:
        rows = lax.all_to_all(to_wire(x), names, 1, 0, tiled=True)
    else:
        rows = lax.all_gather(to_wire(x), names, tiled=True)
    return from_wire(rows, x.dtype)[: math.prod(leading)].reshape(*leading, rows.shape[1])
