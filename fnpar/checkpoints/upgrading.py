"""Reads steps of format 1, in which the arrays of compressors have other shapes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax

from fnpar import rules
from fnpar._trees import PyTree
from fnpar.checkpoints.manifest import Manifest
from fnpar.step import TrainState, is_state


def as_stored(state: PyTree, saved: Manifest) -> PyTree:
    """The template, with the stored shape for each such array that can be migrated."""
    shapes = {leaf["name"]: tuple(leaf["shape"]) for leaf in saved.leaves["state"]}

    def member(root: tuple[Any, ...], wanted: TrainState) -> TrainState:
        paths = rules.compressor_specs(wanted, lambda _: None)

        def stored(path: tuple[Any, ...], x: Any) -> Any:
            name = f"state{jax.tree_util.keystr((*root, *path))}"
            shape = shapes.get(name, x.shape) if path in paths else x.shape
            fits = math.prod(shape) == x.size or name.endswith(".owner.value")
            return jax.ShapeDtypeStruct(shape, x.dtype) if fits and shape != x.shape else x

        old = jax.tree.map_with_path(stored, wanted)
        placed = old.layout.with_shardings(old)
        return jax.tree.map(lambda x, y, new: x if x is y else new, wanted, old, placed)

    return jax.tree.map_with_path(member, state, is_leaf=is_state)


def upgraded(stored: PyTree, wanted: PyTree) -> PyTree:
    """What was read into `as_stored(wanted, ...)`, as `wanted` has it."""

    def member(old: TrainState, like: TrainState) -> TrainState:
        if not rules.compressor_specs(like, lambda _: None):
            return old
        shardings = like.layout.shardings(like).strategy_state

        def upgrade(state: PyTree) -> PyTree:
            return rules.upgraded(state, like.strategy_state)

        run = (
            jax.sharding.auto_axes(upgrade, out_sharding=shardings)
            if old.mesh.explicit_axes
            else upgrade
        )
        with old.layout.context():
            new = jax.jit(run, out_shardings=shardings)(old.strategy_state)
        return dataclasses.replace(old, strategy_state=new)

    return jax.tree.map(member, stored, wanted, is_leaf=is_state)
