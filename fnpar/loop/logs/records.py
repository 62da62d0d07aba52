"""A step's metrics as values that every process can read and JSON can hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.loop.logs import fields

Record = dict[str, Any]

# A further name would refuse metrics that work today, so new fields travel under "fnpar",
# and are logged under their own names unless a metric has taken those.
OWN_FIELDS = ("step", "examples", "seconds", "eval", "fnpar", *fields.NAMES)


def jsonable(value: Any) -> Any:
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
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    leaves = jax.tree.leaves_with_path(value)
    if leaves and leaves[0][1] is value:
        return str(value)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): jsonable(x) for path, x in leaves
    }


def scalars(values: Any) -> dict[str, float]:
    """The single numbers in nested dicts, under names such as "eval/loss"."""

    def walk(node: Any, *names: str) -> Iterator[tuple[str, float]]:
        if isinstance(node, dict):
            for name, child in node.items():
                yield from walk(child, *names, name)
        elif names and isinstance(node, int | float | None):
            yield "/".join(names), math.nan if node is None else float(node)

    return dict(walk(jsonable(readable(values))))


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
