"""Every example once, in global batches of one size, each with a mask of its real rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cluster import together
from fnpar.loop.feeds.batches import count_examples, global_batch, local_blocks, read_batches
from fnpar.loop.feeds.cursor import close_if_ours
from fnpar.loop.feeds.parts import check_parts, describe_part, read_part
from fnpar.loop.feeds.sources import as_rows, is_stream
from fnpar.step import TrainState

Masked = Generator[tuple[PyTree, np.ndarray], None, None]


def masked_batches(data: Any, most: int, state: TrainState) -> Masked:
    batches = _streamed if is_stream(data) else _indexed
    return batches(data, most, state.mesh, state.layout.per_device)


def _indexed(data: Any, most: int, mesh: Mesh, replicas_a_device: int) -> Masked:
    """Batches of up to `most` rows of random-access data, the last padded with its last example."""
    rows = as_rows(data)
    examples, replicas = count_examples(rows), mesh.shape["data"] * replicas_a_device
    size = min(most, -(-examples // replicas) * replicas)
    starts = range(0, examples, size)
    indices = (np.minimum(np.arange(start, start + size), examples - 1) for start in starts)
    with contextlib.closing(read_batches(rows, indices, mesh)) as batches:
        for start, batch in zip(starts, batches, strict=True):
            yield batch, np.arange(start, start + size) < examples


def _streamed(data: Iterable[Any], most: int, mesh: Mesh, replicas_a_device: int) -> Masked:
    """Batches of up to `most` rows from each process's own iterable, until all have ended.

    A process that has ended goes on with padding, since every batch takes all of them.
    """
    devices, blocks = mesh.shape["data"], len(local_blocks(mesh))
    with contextlib.closing(_pieces(data, most // devices * blocks)) as pieces:
        piece: PyTree = None

        def advance() -> int:
            nonlocal piece
            piece, count = next(pieces, (piece, 0))
            if piece is None:
                where = f" on rank {jax.process_index()}" if jax.process_count() > 1 else ""
                raise UsageError(
                    f"The data gives no batch{where}. An iterator can be read only once; pass a "
                    "new one to each evaluation, or the iterable that it came from."
                )
            return count

        per_device, first = 0, True
        while any(counts := together(advance, list)):
            per_device = max(
                per_device, -(-max(counts) // (blocks * replicas_a_device)) * replicas_a_device
            )
            own = _padded(piece, per_device * blocks)
            parts = together(functools.partial(describe_part, own, mesh, first=first), list)
            check_parts(parts, first=first)
            real = np.zeros((devices, per_device), bool)
            for part, count in zip(parts, counts, strict=True):
                real[part["blocks"]] = np.arange(blocks * per_device).reshape(blocks, -1) < count
            yield global_batch(own, mesh), real.ravel()
            first = False


def _pieces(data: Iterable[Any], most: int) -> Generator[tuple[PyTree, int], None, None]:
    iterator = iter(data)
    try:
        for number, item in enumerate(iterator, 1):
            batch, rows = read_part(item, f"Batch {number}")
            for start in range(0, rows, most):
                indices = np.arange(start, min(start + most, rows))
                yield _take(batch, indices), len(indices)
    finally:
        close_if_ours(iterator, data)


def _padded(batch: PyTree, size: int) -> PyTree:
    return _take(batch, np.minimum(np.arange(size), count_examples(batch) - 1))


def _take(batch: PyTree, indices: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[indices], batch)
