"""Checks on the arguments that collectives share."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves

KERNEL_DTYPES = ("float32", "bfloat16", "float16", "float64")


def as_arrays(tree: PyTree) -> tuple[list[jax.Array], Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jnp.asarray(leaf) for leaf in leaves], structure


def require_floats(tree: PyTree, operation: str, *, complex_too: bool = False) -> None:
    for path, leaf in named_leaves(tree):
        dtype = jax.typeof(leaf).dtype
        if dtype.name not in KERNEL_DTYPES and not (complex_too and dtype.name[:7] == "complex"):
            raise TypeError(
                f"{operation} takes leaves of {', '.join(KERNEL_DTYPES)}, but leaf {path} is "
                f"{dtype.name}. Cast it, or keep it out of the tree; fnpar.collectives.sum and "
                "broadcast take integers."
            )


def require_groups(group_size: int, replicas: int) -> None:
    if replicas % positive_int("group_size", group_size):
        divisors = [size for size in range(1, replicas + 1) if replicas % size == 0]
        raise UsageError(
            f"group_size={group_size} does not divide {replicas} replicas into equal groups; "
            f"use one of {divisors}."
        )
