"""Arrays that have not changed since the last save, whose files the next step shares.

Every step stays complete in itself: it gets hard links, or in a bucket the service's own copies.
What has changed is found on the devices, so frozen weights do not even travel to the host. Damage
to a linked file reaches all those steps, but the run's first state has the same arrays to stand in.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from fnpar.checkpoints import arrays, paths
from fnpar.checkpoints.contents import Item, live_arrays
from fnpar.checkpoints.manifest import Manifest
from fnpar.cluster import agreement
from fnpar.step import checksum

_LEAST_BYTES = 1 << 14  # Of an array that is worth a look.
_CORNER = 32
_MOST_GUESSES = 8

Parts = dict[str, dict[str, str]]  # As in a manifest.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The parts of a step, by their folders: those that it has been given, and those to write."""

    shared: Parts = dataclasses.field(default_factory=dict)
    new: Parts = dataclasses.field(default_factory=dict)

    def writer(self, folder: epath.Path, item: Item) -> arrays.Writer:
        def places(parts: Parts) -> dict[str, str]:
            start = f"{folder.name}/"
            ours = (part for part in parts if part.startswith(start))
            return {name: part.removeprefix(start) for part in ours for name in parts[part]}

        return arrays.Writer(folder, item, places(self.new), places(self.shared))


class Watch:
    """Follows the large arrays of a run from save to save. All processes make the same calls."""

    def __init__(self, saved: Parts | None = None) -> None:
        self._digests = _by_key(saved or {})
        self._first_corners: dict[str, str] = {}
        self._corners: dict[str, str] = {}
        self._trained: set[str] = set()

    def begin(self, items: Mapping[str, Item]) -> None:
        """Looks at a new run's state, so that its first save can already tell what is frozen."""
        doubtful = {key: x for key, x, guess in _large(items) if not guess and _is_on_mesh(x)}
        self._first_corners = _digests(doubtful, corner=True)

    def steady(self, items: Mapping[str, Item]) -> list[tuple[str, dict[str, str]]]:
        """Groups of arrays that are likely to stay as they are, each with its item and digests.

        Such an array has not changed since the last save, or is in `extras` and saved for the first
        time. Parameters are seldom frozen, so of those a corner is compared first.
        """
        large = {key: x for key, *x in _large(items) if key not in self._trained}
        doubtful = (k for k, (_, guess) in large.items() if not guess and k not in self._digests)
        for key, corner in _digests({key: large[key][0] for key in doubtful}, corner=True).items():
            if self._corners.get(key, corner) != corner:
                self._trained.add(key)
            if self._corners.get(key, self._first_corners.get(key)) != corner:
                del large[key]
            self._corners[key] = corner
        digests = _digests({key: value for key, (value, _) in large.items()}, corner=False)
        guesses = {key: large[key][1] for key in digests if key not in self._digests}
        if len(set(guesses.values())) > _MOST_GUESSES:
            guesses = dict.fromkeys(guesses, "extras")
        groups: dict[Any, dict[str, str]] = collections.defaultdict(dict)
        for key, digest in digests.items():
            if self._digests.get(key, digest) == digest:
                item, _, name = key.partition("/")
                groups[item, guesses.get(key)][name] = digest
        self._digests |= digests
        return [(item, group) for (item, _), group in groups.items()]


class Base:
    """On process 0: the step that was last saved or verified, as its files were at that time."""

    def __init__(self, folder: epath.Path, about: Manifest) -> None:
        self._folder, self.about, self._stamps = folder, about, {}
        with contextlib.suppress(OSError):
            self._stamps = {part: paths.stamps(folder / part) for part in about.parts}

    def share(self, draft: epath.Path, steady: list[tuple[str, dict[str, str]]]) -> Parts:
        """Gives `draft` each part whose arrays and files are unchanged, if the storage can."""
        now = {(item, *pair) for item, digests in steady for pair in digests.items()}
        shared = {}
        for part, stamps in self._stamps.items():
            digests, source = self.about.parts[part], self._folder / part
            if all((part.partition("/")[0], *pair) in now for pair in digests.items()):
                try:
                    if paths.stamps(source) == stamps:
                        paths.clone(source, draft / part, stamps)
                        shared[part] = digests
                except OSError:  # A mounted bucket has no links. The part is then written again.
                    (draft / part).rmtree(missing_ok=True)
        return shared


def plan(step: int, steady: list[tuple[str, dict[str, str]]], shared: Parts) -> Plan:
    """Puts each group's arrays that are not among the `shared` ones in a new part."""
    present = {(part.partition("/")[0], name) for part in shared for name in shared[part]}
    new = {}
    for number, (item, digests) in enumerate(steady):
        if rest := {name: x for name, x in digests.items() if (item, name) not in present}:
            new[f"{item}/{arrays.part_name(step, number)}"] = rest
    return Plan(shared, new)


def stand_ins(parts: Parts, values: Mapping[str, Any]) -> dict[str, list[str]]:
    """The parts whose arrays are all among `values`, with their keys there: "item/name".

    All processes call it together.
    """
    there = {key: values[key] for key in _by_key(parts) if _is_on_mesh(values.get(key))}
    digests = _digests(there, corner=False).items()
    saved = {part: _by_key({part: parts[part]}) for part in parts}
    return {part: list(wanted) for part, wanted in saved.items() if wanted.items() <= digests}


def _by_key(parts: Parts) -> dict[str, str]:
    return {
        f"{part.partition('/')[0]}/{name}": digest
        for part, digests in parts.items()
        for name, digest in digests.items()
    }


def _is_on_mesh(value: Any) -> bool:
    return bool(live_arrays(value)) and isinstance(value.sharding, jax.NamedSharding)


def _large(items: Mapping[str, Item]) -> Iterator[tuple[str, jax.Array, str | None]]:
    """Each with a key, and if it is in `extras`, the entry there with which it may be frozen."""
    for name, item in items.items():
        for value, leaf, field in zip(item.values, item.leaves, item.fields, strict=True):
            size = value.size * value.dtype.itemsize
            if field in ("params", "model_state", "extras") and size >= _LEAST_BYTES:
                entry = leaf["path"][: leaf["path"].index(field) + 2] if field == "extras" else []
                yield f"{name}/{leaf['array']}", value, "/".join(entry) or None


def _digests(values: Mapping[str, Any], *, corner: bool) -> dict[str, str]:
    found = {}
    for key, value in values.items():
        sizes = value.shape
        if corner:  # An axis that is split stays whole, so that nothing moves between devices.
            shard = value.sharding.shard_shape(sizes)
            sizes = tuple(
                min(n, _CORNER) if n == m else n for n, m in zip(sizes, shard, strict=True)
            )
        with jax.set_mesh(value.sharding.mesh):
            sums = np.asarray(_sums(value, sizes).addressable_data(0))
        found[key] = f"{value.dtype}{list(value.shape)} {sums[0]:08x}{sums[1]:08x}"
    return agreement.broadcast(found) if found else {}


@functools.partial(jax.jit, static_argnums=1)
def _sums(value: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    part = value[
        tuple(slice(None if n == m else n) for n, m in zip(sizes, value.shape, strict=True))
    ]
    return jnp.stack([checksum(part), checksum(part, second=True)])
