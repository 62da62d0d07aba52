"""A quick comparison of a native kernel with the portable path, on the device itself."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from fnpar.kernels import custom_calls, portable
from fnpar.kernels.blocks import Block

# Enough rows for every kind of tile; leaves that are empty, misaligned, and of several chunks.
_ROWS = 10
_COUNTS = np.arange(_ROWS, dtype=np.float32) % 4 + 1
_CASES = (
    (jnp.float32, (3, 0, 20_001), 1e-4),
    (jnp.bfloat16, (1_000,), 2e-2),
    (jnp.float16, (77,), 4e-3),
)


def failure(platform: str) -> str | None:
    """What went wrong when the kernel ran on the default device, or None if nothing did."""
    # The caller may be tracing. Another thread sees neither its traces nor its mesh.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_compare, platform).result()
        except (RuntimeError, ValueError) as error:  # As jaxlib reports a failed launch.
            return f"a trial run failed with {type(error).__name__}: {error}"


def _compare(platform: str) -> str | None:
    random = np.random.default_rng(0)
    blocks = []
    for dtype, sizes, _ in _CASES:
        rows = jax.device_put(random.normal(1, 1, (_ROWS, sum(sizes))).astype(dtype))
        blocks.append(Block((rows,), sizes, rows.dtype))
    ours = jax.jit(functools.partial(_native, platform))(blocks)
    whole, pairs, counted = jax.jit(_portable)(blocks)
    targets = whole, counted, counted, pairs, whole
    for (name, results), expected in zip(sorted(ours.items()), targets, strict=True):
        for result, target, (_, _, tolerance) in zip(results, expected, _CASES, strict=True):
            have, want = (np.asarray(x).astype(np.float64).ravel() for x in (result, target))
            error = np.abs(have - want).max() / np.abs(want).max()
            if not error <= tolerance:
                return (
                    f"in a trial run its {name} of {result.dtype} differed from the portable "
                    f"path's by {error:.1e}"
                )
    return None


def _native(platform: str, blocks: list[Block]) -> dict[str, list[jax.Array]]:
    partials = custom_calls.gram(platform, blocks)[None]
    weights = custom_calls.solve(platform, partials, rows=_ROWS, wide=False)
    counts = jnp.tile(_COUNTS, (len(weights), 1))
    counted = custom_calls.solve(platform, partials, counts, rows=_ROWS, wide=False)
    return {
        "adasum": custom_calls.adasum(platform, blocks, group=_ROWS),
        "counted adasum": custom_calls.adasum(platform, blocks, counts[0], group=_ROWS),
        "counted sum": custom_calls.weighted_sum(platform, counted, blocks),
        "pair": custom_calls.pair(platform, _first_two(blocks), jnp.array(False)),
        "weighted sum": custom_calls.weighted_sum(platform, weights, blocks),
    }


def _portable(blocks: list[Block]) -> tuple[list[jax.Array], ...]:
    return (
        portable.adasum(blocks, group=_ROWS),
        portable.adasum(_first_two(blocks), group=2),
        portable.adasum(blocks, jnp.asarray(_COUNTS), group=_ROWS),
    )


def _first_two(blocks: list[Block]) -> list[Block]:
    return [Block((b.pieces[0][:1], b.pieces[0][1:2]), b.sizes, b.dtype) for b in blocks]
