"""The forms that ids take: integer arrays, 64-bit keys, and bags of either."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._checks import check_choice, is_number
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """64-bit ids as a pytree of two arrays, since JAX narrows an int64 array. See `keys`.

    Attributes:
        high: The upper 32 bits of each id, as uint32.
        low: The lower 32 bits, in the same shape.
    """

    high: Any
    low: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids."""
        return tuple(self.low.shape)

    def __getitem__(self, index: Any) -> Keys:
        return Keys(self.high[index], self.low[index])

    def reshape(self, *shape: Any) -> Keys:
        """The same ids in another shape."""
        return Keys(self.high.reshape(*shape), self.low.reshape(*shape))

    def to_numpy(self) -> np.ndarray:
        """The ids as int64. For unsigned ones, take `.view(np.uint64)` of that."""
        high, low = (np.asarray(x).astype(np.int64) for x in (self.high, self.low))
        return high << 32 | low


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bags:
    """Ids whose rows are added up along the last axis. Make them with `bags`.

    Attributes:
        ids: An integer array or `Keys`.
        weights: The factor of each id's row. An id of weight 0 is neither read nor updated.
    """

    ids: Any
    weights: Any


def keys(ids: Any) -> Keys:
    """Ids of up to 64 bits in a form that keeps them whole. Call it on the host, on NumPy arrays.

    The result goes into a batch, or into the data of `fit`, like an array of the same shape. A
    negative id is the same key as the unsigned one with its bits.

    >>> import numpy as np, fnpar
    >>> fnpar.sparse.keys(np.array([7, 2**40 + 7])).high.tolist()
    [0, 256]

    Args:
        ids: An array or a list of integers. A JAX array is taken as it is, so it must not have
            come from a 64-bit array by way of `jnp.asarray` or `jax.jit`.
    """
    if isinstance(ids, Keys):
        if {x.dtype for x in (ids.high, ids.low)} != {np.dtype(np.uint32)}:
            raise UsageError(
                f"Keys holds two uint32 arrays, not {ids.high.dtype} and {ids.low.dtype}. Make it "
                "with fnpar.sparse.keys(ids)."
            )
        return ids
    ids = _integers(ids)
    if not isinstance(ids, jax.Array):
        ids = ids.astype(np.uint64)
    if ids.dtype.itemsize == 8:
        return Keys((ids >> 32).astype(np.uint32), ids.astype(np.uint32))
    return Keys(jnp.where(ids < 0, np.uint32(2**32 - 1), np.uint32(0)), ids.astype(np.uint32))


def bags(
    ids: Any,
    *,
    padding: int | None = None,
    mask: Any = None,
    weights: Any = None,
    combine: Literal["sum", "mean"] = "sum",
) -> Bags:
    """Several ids for one feature, along the last axis. It works on the host and in a step.

    Give the result to `lookup` and to `apply_gradients` in place of the ids. Each bag then has one
    row and one gradient, and an empty bag reads zeros.

    Args:
        ids: An integer array or `Keys`.
        padding: The id that fills short bags, such as -1.
        mask: Booleans in the shape of `ids`, false where a bag is filled.
        weights: A factor for each id's row.
        combine: "sum", or "mean" to divide that by the count of a bag's ids or by their weights.
    """
    check_choice("combine", combine, "sum", "mean")
    ids = ids if isinstance(ids, Keys) else _integers(ids)
    if not ids.shape:
        raise UsageError("A bag's ids lie along the last axis, and this is a lone id.")
    for name, given in {"mask": mask, "weights": weights}.items():
        if given is not None and np.shape(given) != ids.shape:
            raise UsageError(
                f"{name} has shape {np.shape(given)}, but needs that of the ids, {ids.shape}."
            )
    arrays = jax.tree.leaves((ids, mask, weights))
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in arrays) else np
    real = xp.ones(ids.shape, bool) if mask is None else xp.asarray(mask, bool)
    if padding is not None:
        words, filler = keys(ids), keys(padding)
        real &= (words.high != filler.high) | (words.low != filler.low)
    factors = xp.where(real, 1 if weights is None else xp.asarray(weights), 0).astype(np.float32)
    if combine == "mean":
        total = factors.sum(-1, keepdims=True)
        factors /= xp.where(total == 0, 1, total)
    return Bags(ids, factors)


def is_ids(node: Any) -> bool:
    """Whether this is one feature's ids, and no container of several."""
    is_list = isinstance(node, list) and all(map(is_number, jax.tree.leaves(node)))
    return is_list or isinstance(node, Keys | Bags | range)


def require_32_bits(tree: PyTree, name: str) -> None:
    """Refuses host integers that JAX would cut to their lower 32 bits without a word."""

    def loses_bits(x: Any) -> bool:
        if not (isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.size):
            return False
        kept = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        return kept.dtype != x.dtype and not kept.min <= x.min() <= x.max() <= kept.max

    if any(map(loses_bits, jax.tree.leaves(tree))):
        path, leaf = next(pair for pair in named_leaves(tree) if loses_bits(pair[1]))
        raise UsageError(
            f"{name} {path} holds {max(int(leaf.min()), int(leaf.max()), key=abs)}, of which JAX "
            "would keep only the lower 32 bits. If these are ids, wrap the array in "
            "fnpar.sparse.keys(...); or else convert it to floats, or leave it out."
        )


def _integers(ids: Any) -> Any:
    if isinstance(ids, int | list | tuple | range):
        exact = np.array(ids, object)  # NumPy would make floats of -1 beside 2**63.
        if all(is_number(x, int | np.integer) and -(2**63) <= x < 2**64 for x in exact.flat):
            bits = [int(x) % 2**64 for x in exact.flat]
            return np.array(bits, np.uint64).view(np.int64).reshape(exact.shape)
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(
            f"Ids must be integers of up to 64 bits, but these are of type {ids.dtype}. Hash text "
            "to such integers, and keep ids out of floats, which round them."
        )
    return ids
