"""Groups of devices along mesh axes, and XLA's collectives within them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax

from fnpar import _compat
from fnpar.collectives._buckets import on_cpu


@dataclasses.dataclass(frozen=True)
class Devices:
    """The `total` devices along the axes `names`, in groups of `size` that are `stride` apart."""

    names: tuple[Hashable, ...]
    total: int
    size: int
    stride: int = 1

    @classmethod
    def along(cls, names: tuple[Hashable, ...]) -> Devices:
        total = math.prod(map(lax.axis_size, names))
        return cls(names, total, total)

    def split(self, size: int, stride: int = 1) -> Devices:
        """Smaller groups within each of these."""
        return dataclasses.replace(self, size=size, stride=self.stride * stride)

    def index(self) -> jax.Array:
        """This device's place in its group."""
        index = lax.axis_index(self.names)
        return index if self.size == self.total else index // self.stride % self.size

    def all_gather(self, x: jax.Array) -> jax.Array:
        """The group's arrays, joined along their leading axis."""
        return self._within(functools.partial(lax.all_gather, tiled=True), x)

    def share(self, x: jax.Array) -> jax.Array:
        """`all_gather`, for a small array that a larger transfer waits for.

        On an accelerator XLA would merge it with other gathers, and so make it wait for theirs.
        """
        if on_cpu() or self.size == 1:
            return self.all_gather(x)
        return self.all_to_all(lax.broadcast(x, [self.size])).reshape(-1, *x.shape[1:])

    def all_to_all(self, x: jax.Array) -> jax.Array:
        """Sends `x[i]` to the group's device `i`, and returns what each device sent here."""
        return self._within(functools.partial(lax.all_to_all, split_axis=0, concat_axis=0), x)

    def sum(self, leaves: list[jax.Array]) -> list[jax.Array]:
        return self._within(lax.psum, leaves)

    def max(self, x: jax.Array) -> jax.Array:
        return self._within(lax.pmax, x)

    def swap(self, x: jax.Array) -> jax.Array:
        """The partner's `x`, in groups of two."""
        pairs = [pair for a, b in self._groups() for pair in ((a, b), (b, a))]
        # ppermute numbers devices in the mesh's order of axes, whatever order it is given.
        if self.total > 2 and len(self.names) > 1:
            return self.all_gather(x[None])[1 - self.index()]
        return lax.ppermute(x, self.names, pairs)

    def _within(self, collective: Callable[..., Any], operand: Any) -> Any:
        if self.size == 1:
            return operand
        if self.size == self.total:
            return collective(operand, self.names)
        grouped = functools.partial(
            collective, axis_name=self.names, axis_index_groups=self._groups()
        )
        return _compat.grouped_collective(grouped)(operand)

    def _groups(self) -> list[list[int]]:
        span = self.size * self.stride
        starts = (run + i for run in range(0, self.total, span) for i in range(self.stride))
        return [list(range(start, start + span, self.stride)) for start in starts]


ALONE = Devices((), 1, 1)
