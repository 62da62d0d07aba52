"""A step's metrics on their way from the devices to `metrics.jsonl`."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import is_local
from fnpar.loop.logs import fields
from fnpar.loop.logs.folder import write_atomically

Record = dict[str, Any]

# A further name would refuse metrics that work today, so new fields go under "fnpar".
OWN_FIELDS = ("step", "examples", "seconds", "eval", "fnpar", *fields.NAMES)


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: lists for arrays, and None for NaN and the infinities."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    leaves = jax.tree.leaves_with_path(value)
    if leaves and leaves[0][1] is value:
        return str(value)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): plain(x) for path, x in leaves}


def scalars(values: Any, prefix: str = "") -> dict[str, float]:
    """The single numbers in nested dicts of `plain` values, under names such as "eval/loss"."""
    found: dict[str, float] = {}
    for name, value in values.items() if isinstance(values, dict) else ():
        if value is None or isinstance(value, int | float):
            found[prefix + name] = math.nan if value is None else float(value)
        else:
            found |= scalars(value, f"{prefix}{name}/")
    return found


def readable(metrics: PyTree) -> PyTree:
    """`metrics` with per-replica values gathered, so that every process can read all of it."""

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_replicated or leaf.is_fully_addressable:
            return leaf
        assert isinstance(leaf.sharding, NamedSharding)
        return _replicator(leaf.sharding.mesh)(leaf)

    return jax.tree.map(gather, metrics)


@functools.cache
def _replicator(mesh: jax.sharding.Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))


def check_names(metrics: PyTree) -> None:
    """Refuses metrics that could not become the fields of a record."""
    if metrics is None:
        return
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f"The step's metrics are of type {type(metrics).__name__}, but fit logs them by name; "
            "return a dict such as {'loss': loss}."
        )
    for name in OWN_FIELDS:
        if name in metrics:
            raise UsageError(f"fit reserves {name!r} in its log; give the metric another name.")


class Backlog:
    """Records whose metrics the devices may still be computing, oldest first."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Record] = collections.deque()

    def add(self, record: Record) -> None:
        for leaf in _arrays(record):
            leaf.copy_to_host_async()
        self._waiting.append(record)

    def take(self, *, wait: bool) -> Iterator[Record]:
        """The records that are ready, as plain values; or with `wait`, all of them."""
        while self._waiting and (wait or all(x.is_ready() for x in _arrays(self._waiting[0]))):
            yield plain(fields.unpacked(self._waiting.popleft()))


def _arrays(record: Record) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves([*record.values()]) if isinstance(leaf, jax.Array)]


class MetricsFile:
    """`metrics.jsonl`, with one line for each step however often the run is killed.

    Opening it drops what an earlier attempt wrote beyond the step that is resumed, a torn last line
    included. Calling `sync` before each checkpoint ensures that the lines up to it are all there.
    """

    def __init__(self, path: epath.Path, *, resume_at: int) -> None:
        self._path = path
        earlier = path.read_bytes() if path.exists() else b""
        kept = _length_up_to(earlier, resume_at)
        self.dropped_lines = earlier.count(b"\n", kept)
        # An object store cannot append, so there the whole file is written at each `sync`.
        self._whole = None if is_local(path) else bytearray(earlier[:kept])
        if self._whole is None:
            self._file = open(path, "ab")  # noqa: SIM115
            self._file.truncate(kept)

    def write(self, record: Record) -> None:
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        if self._whole is None:
            with naming(self._path):
                self._file.write(line)
                self._file.flush()
        else:
            self._whole += line

    def sync(self) -> None:
        if self._whole is None:
            with naming(self._path):
                os.fsync(self._file.fileno())
        else:
            write_atomically(self._path, bytes(self._whole))

    def close(self) -> None:
        if self._whole is None:
            with naming(self._path):
                self._file.close()
        else:
            self.sync()


@contextlib.contextmanager
def naming(path: epath.Path) -> Iterator[None]:
    """Adds the log's name and a remedy to an error in writing it."""
    try:
        yield
    except OSError as error:
        remedy = f"{error.strerror}; make room, and the run resumes from its last checkpoint"
        raise OSError(error.errno, remedy, str(path)) from None


def _length_up_to(content: bytes, step: int) -> int:
    """The length of `content` through its last whole line that is not beyond `step`."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        try:
            if json.loads(content[start:end])["step"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass
        end = start
    return end
