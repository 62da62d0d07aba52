"""The five operations: checks, the choice of a kernel at lowering, and varying axes.

All work eagerly and under `jit`, `vmap` and `shard_map`, where the results vary over every axis
that an operand varies over. Partials and weights are opaque, and only mean something to the kernel
that made them.

`counts` is `float32[n]`: the examples behind each row, where they differ. With `r` and `s` two
rows' counts over the larger of them, which the result then carries up the tree,

    pair(a, b) = r a + s b - min(r, s) (a.b / 2) (a / a.a + b / b.b)

Counts must be finite and not negative. A row whose count is 0 must hold zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar.kernels import custom_calls, portable
from fnpar.kernels.blocks import Block, checked, count_leaves, partial_words, weight_words
from fnpar.kernels.choice import KernelChoice, native_platforms


def gram(blocks: Sequence[Block], *, kernel: KernelChoice) -> jax.Array:
    """Each leaf's matrix of dot products between the rows, as `uint32[leaves, W]`."""
    if not blocks:
        raise ValueError("gram needs at least one block, to know the number of rows.")
    return _run("gram", kernel, checked(blocks))


def solve(
    partials: jax.Array,
    counts: jax.Array | None = None,
    *,
    rows: int,
    wide: bool,
    kernel: KernelChoice,
) -> jax.Array:
    """Adds partial Gram matrices and solves the Adasum tree for the rows' weights.

    Args:
        partials: `uint32[K, leaves, W]`, the results of `gram` on K slices of the same leaves.
            Leaves are independent of each other, and one of all-zero words is a leaf of zeros.
        counts: `float32[leaves, rows]`, since leaves may stem from different runs of rows.
        rows: The number of rows that `gram` saw.
        wide: Whether some block that `gram` saw was float64.
        kernel: The choice that `gram` was given.

    Returns:
        `uint32[leaves, V]`, for `weighted_sum`.
    """
    shape, words = partials.shape, partial_words(rows)
    if len(shape) != 3 or not shape[0] or shape[2] != words or partials.dtype != jnp.uint32:
        raise ValueError(
            f"The partials have type {partials.dtype}{list(shape)}; for {rows} rows they must be "
            f"uint32[K, leaves, {words}], with K at least 1."
        )
    return _run(
        "solve",
        kernel,
        partials,
        _checked_counts(counts, shape[1], rows),
        rows=rows,
        wide=bool(wide),
    )


def weighted_sum(
    weights: jax.Array, blocks: Sequence[Block], *, kernel: KernelChoice
) -> list[jax.Array]:
    """Each block's rows added with each leaf's weights, as `[m]`."""
    if not (blocks := checked(blocks)):
        return []
    shape = (count_leaves(blocks), weight_words(blocks[0].rows))
    if weights.shape != shape or weights.dtype != jnp.uint32:
        raise ValueError(
            f"The weights have type {weights.dtype}{list(weights.shape)}; these blocks call for "
            f"uint32{list(shape)}."
        )
    return _run("weighted_sum", kernel, weights, blocks)


def adasum(
    blocks: Sequence[Block],
    counts: jax.Array | None = None,
    *,
    group: int | None = None,
    kernel: KernelChoice,
) -> list[jax.Array]:
    """Adasum of each run of `group` rows (by default all `n`), as `[ceil(n / group), m]`."""
    if group is not None and group < 1:
        raise ValueError(f"A group of {group} rows is empty; use 1 or more.")
    if not (blocks := checked(blocks)):
        return []
    rows = blocks[0].rows
    return _run(
        "adasum", kernel, blocks, _checked_counts(counts, rows), group=min(group or rows, rows)
    )


def pair(
    blocks: Sequence[Block],
    swapped: jax.Array,
    counts: jax.Array | None = None,
    *,
    kernel: KernelChoice,
) -> list[jax.Array]:
    """Adasum of the pieces `(mine, theirs)` as `[m]`, in the memory of `theirs` if dtypes agree.

    Two partners get the same bits when `swapped` is true on exactly one of them. `counts` are in
    the order of the pieces.
    """
    if not (blocks := checked(blocks)):
        return []
    if any([piece.shape[0] for piece in block.pieces] != [1, 1] for block in blocks):
        raise ValueError("pair needs blocks of two pieces with one row each.")
    return _run("pair", kernel, blocks, swapped, _checked_counts(counts, 2))


def _checked_counts(counts: jax.Array | None, *shape: int) -> jax.Array | None:
    if counts is not None and (counts.shape != shape or counts.dtype != jnp.float32):
        raise ValueError(
            f"The counts have type {counts.dtype}{list(counts.shape)}; these operands call for "
            f"float32{list(shape)}."
        )
    return counts


def _run(name: str, kernel: KernelChoice, *operands: Any, **options: Any) -> Any:
    platforms = native_platforms(kernel)
    twin = None if kernel == "native" else getattr(portable, name)
    return dispatch(getattr(custom_calls, name), platforms, twin, tuple(options.items()), operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def dispatch(
    custom_call: Callable[..., Any],
    platforms: tuple[str, ...],
    twin: Callable[..., Any] | None,
    options: tuple[tuple[str, Any], ...],
    operands: tuple[Any, ...],
) -> Any:
    """Lowers to `custom_call`, which takes the platform first, on `platforms`, else to `twin`."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(operands)))

    def vary(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying_axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    def branch(function: Any, *first: str) -> Any:
        return lambda: jax.tree.map(vary, function(*first, *operands, **dict(options)))

    operands = jax.tree.map(vary, operands)
    default = branch(twin) if twin else None
    if default and not platforms:
        return default()
    native = {platform: branch(custom_call, platform) for platform in platforms}
    return lax.platform_dependent(default=default, **native)


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
