"""Builds blocks from NumPy leaves, and takes results apart again."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fnpar import kernels
from fnpar.kernels.blocks import DTYPES
from tests import reference

NATIVE_SOURCES = Path(kernels.__file__).parent / "native"
TOLERANCE = {"float32": 1e-5, "bfloat16": 8e-3, "float16": 2e-3, "float64": 1e-12}


def random_leaves(rows, sizes, dtype="float32", seed=0):
    """Rows that share a direction, at a different scale in each leaf."""
    rng = np.random.default_rng(seed)
    leaves = [rng.normal(size=(rows, size)) + 2 + rng.normal(size=size) for size in sizes]
    return [(leaf * rng.uniform(0.1, 4)).astype(jnp.dtype(dtype)) for leaf in leaves]


def block(leaves, cuts=(), wire=()):
    """Packs `leaves`, cuts the rows at `cuts`, and views the pieces in `wire` as integers."""
    pieces = np.split(np.concatenate(leaves, axis=1), cuts)
    dtype = pieces[0].dtype
    pieces = [x.view(f"u{dtype.itemsize}") if i in wire else x for i, x in enumerate(pieces)]
    return kernels.Block(tuple(pieces), tuple(leaf.shape[1] for leaf in leaves), dtype)


def assert_is_adasum(result, leaves):
    result = np.asarray(result).view(leaves[0].dtype)
    parts = np.split(result, np.cumsum([leaf.shape[1] for leaf in leaves])[:-1])
    for part, leaf in zip(parts, leaves, strict=True):
        error = reference.relative_error(part, reference.adasum(leaf), leaf)
        assert error <= TOLERANCE[leaf.dtype.name], (leaf.shape, leaf.dtype)


def in_three_steps(ops, blocks):
    wide = any(b.dtype == np.float64 for b in blocks)
    weights = ops.solve(ops.gram(blocks)[None], rows=blocks[0].rows, wide=wide)
    return ops.weighted_sum(weights, blocks)


def awkward_leaves(rows, size):
    """A leaf of each format, whose values and results run from subnormal to nearly the largest."""
    rng = np.random.default_rng(rows)
    leaves = []
    for dtype in DTYPES:
        info = jnp.finfo(dtype)
        top = min(info.maxexp - 6, 400)
        scales = 2.0 ** rng.integers(info.minexp - info.nmant, top, size)
        scales[::2] = 2.0**top
        leaves.append((rng.normal(1, 1, (rows, size)) * scales).astype(dtype))
    return leaves


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]
