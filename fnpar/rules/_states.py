"""The state of a compressor, and how it is split where the parameters are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from fnpar._trees import PyTree

Path = tuple[Any, ...]


class CompressedState(NamedTuple):
    step: jax.Array
    """Exchanges so far."""
    leaves: dict[str, Any]
    """By path, so that a checkpoint still fits after a model's fields have been reordered."""


def is_compressed(node: Any) -> bool:
    return isinstance(node, CompressedState)


def name_of(path: Path) -> str:
    """Whichever container types hold the leaf."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def numbered(paths: Iterable[Path]) -> list[str]:
    """The leaves' names, with a number each if two are spelled alike."""
    names = list(map(name_of, paths))
    return names if len(set(names)) == len(names) else [f"{i} {x}" for i, x in enumerate(names)]


def names_in(tree: PyTree) -> list[str]:
    return numbered(path for path, _ in jax.tree.leaves_with_path(tree))


def specs_of(state: Any, spec: PartitionSpec) -> Any:
    """For the state of a leaf that has `spec`. It follows the leaf, unless it has other `specs`."""
    return state.specs(spec) if hasattr(state, "specs") else jax.tree.map(lambda _: spec, state)


def compressor_specs(
    tree: PyTree, spec_of: Callable[[str], PartitionSpec | None]
) -> dict[Path, PartitionSpec]:
    """By path, one replica's spec for each array of a compressor anywhere in `tree`.

    `spec_of` gives the spec of a parameter from its name.
    """
    found: dict[Path, PartitionSpec] = {}
    for root, node in jax.tree.leaves_with_path(tree, is_leaf=is_compressed):
        if is_compressed(node):
            specs = {k: specs_of(x, spec_of(k) or PartitionSpec()) for k, x in node.leaves.items()}
            pairs = jax.tree.leaves_with_path(node._replace(step=PartitionSpec(), leaves=specs))
            found |= {(*root, *path): spec for path, spec in pairs}
    return found
