"""Runs a collective on the shards of leaves that are split over further mesh axes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar.collectives._axes import Axes
from fnpar.collectives._layers import Names, Part
from fnpar.collectives._varying import as_invariant, as_varying, varying_axes

Leaves = list[jax.Array]

WHOLE_LEAVES = "fnpar_whole_leaves"
"""In a traced program, marks what works on shards and yet gives the whole leaves' result."""

STATE_THEM = (
    "Give distributed_optimizer the parameters' specs as param_specs=, which is "
    "PartitionSpec() if every device holds whole leaves."
)

_HELD = jax.make_user_context(default_value=())


class Shard(NamedTuple):
    """One device's part of a leaf that an enclosing `shard_map` has split."""

    shape: tuple[int, ...]
    split: Names
    """The mesh axes along which the rest of the leaf lies."""
    within_layers: Names
    """Those that split another dimension than the leading one."""
    dimensions: tuple[Names, ...] | None = None
    """Those that split each dimension, major first, if that is known."""

    @classmethod
    def of(cls, shape: tuple[int, ...], spec: PartitionSpec, names: Sequence[Hashable]) -> Shard:
        """Of the axes in `spec`, only `names` count."""
        entries = [axes_of(PartitionSpec(x)) for x in (*spec, *[None] * (len(shape) - len(spec)))]
        split = tuple(tuple(name for name in entry if name in names) for entry in entries)
        ordered = (tuple(n for n in names if n in sum(split[first:], ())) for first in (0, 1))
        return cls(shape, next(ordered), next(ordered), split)


def holding(shards: Sequence[Shard]) -> contextlib.AbstractContextManager[None]:
    """In this scope, collectives take a tree of these shapes for parts of larger leaves."""
    return _HELD(tuple(shards) if any(own.split for own in shards) else ())


def parts_of(leaves: Sequence[Any], stacked: Sequence[bool]) -> tuple[Part, ...]:
    """What these arrays are of their leaves, as `holding` has said."""
    shapes = list(map(jnp.shape, leaves))
    if all(lax.axis_size(name) == 1 for name in _split_axes()):
        return tuple(Part(x, ((),) * len(x), mark) for x, mark in zip(shapes, stacked, strict=True))
    if shapes != [own.shape for own in _HELD.value]:
        raise UsageError(
            "In a shard_map that splits the parameters, a compressor or two_level must be given a "
            "tree like them, or it cannot tell which part of each leaf it has."
        )
    parts = []
    for own, mark in zip(_HELD.value, stacked, strict=True):
        if own.dimensions is None and any(lax.axis_size(name) > 1 for name in own.split):
            raise UsageError(
                "A compressor or two_level must know more of leaves that may be split over "
                f"{own.split[0]!r}. {STATE_THEM}"
            )
        split = own.dimensions or ((),) * len(own.shape)
        kept = tuple(tuple(n for n in names if lax.axis_size(n) > 1) for names in split)
        parts.append(Part(own.shape, kept, mark))
    return tuple(parts)


def holding_parts(arrays: Leaves, parts: Sequence[Part]) -> contextlib.AbstractContextManager[None]:
    """`holding`, for arrays of any shape that lie on the devices as those parts do."""
    pairs = zip(arrays, parts, strict=True)
    return holding([Shard(x.shape, sum(own.split, ()), own.within) for x, own in pairs])


def varying_on_shards(x: jax.Array, names: Names | None = None) -> jax.Array:
    """`x`, typed as differing along these axes: by default, all that split any leaf."""
    return _varying(x, _split_axes() if names is None else names)


def any_shard(flags: jax.Array) -> jax.Array:
    """Whether each flag is set here, or on a device that holds other parts of the leaves."""
    names = _split_axes()
    return lax.pmax(_varying(flags.astype(jnp.int32), names), names) > 0 if names else flags


def sum_over_shards(values: Sequence[jax.Array]) -> Leaves:
    """From a value for each leaf at hand to its sum over all parts of that leaf."""
    if not _HELD.value:
        return list(values)
    return [_summed(x, own.split) for x, own in zip(values, _HELD.value, strict=True)]


def sum_over_layers(values: Sequence[jax.Array], stacked: Sequence[bool]) -> Leaves:
    """Likewise for a value for each layer. Other devices may hold other layers of a stack."""
    if not _HELD.value:
        return list(values)
    pairs = zip(_HELD.value, stacked, strict=True)
    return list(map(_summed, values, (x.within_layers if mark else x.split for x, mark in pairs)))


def typed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, typed as equal on all the shards on which `like` is. The caller vouches that it is."""
    return as_invariant(x, tuple(n for n in _split_axes() if n not in varying_axes(like)))


def axes_of(spec: PartitionSpec) -> tuple[Hashable, ...]:
    parts = (part if isinstance(part, tuple) else (part,) for part in spec if part is not None)
    return tuple(name for part in parts for name in part)


def dividing(spec: PartitionSpec, shape: Sequence[int], mesh: Any) -> PartitionSpec:
    """`spec` for an array of this shape, without the entries that do not divide it."""
    entries = [
        None if length % math.prod(mesh.shape[n] for n in axes_of(PartitionSpec(entry))) else entry
        for entry, length in zip(spec, shape, strict=False)
    ]
    return PartitionSpec(*entries)


def on_shards(function: Callable[..., Leaves], leaves: Leaves, axes: Axes, *whole: Any) -> Leaves:
    """Calls `function` on each device's shards of the leaves that are split alike.

    Its `Axes.shards` says which devices hold the rest of them. Leaves other than those that `axes`
    describes are passed whole, for XLA to partition: the result is the same. `function`
    takes the leaves, the `Axes` and then `whole`, which every device of a replica gets in full.
    """
    if _HELD.value:
        return _on_held(function, leaves, axes, whole)
    if not leaves or [x.shape for x in leaves] != [shape for shape, _ in axes.leaves]:
        return function(leaves, dataclasses.replace(axes, leaves=()), *whole)
    specs = [spec for _, spec in axes.leaves]
    mesh = jax.sharding.get_abstract_mesh()
    stacked = axes.stacked or (False,) * len(leaves)
    # Devices that hold other layers of a stack hold no part of this device's.
    within = [
        PartitionSpec(*spec[1:]) if mark else spec
        for spec, mark in zip(specs, stacked, strict=True)
    ]
    split = [tuple(n for n in mesh.axis_names if n in axes_of(spec)) for spec in within]

    def on_device(shards: Leaves, whole: tuple[Any, ...]) -> Leaves:
        return _by_split(function, shards, split, axes, whole)

    others = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        on_device,
        in_specs=(specs, PartitionSpec()),
        out_specs=specs,
        axis_names=others,
        check_vma=False,
    )(leaves, whole)


def _on_held(
    function: Callable[..., Leaves], leaves: Leaves, axes: Axes, whole: tuple[Any, ...]
) -> Leaves:
    """Other leaves count as split in every way: Adasum is the same if it sees a leaf twice."""
    split = [_split_axes()] * len(leaves)
    if [x.shape for x in leaves] == [own.shape for own in _HELD.value]:
        pairs = zip(_HELD.value, axes.stacked or (False,) * len(leaves), strict=True)
        split = [own.within_layers if mark else own.split for own, mark in pairs]

    def typed(shards: Leaves, axes: Axes, *whole: Any) -> Leaves:
        # What travels together must have one type.
        names = (*axes.shards, *sorted({n for x in shards for n in varying_axes(x)}, key=str))
        with jax.named_scope(WHOLE_LEAVES):
            given = [_varying(x, tuple(dict.fromkeys(names))) for x in shards]
            return list(map(typed_like, function(given, axes, *whole), shards))

    return _by_split(typed, leaves, split, axes, whole)


def _by_split(
    function: Callable[..., Leaves],
    shards: Leaves,
    split: Sequence[Names],
    axes: Axes,
    whole: tuple[Any, ...],
) -> Leaves:
    results = list(shards)
    for names in dict.fromkeys(split):
        alike = [i for i, own in enumerate(split) if own == names]
        marks = tuple(axes.stacked[i] for i in alike) if axes.stacked else ()
        ready = tuple(axes.ready[i] for i in alike) if axes.ready else ()
        inner = dataclasses.replace(axes, leaves=(), shards=names, stacked=marks, ready=ready)
        combined = function([shards[i] for i in alike], inner, *whole)
        for i, result in zip(alike, combined, strict=True):
            results[i] = result
    return results


def _summed(x: jax.Array, names: Names) -> jax.Array:
    return lax.psum(_varying(x, names), names) if names else x


def _split_axes() -> Names:
    return tuple(dict.fromkeys(name for own in _HELD.value for name in own.split))


def _varying(x: jax.Array, names: Names) -> jax.Array:
    return as_varying(x, names) if names and varying_axes(lax.axis_index(names[0])) else x
