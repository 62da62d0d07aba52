"""The types by which a checked `shard_map` tracks which values differ between devices."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def varying_axes(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def as_varying(x: Any, names: tuple[Hashable, ...]) -> Any:
    missing = tuple(name for name in names if name not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def as_invariant(x: jax.Array, names: tuple[Hashable, ...]) -> jax.Array:
    """Types `x` as equal on all devices along `names`. The caller vouches that it is.

    JAX has no such cast, and cannot see that two partners who swapped vectors computed the same
    result; proving it by another collective would double the traffic.
    """
    return _invariant_p.bind(x, names=names) if varying_axes(x) & set(names) else x


def _drop_axes(aval: Any, *, names: tuple[Hashable, ...]) -> Any:
    kind = aval.manual_axis_type
    return aval.update(manual_axis_type=kind.update(varying=kind.varying - set(names)))


_invariant_p = Primitive("fnpar_as_invariant")
_invariant_p.def_abstract_eval(_drop_axes)
mlir.register_lowering(_invariant_p, lambda _, x, *, names: [x])
batching.defvectorized(_invariant_p)
