"""Runs a rule, which a step gives whole leaves, on each device's shards of them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from fnpar._trees import PyTree, flatten
from fnpar.collectives import Axes, AxisName, Shard, dividing, holding, split_like
from fnpar.rules._base import Combine
from fnpar.rules._states import compressor_specs, names_in


def in_shards(combine: Combine, *, gathers: bool = False) -> Combine:
    """`combine` then runs as in a user's own `shard_map`: every axis is manual, under `holding`.

    With `gathers`, each device of a replica gets the whole leaves instead.
    """

    def sharded(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        known, (leaves, structure) = Axes.of(axis_name).leaves, flatten(tree)
        if not (leaves and known):
            return combine(tree, state, axis_name=axis_name, weight=weight)
        mesh, whole = jax.sharding.get_abstract_mesh(), PartitionSpec()
        shapes = list(map(jnp.shape, leaves))
        if shapes != [shape for shape, _ in known]:  # A user's rule may pass on only some leaves.
            known = tuple((shape, dict(known).get(shape, whole)) for shape in shapes)
        specs = [whole if gathers else spec for _, spec in known]
        stated = compressor_specs(state, dict(zip(names_in(tree), specs, strict=True)).get)
        held = jax.tree.map_with_path(
            lambda path, x: dividing(stated.get(path, whole), jnp.shape(x), mesh), state
        )
        splitting = [name for name in mesh.axis_names if mesh.shape[name] > 1]

        def on_device(leaves: list[Any], state: PyTree, weight: Any) -> tuple[list[Any], PyTree]:
            shards = [Shard.of(x.shape, s, splitting) for x, s in zip(leaves, specs, strict=True)]
            with split_like(()), holding(shards):
                result, state = combine(
                    structure.unflatten(leaves), state, axis_name=axis_name, weight=weight
                )
            return jax.tree.leaves(result), state

        leaves, state = jax.shard_map(
            on_device,
            in_specs=(specs, held, whole),
            out_specs=(specs, held),
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(leaves, state, weight)
        return structure.unflatten(leaves), state

    return sharded
