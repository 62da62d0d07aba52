"""Pytree helpers that every layer shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

PyTree = Any
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerReplica(Generic[T]):
    """Marks a subtree whose value differs from replica to replica.

    A metric that is wrapped in it comes back stacked along a leading replica axis. In a state, it
    marks what each replica keeps for itself. Everything else is stored once, and must be equal on
    all replicas. The wrapped subtree is the attribute `value`.
    """

    value: T


def flatten(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose second result type checkers cannot see into."""
    return jax.tree.flatten(tree, is_leaf)


def is_per_replica(node: Any) -> bool:
    return isinstance(node, PerReplica)


def map_per_replica(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Applies `function` to the leaves under `PerReplica` markers and leaves the rest alone."""
    return jax.tree.map(
        lambda node: jax.tree.map(function, node) if is_per_replica(node) else node,
        tree,
        is_leaf=is_per_replica,
    )


def by_marker(tree: PyTree, *, per_replica: Any, shared: Any) -> PyTree:
    """A prefix of `tree` with `per_replica` at each marker and `shared` at every other leaf."""
    return jax.tree.map(
        lambda node: per_replica if is_per_replica(node) else shared, tree, is_leaf=is_per_replica
    )


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """The leaves of `tree` with their paths, as messages print them: `['dense']['bias']`."""
    return [
        (jax.tree_util.keystr(path) or "(the root)", leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
