"""Runs a collective on the shards of leaves that are split over further mesh axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from fnpar.collectives._axes import Axes

Leaves = list[jax.Array]


def axes_of(spec: PartitionSpec) -> tuple[Hashable, ...]:
    parts = (part if isinstance(part, tuple) else (part,) for part in spec if part is not None)
    return tuple(name for part in parts for name in part)


def on_shards(function: Callable[..., Leaves], leaves: Leaves, axes: Axes, *whole: Any) -> Leaves:
    """Calls `function` on each device's shards of the leaves that are split alike.

    Its `Axes.shards` says which devices hold the rest of them. Leaves other than those that `axes`
    describes are passed whole, for XLA to partition: the result is the same. `function`
    takes the leaves, the `Axes` and then `whole`, which every device of a replica gets in full.
    """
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
        results = list(shards)
        for names in dict.fromkeys(split):
            alike = [i for i, own in enumerate(split) if own == names]
            marks = tuple(stacked[i] for i in alike) if axes.stacked else ()
            inner = dataclasses.replace(axes, leaves=(), shards=names, stacked=marks)
            combined = function([shards[i] for i in alike], inner, *whole)
            for i, result in zip(alike, combined, strict=True):
                results[i] = result
        return results

    others = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        on_device,
        in_specs=(specs, PartitionSpec()),
        out_specs=specs,
        axis_names=others,
        check_vma=False,
    )(leaves, whole)
