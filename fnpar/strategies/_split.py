"""Parameters that the user's own `shard_map` splits over other axes than the replicas'."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, named_leaves
from fnpar.collectives import (
    STATE_THEM,
    STEP_AXES,
    Axes,
    Names,
    Shard,
    axes_of,
    is_bound,
    stacked_leaves,
    varying_axes,
)
from fnpar.rules import name_of
from fnpar.strategies._base import Strategy
from fnpar.strategies._probes import first_partial_result


def shards_of(grads: PyTree, param_specs: PyTree, replicas: Names) -> tuple[Shard, ...]:
    """How each leaf is split, or nothing if none is.

    Without specs, a checked `shard_map` tells by its types. Under an unchecked one every leaf
    counts as split in every way, which gives Adasum and the mean the same result if it is not.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = [n for n in mesh.manual_axes if n not in replicas]
    others = [n for n in others if mesh.shape[n] > 1 or _checked(n)]  # Types vary over any axis.
    if is_bound(STEP_AXES[1]):  # A parallel step sees whole leaves.
        others = []
    leaves, specs = jax.tree.leaves(grads), _for_each_leaf(param_specs, grads, replicas)
    shards = []
    for leaf, spec in zip(leaves, specs, strict=True):
        if param_specs is not None:
            shards.append(Shard.of(jnp.shape(leaf), spec, others))
            continue
        split = tuple(n for n in others if n in varying_axes(leaf) or not _checked(n))
        shards.append(Shard(jnp.shape(leaf), split, split))
    return tuple(shards) if any(shard.split for shard in shards) else ()


def require_whole_result(
    strategy: Strategy,
    update: Callable[[PyTree, PyTree], PyTree],
    grads: PyTree,
    params: PyTree,
    shards: tuple[Shard, ...],
    axes: Axes,
    *,
    stated: bool,
) -> None:
    """Refuses a strategy whose `update` would give other results on other meshes."""
    shards = tuple(
        own._replace(split=tuple(n for n in own.split if lax.axis_size(n) > 1)) for own in shards
    )
    if not any(shard.split for shard in shards):
        return
    if not stated:
        _require_no_specs(strategy, grads, shards)
    if found := first_partial_result(update, grads, params, shards, axes.size):
        axis, operation = found
        raise UsageError(
            f"The optimizer or the rule applies {operation} to a leaf, as clipping by a norm, "
            f"LAMB, Muon and added noise do, but would see only this device's part along {axis!r}. "
            f"Call update in a shard_map with axis_names={set(axes.mesh)}, in which leaves are "
            "whole; or have it add up its sums with jax.lax.psum over that axis. "
            f"{'' if stated else STATE_THEM}".strip()
        )


def _require_no_specs(strategy: Strategy, grads: PyTree, shards: tuple[Shard, ...]) -> None:
    if strategy.rule is None:
        return
    marks = stacked_leaves(strategy.rule.stacked, grads)
    for (path, _), shard, is_stack in zip(named_leaves(grads), shards, marks, strict=True):
        # Whether other devices hold other layers; and whether they hold copies, for a norm.
        for axis in shard.split[:1]:
            if is_stack or (strategy.rule.name == "adascale" and not _checked(axis)):
                raise UsageError(
                    f"{strategy.name} must know more of the leaf {path}, which may be split over "
                    f"{axis!r}. {STATE_THEM}"
                )


def spec_by_name(name: str, param_specs: PyTree) -> PartitionSpec | None:
    """For a parameter as a compressor's state names it."""
    specs = {name_of(path): x for path, x in jax.tree.leaves_with_path(param_specs, _is_spec)}
    prefixes = [x for x in specs if not x or f"{name}/".startswith(f"{x}/")]
    return specs.get(max(prefixes, key=len, default=""))


def spec_in_state(path: tuple[Any, ...], rank: int, param_specs: PyTree) -> PartitionSpec:
    """For a leaf of an optimizer's state: the spec of the parameter whose path lies in its own."""
    specs = dict(jax.tree.leaves_with_path(param_specs, is_leaf=_is_spec))
    parts = (path[i:end] for end in range(len(path), -1, -1) for i in range(end))
    spec = next((specs[part] for part in (*parts, ()) if part in specs), None)
    return spec if spec and len(spec) <= rank else PartitionSpec()


def _for_each_leaf(param_specs: PyTree, grads: PyTree, replicas: Names) -> list[PartitionSpec]:
    specs, structure = flatten(param_specs, is_leaf=_is_spec)
    try:
        subtrees = structure.flatten_up_to(grads)
    except ValueError as error:
        raise UsageError(f"param_specs must be a prefix of the parameters' tree. {error}") from None
    known = jax.sharding.get_abstract_mesh().axis_names
    for spec in specs:
        if not _is_spec(spec):
            raise UsageError(f"param_specs holds {spec!r}, which is not a PartitionSpec.")
        for name in axes_of(spec or PartitionSpec()):
            if name in replicas or name not in known:
                raise UsageError(
                    f"param_specs splits a leaf over {name!r}, but may name only the mesh's axes "
                    f"other than the replicas': {[n for n in known if n not in replicas]}."
                )
    pairs = zip(specs, subtrees, strict=True)
    return [spec or PartitionSpec() for spec, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _is_spec(node: Any) -> bool:
    return node is None or isinstance(node, PartitionSpec)


def _checked(axis: Hashable) -> bool:
    return bool(varying_axes(lax.axis_index(axis)))
