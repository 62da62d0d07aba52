"""An array that is known whole, or by this device's slice, and the ways from one to the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar.collectives import STEP_AXES, axes_of
from fnpar.step.programs.slices.variation import SAME, Varies
from fnpar.step.sharding import Cut

DEVICES, LOCAL = STEP_AXES
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Value:
    whole: Any = None
    part: Any = None
    """This device's slice of an array that is the same on all replicas. Padding is arbitrary."""
    cut: Cut | None = dataclasses.field(default=None, metadata=_STATIC)
    spec: PartitionSpec = dataclasses.field(default=PartitionSpec(), metadata=_STATIC)
    """How the mesh's other axes split the slice, as far as that is known."""
    varies: Varies = dataclasses.field(default=SAME, metadata=_STATIC)

    @property
    def is_sliced(self) -> bool:
        """Whether it would have to be gathered."""
        return self.whole is None

    def gathered(self) -> Any:
        if self.whole is None:
            assert self.cut
            gather = within_replica(
                lambda x: lax.all_gather(x, DEVICES), (self.spec,), PartitionSpec(None, *self.spec)
            )
            rows, (dimension, _, length) = gather(self.part), self.cut
            padded = lax.collapse(jnp.moveaxis(rows, 0, dimension), dimension, dimension + 2)
            self.whole = lax.slice_in_dim(padded, 0, length, axis=dimension)
        return self.whole

    def sliced(self, cut: Cut) -> jax.Array:
        if self.cut == cut:
            return self.part
        padded, start = padded_for(cut, self.gathered()), lax.axis_index(DEVICES) * cut.size
        return lax.dynamic_slice_in_dim(
            padded, start, cut.size, cut.dimension, allow_negative_indices=False
        )

    def as_slice(self, cut: Cut | None, spec: PartitionSpec) -> Value:
        """Without the whole array, unless there is no `cut`."""
        if cut is None:
            return Value(self.gathered())
        return Value(None, self.sliced(cut), cut, spec)


def padded_for(cut: Cut, x: jax.Array) -> jax.Array:
    return cut.resized(x, cut.size * lax.axis_size(DEVICES))


def as_rows(cut: Cut, x: jax.Array) -> jax.Array:
    """The devices' slices of `x`, along a new leading axis."""
    shape = *x.shape[: cut.dimension], lax.axis_size(DEVICES), cut.size
    rows = padded_for(cut, x).reshape(*shape, *x.shape[cut.dimension + 1 :])
    return jnp.moveaxis(rows, cut.dimension, 0)


def masked(cut: Cut, part: jax.Array, filler: Any = 0) -> jax.Array:
    """A slice with `filler` for its padding."""
    if cut.size * lax.axis_size(DEVICES) == cut.length:
        return part
    places = lax.broadcasted_iota(jnp.int32, part.shape, cut.dimension)
    is_real = places < cut.length - lax.axis_index(DEVICES) * cut.size
    return lax.select(is_real, part, lax.full_like(part, filler))


def within_replica(
    function: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any
) -> Callable[..., Any]:
    """`function` on each device's shards. XLA would gather a collective's operands."""
    names = set(jax.sharding.get_abstract_mesh().auto_axes)
    if not names:
        return function
    options: Any = {"in_specs": tuple(in_specs), "out_specs": out_specs}
    return jax.shard_map(function, **options, axis_names=names, check_vma=False)


def split_by(spec: PartitionSpec, *, is_stack: bool = False) -> tuple[Any, ...]:
    """The axes that split an array, or each layer of a stack."""
    return axes_of(PartitionSpec(*spec[is_stack:]))
