"""From a tree of ids to one flat list of addresses, and between the shapes of the two."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.sparse import _strays as strays
from fnpar.sparse._addresses import NOWHERE, Address, Geometry
from fnpar.sparse._ids import Bags, Keys, is_ids, keys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Features:
    """The ids of one or more features."""

    ids: list[Keys]
    weights: list[jax.Array | None]
    """Those of bags."""
    structure: Any = dataclasses.field(metadata={"static": True})
    geometry: Geometry = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, geometry: Geometry) -> Features:
        nodes, structure = flatten(tree, is_leaf=is_ids)
        if not nodes:
            raise UsageError(f"{tree!r} holds no ids; pass an integer array, or a dict of them.")
        given = [node.ids if isinstance(node, Bags) else node for node in nodes]
        for ids in given:
            if geometry.is_wide and isinstance(ids, jax.Array) and ids.dtype.itemsize < 8:
                raise UsageError(
                    f"This table's ids have 64 bits, but these are {ids.dtype}, to which JAX may "
                    "have cut them. Wrap the NumPy array in fnpar.sparse.keys(...) on the host, "
                    "before it goes into a batch. Ids that a step computes can be wrapped there."
                )
        weights = [node.weights if isinstance(node, Bags) else None for node in nodes]
        return cls(list(map(keys, given)), weights, structure, geometry)

    @functools.cached_property
    def _flat(self) -> tuple[Keys, jax.Array, jax.Array]:
        """All ids, which of them are no padding, and which of those are out of range."""
        ids = jax.tree.map(lambda *words: _joined(words), *self.ids)
        pairs = zip(self.ids, self.weights, strict=True)
        real = _joined([jnp.ones(x.shape, bool) if w is None else w != 0 for x, w in pairs])
        if self.geometry.is_keyed:
            return ids, real, jnp.zeros_like(real)
        return ids, real, real & strays.is_stray(ids, self.geometry.size)

    def addresses(self) -> tuple[Address, jax.Array]:
        """And the note of an id that is out of range."""
        ids, real, is_stray = self._flat
        words = (jnp.where(real & ~is_stray, x, NOWHERE) for x in self.geometry.address(ids))
        return tuple(words), strays.note(ids, is_stray)

    def rows(self, read: Callable[[Features, Any], jax.Array], table: Any) -> PyTree:
        """Each feature's rows, of those that `read(self, table)` gives for the addresses."""

        def pooled(self: Features, table: Any) -> list[jax.Array]:
            flat = jnp.where(self._flat[2][:, None], jnp.nan, read(self, table))
            ends = [0, *itertools.accumulate(math.prod(x.shape) for x in self.ids)]
            results = []
            for i, (ids, weights) in enumerate(zip(self.ids, self.weights, strict=True)):
                rows = flat[ends[i] : ends[i + 1]].reshape(*ids.shape, flat.shape[1])
                results.append(rows if weights is None else (rows * weights[..., None]).sum(-2))
            return results

        if jax.sharding.get_abstract_mesh().explicit_axes:  # Rows are split as their ids are.
            pairs = zip(self.ids, self._shapes(), strict=True)
            specs = [PartitionSpec(*jax.typeof(x.low).sharding.spec[: len(n)]) for x, n in pairs]
            pooled = jax.sharding.auto_axes(pooled, out_sharding=specs)
        return self.structure.unflatten(pooled(self, table))

    def gradients(self, tree: PyTree, width: int) -> jax.Array:
        """One for each address, from those of the features' rows."""
        results = []
        for grads, shape, weights in zip(
            self._like(tree), self._shapes(), self.weights, strict=True
        ):
            if jnp.shape(grads) != (*shape, width):
                raise UsageError(
                    f"The gradient of the rows has shape {jnp.shape(grads)}, but these ids read "
                    f"{(*shape, width)}. Differentiate with respect to what lookup returned, and "
                    "pass the ids that it was given."
                )
            grads = jnp.asarray(grads, jnp.float32)
            grads = grads if weights is None else grads[..., None, :] * weights[..., None]
            results.append(grads.reshape(-1, width))
        return jnp.where(self._flat[1][:, None], jnp.concatenate(results), 0)

    def importances(self, tree: PyTree) -> jax.Array:
        """One for each address, from numbers for the leading axes of the features' ids."""
        given = [tree] * len(self.ids) if isinstance(tree, jax.Array) else self._like(tree)
        results = []
        for values, ids in zip(given, self.ids, strict=True):
            shape = jnp.shape(values)
            if shape != ids.shape[: len(shape)]:
                raise UsageError(
                    f"The importance has shape {shape}, and the ids {ids.shape}. Give one number "
                    "for each example, or for each id."
                )
            values = jnp.expand_dims(values, range(len(shape), len(ids.shape)))
            results.append(jnp.broadcast_to(values.astype(jnp.float32), ids.shape))
        return jnp.where(self._flat[1], _joined(results), 0)

    def _shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self.ids, self.weights, strict=True)
        return [ids.shape if weights is None else ids.shape[:-1] for ids, weights in pairs]

    def _like(self, tree: PyTree) -> list[Any]:
        leaves, structure = flatten(tree)
        if structure != self.structure:
            raise UsageError(
                f"The ids have the structure {self.structure}, but what goes with them has "
                f"{structure}. Pass (ids, gradients), with a gradient for each array of ids."
            )
        return leaves


def _joined(arrays: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x) for x in arrays])
