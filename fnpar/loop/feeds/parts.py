"""The part of a batch that one process's iterator gives, and whether the processes' parts fit."""

from __future__ import annotations

import itertools
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import numpy as np
from jax.sharding import Mesh

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.loop.feeds.batches import count_examples, local_blocks
from fnpar.loop.feeds.sources import as_arrays, describe_form


class Part(TypedDict):
    """What a process tells the others of its part."""

    form: str
    blocks: list[int]  # Its positions on the "data" axis.
    checksum: int | None


def read_part(batch: Any, what: str) -> tuple[PyTree, int]:
    """What an iterator gave, as NumPy arrays, and the number of their rows."""
    arrays = as_arrays(batch, what)
    if all(x.shape[:1] == (0,) for x in jax.tree.leaves(arrays)):
        return arrays, 0
    try:
        return arrays, count_examples(arrays)
    except UsageError:
        raise UsageError(
            f"{what} has {describe_form(arrays)}. An iterator must give batches, in which every "
            "array has one row for each example; batch it first."
        ) from None


def checksum(arrays: PyTree) -> int:
    total = 0
    for leaf in jax.tree.leaves(arrays):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


def describe_part(arrays: PyTree, mesh: Mesh, *, first: bool) -> Part:
    """The values are summed up for the first batch, and where a replica spans processes."""
    blocks = local_blocks(mesh)
    spanning = len(blocks) * mesh.size > len(mesh.local_devices) * mesh.shape["data"]
    summed = jax.process_count() > 1 and (first or spanning)
    return Part(
        form=describe_form(arrays), blocks=blocks, checksum=checksum(arrays) if summed else None
    )


def check_parts(parts: Sequence[Part], *, first: bool) -> None:
    """Refuses the parts of one batch, in order of rank, unless they make a sound global batch."""
    holders: dict[int, int] = {}
    for rank, part in enumerate(parts):
        if part["form"] != parts[0]["form"]:
            raise UsageError(
                f"Rank {rank}'s batch has {part['form']}, but rank 0's has {parts[0]['form']}. "
                "At each step all processes need batches of the same types and shapes."
            )
        for block in part["blocks"]:
            if parts[other := holders.setdefault(block, rank)] != part:
                raise UsageError(
                    f"Ranks {other} and {rank} hold shards of the same replica, but their "
                    "iterators give different batches. Split the data by fnpar.local_rows and not "
                    "by rank, or pass a random-access source."
                )
    if first and any(
        a["checksum"] == b["checksum"] and a["blocks"] != b["blocks"]
        for a, b in itertools.pairwise(parts)
    ):
        warn(
            "The iterators of several processes begin with the same batch, so examples will count "
            "more than once. Give each process its own share of the data."
        )


def warn(message: str) -> None:
    """On every process, so that all fail together where warnings are errors."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
