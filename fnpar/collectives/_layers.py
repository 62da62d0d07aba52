"""Which leaves are stacks of layers, as a scan holds them, and what a device has of each layer."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnpar._errors import UsageError
from fnpar._trees import PyTree

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]
"""A prefix of a tree whose leaves are booleans, or a function from the tree to one, or None."""
Names = tuple[Hashable, ...]

_REMEDY = (
    "Give True or False for each leaf or subtree, such as {'blocks': True, 'embed': False}, or a "
    "function of the tree that does."
)


@dataclasses.dataclass(frozen=True)
class Part:
    """What one device has of a leaf, where the mesh axes that split the leaf are manual."""

    local: tuple[int, ...]
    """The shape of the array at hand."""
    split: tuple[Names, ...]
    """For each dimension, the mesh axes that split it, major first."""
    stacked: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole leaf."""
        return tuple(length * self.ways(i) for i, length in enumerate(self.local))

    @property
    def layer(self) -> tuple[int, ...]:
        """The shape of one whole layer."""
        return self.shape[self.stacked :]

    @property
    def layers(self) -> int:
        """How many are at hand."""
        return self.local[0] if self.stacked else 1

    @property
    def within(self) -> Names:
        """The mesh axes along which the rest of these layers lies."""
        return tuple(itertools.chain(*self.split[self.stacked :]))

    def ways(self, dimension: int) -> int:
        return math.prod(map(lax.axis_size, self.split[dimension]))

    def start(self, dimension: int) -> Any:
        """The index, in the whole leaf, of the first value at hand."""
        names = self.split[dimension]
        return lax.axis_index(names) * self.local[dimension] if names else 0


def stacked_leaves(stacked: Mask, tree: PyTree) -> tuple[bool, ...]:
    """For each leaf of `tree`, whether the mask marks it.

    Paths are compared by their names, so that a plain dictionary fits Flax's containers too.
    Without a mask, the marked leaves are those of NNX variables with the metadata `stacked=True`.
    """
    if stacked is None:
        parts = jax.tree.leaves(tree, is_leaf=_says_stacked)
        return tuple(_says_stacked(part) for part in parts for _ in jax.tree.leaves(part))
    # A mask in the shape of a model can be called too, if the model can.
    is_function = callable(stacked) and all(map(callable, jax.tree.leaves(stacked)))
    marks = _marks(stacked(tree) if is_function else stacked)
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))
    paths = {_names(path[:end]) for path, _ in nodes for end in range(len(path) + 1)}
    if unknown := [path for path in marks if path not in paths]:
        raise UsageError(f"stacked has {_shown(unknown[0])}, which the tree lacks. {_REMEDY}")
    return tuple(
        _is_marked(_names(path), leaf, marks) for path, leaf in jax.tree.leaves_with_path(tree)
    )


def count_layers(leaves: Sequence[Any], stacked: Sequence[bool]) -> tuple[int, ...]:
    """The layers in each leaf. `stacked` may be empty if none is a stack."""
    marks = stacked or [False] * len(leaves)
    return tuple(x.shape[0] if mark else 1 for x, mark in zip(leaves, marks, strict=True))


def _says_stacked(node: Any) -> bool:
    return hasattr(type(node), "get_metadata") and node.get_metadata().get("stacked") is True


def _marks(mask: PyTree) -> dict[tuple[str, ...], bool]:
    marks = {}
    for path, mark in jax.tree.leaves_with_path(mask):
        if not isinstance(mark, bool | np.bool_):
            raise UsageError(
                f"stacked has {mark!r} at {_shown(_names(path))}, which is not a boolean. {_REMEDY}"
            )
        marks[_names(path)] = bool(mark)
    return marks


def _is_marked(path: tuple[str, ...], leaf: Any, marks: dict[tuple[str, ...], bool]) -> bool:
    found = [marks[path[:end]] for end in range(len(path) + 1) if path[:end] in marks]
    if not found:
        raise UsageError(f"stacked says nothing of the leaf {_shown(path)}. {_REMEDY}")
    if found[0] and not jnp.shape(leaf):
        raise UsageError(
            f"stacked marks the leaf {_shown(path)}, but that is a scalar, with no leading axis of "
            "layers. Mark it False."
        )
    return found[0]


def _names(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _shown(path: tuple[str, ...]) -> str:
    return repr("/".join(path)) if path else "(the root)"
