"""Digests that tell whether random-access data is what it was, at a bounded cost.

Every field gets the digest of a fixed sample of rows, which reads about as much as a large batch.
Fields that are in memory, or small as labels usually are, also get that of all their rows.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import jax
import numpy as np

from fnpar._trees import PyTree, named_leaves
from fnpar.loop.feeds.batches import count_examples
from fnpar.loop.feeds.sources import Examples

Fingerprint = dict[str, dict[str, str]]
"""For each field, digests by what they cover. Those that two fingerprints both have must agree."""

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 1 << 27
_READ_TWICE = 128
_WHOLE_BYTES = 1 << 29
_WHOLE_LIST = 1 << 14
_PART_BYTES = 1 << 22
# As devices hold them, so that a source of Python's numbers is the same as its arrays.
_NARROWED = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32}


def fingerprint(rows: PyTree) -> Fingerprint:
    """Of what `as_rows` gives. A field that differs at each reading, being augmented, has none."""
    rows = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, rows)
    count, each = count_examples(rows), _row_bytes(rows)
    sample = _spread(count, min(_SAMPLE_ROWS, max(_SAMPLE_BYTES // each, 2)))
    head, tail = np.split(sample, [_READ_TWICE])
    first, again, rest = (_digests(rows, indices, each) for indices in (head, head, tail))
    found = {
        name: {"sample": digest + rest.get(name, "")} if digest == again[name] else {}
        for name, digest in first.items()
    }
    if len(sample) < count:
        for name, kind, digest in _of_all_rows(rows, count):
            if found.get(name):
                found[name][kind] = digest
    return found


def changed_fields(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in {**before, **now}
        if not (name in before and name in now)
        or any(now[name].get(kind, digest) != digest for kind, digest in before[name].items())
    ]


def joined(fingerprints: list[Fingerprint]) -> Fingerprint:
    """One for a job. If its processes hold the same data, their number does not show."""

    def digests(name: str, kind: str) -> str:
        return " ".join(sorted({own.get(name, {}).get(kind, "") for own in fingerprints}))

    return {name: {x: digests(name, x) for x in kinds} for name, kinds in fingerprints[0].items()}


def _spread(count: int, size: int) -> np.ndarray:
    """The first row, the last, and one from each stretch between, at no period of the data's."""
    if count <= size:
        return np.arange(count)
    edges = np.array([count * i // size for i in range(size + 1)])
    # NumPy promises the legacy generator's stream for ever.
    chosen = np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64)
    chosen[[0, -1]] = 0, count - 1
    return chosen


def _of_all_rows(rows: PyTree, count: int) -> Iterator[tuple[str, str, str]]:
    if isinstance(rows, Examples):
        each = _row_bytes(rows)
        if rows.is_list and count <= min(_WHOLE_LIST, _WHOLE_BYTES // each):
            yield from ((name, "all", x) for name, x in _digests(rows, range(count), each).items())
        return
    sized = [(_row_bytes(leaf), name, leaf) for name, leaf in named_leaves(rows)]
    left = _WHOLE_BYTES
    for each, name, leaf in sorted(sized, key=lambda entry: entry[:2]):
        if isinstance(own := getattr(leaf, "digest", None), str):  # A reader's, from its own pass.
            yield name, "reader", own
        elif _is_in_memory(leaf) or (
            hasattr(leaf, "__array__") and (left := left - each * count) >= 0
        ):
            yield from ((name, "all", x) for x in _digests(leaf, range(count), each).values())


def _is_in_memory(leaf: Any) -> bool:
    """Not if it is mapped from a file, or is a view that repeats its values."""
    if not isinstance(leaf, np.ndarray):
        return False
    owner = leaf if leaf.base is None else leaf.base
    return isinstance(owner, np.ndarray) and owner.flags.owndata and leaf.nbytes <= owner.nbytes


def _digests(rows: PyTree, indices: np.ndarray | range, row_bytes: int) -> dict[str, str]:
    hashes: dict[str, Any] = collections.defaultdict(google_crc32c.Checksum)
    step = max(_PART_BYTES // row_bytes, 1)
    for start in range(0, len(indices), step):
        part = indices[start : start + step]
        part = np.arange(part.start, part.stop) if isinstance(part, range) else part
        for name, values in _read(rows, part):
            hashes[name].update(values.reshape(-1).view(np.uint8))
    return {name: found.digest().hex() for name, found in hashes.items()}


def _row_bytes(rows: PyTree) -> int:
    return max(sum(values.nbytes for _, values in _read(rows, np.arange(1))), 1)


def _read(rows: PyTree, indices: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in named_leaves(jax.tree.map(lambda leaf: leaf[indices], rows)):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, _NARROWED.get(values.dtype.name))
        yield name, values
