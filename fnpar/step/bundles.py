"""Carries many small leaves into and out of a `shard_map` as a few arrays.

XLA's partitioner takes time and memory by the square of the number of operands. Once it is done,
XLA cancels each cut against its join, so the compiled program copies nothing.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar.step.ownership import Shared, over_data

_MANY_LEAVES, _SMALL_VALUES = 64, 1 << 14


class Packed(NamedTuple):
    """The two parts of a tree that is `split`, with None for each leaf that is in a bundle."""

    shared: Shared
    shared_bundles: Any
    own: Any
    own_bundles: Any

    @classmethod
    def of(cls, shared: Shared, own: list[Any], *, is_split: bool) -> Packed:
        """With `is_split` a replica spans devices, which might have to gather what is joined."""
        are_whole = (not is_split and spec == PartitionSpec() for spec in shared.specs().leaves)
        loose, bundles = _bundled(shared.leaves, 0, are_whole)
        rest = dataclasses.replace(shared, leaves=loose)
        return cls(rest, bundles, *_bundled(own, 1, itertools.repeat(not is_split)))

    @classmethod
    def specs(cls, shared: Shared) -> Packed:
        return cls(shared.specs(), PartitionSpec(), over_data(0), over_data(0))

    def opened(self) -> tuple[Shared, list[Any]]:
        leaves = self.shared_bundles.among(self.shared.leaves)
        return dataclasses.replace(self.shared, leaves=leaves), self.own_bundles.among(self.own)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bundles:
    """Each joins leaves of one type along `axis`."""

    arrays: list[jax.Array]
    places: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})

    def among(self, loose: Sequence[Any]) -> list[Any]:
        """The leaves that `_bundled` was given."""
        leaves = list(loose)
        for array, places in zip(self.arrays, self.places, strict=True):
            for i, leaf in zip(places, jnp.split(array, len(places), self.axis), strict=True):
                leaves[i] = leaf
        return leaves


def _bundled(
    leaves: Sequence[Any], axis: int, allowed: Iterable[bool]
) -> tuple[list[Any], _Bundles]:
    """The leaves that stay loose, with None for each of the others, and those others."""
    alike: dict[Any, list[int]] = {}
    for i, kind in itertools.compress(enumerate(map(jax.typeof, leaves)), allowed):
        is_small = kind.ndim > axis and 0 < math.prod(kind.shape[axis:]) <= _SMALL_VALUES
        if is_small and jnp.issubdtype(kind.dtype, jnp.floating) and not kind.weak_type:
            alike.setdefault(kind, []).append(i)
    places = tuple(tuple(own) for own in alike.values() if len(own) >= _MANY_LEAVES)
    arrays = [lax.concatenate([leaves[i] for i in own], axis) for own in places]
    taken = set(itertools.chain(*places))
    return [None if i in taken else x for i, x in enumerate(leaves)], _Bundles(arrays, places, axis)
