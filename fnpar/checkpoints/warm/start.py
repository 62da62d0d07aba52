"""`warm_start`: a new run's state, with the values of another program's checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from fnpar._checks import step_count
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, is_per_replica, map_per_replica, named_leaves
from fnpar.checkpoints import arrays, contents
from fnpar.checkpoints.warm import matching
from fnpar.checkpoints.warm import tables as sparse_tables
from fnpar.checkpoints.warm.source import Path, Source
from fnpar.cluster import watchdog
from fnpar.step import TrainState, is_state
from fnpar.strategies import is_schedule


def warm_start(
    state: TrainState,
    path: epath.PathLike,
    *,
    params: bool | str = True,
    model_state: bool | str = True,
    extras: bool | str = False,
    tables: bool | Sequence[str] = True,
    optimizer: bool | str = False,
    step: bool | str | int = False,
    donate: bool = False,
) -> TrainState:
    """A new run's state, with values from a checkpoint that plain Orbax, or another run, wrote.

    ```python
    state = fnpar.warm_start(state, "old/checkpoints", optimizer=True, step=True)
    ```

    For each part, True finds it by its keys and shapes, and False leaves it. Where that is
    ambiguous, give its key in the checkpoint, such as `"ema"` or `"train_state/params"`. Floats are
    cast to the state's types. Each process reads only its own shards, and all make this call.

    Args:
        state: A state from `TrainState.create`, before its first step.
        path: An Orbax checkpoint, a step of a `CheckpointManager`, or the folder of such steps, of
            which the newest is read. Nothing is written there.
        params: The parameters. The strategy's state is made anew from them.
        model_state: The model's state, if the state has any.
        extras: The state's `extras`.
        tables: The sparse tables, or a list of some, from those of the same names and sizes in a
            checkpoint of fnpar's. The arrays of a table that are not read are shared with `state`.
        optimizer: The state of one Optax optimizer of the same kind. If each new replica has
            its own optimizer, each gets a copy. The tables' optimizers are read with it.
        step: The step: a number named "step", or else the one in the folder's name. It may also
            be given as a number. The optimizer's schedules go on from there.
        donate: Delete the arrays of `state` once the checkpoint has been read, so that the devices
            never hold two states.
    """
    if not is_state(state) or len(contents.live_arrays(state)) < len(jax.tree.leaves(state)):
        raise UsageError(
            "warm_start needs one state with values, from `TrainState.create`. For shapes alone, "
            "use `Checkpointer.restore_params`."
        )
    keys = {"params": params, "model_state": model_state, "extras": extras, "optimizer": optimizer}
    for name, key in keys.items():
        if not isinstance(key, bool | str):
            raise UsageError(f"{name} is {key!r}; use True, False or a key in the checkpoint.")
    names = list(state.tables) * tables if isinstance(tables, bool) else tables
    if not isinstance(names, list | tuple) or not set(names) <= state.tables.keys():
        raise UsageError(
            f"tables is {tables!r}; use True, False or a list of some of {list(state.tables)}."
        )
    trees = {
        name: _optimizer(state) if name == "optimizer" else getattr(state, name)
        for name, key in keys.items()
        if key is not False
    }
    trees = {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}
    with watchdog.excused("reading a checkpoint"):
        source = Source(path)
        number, counter = _step(source, step)
        roots, found = {}, {}
        for name, tree in trees.items():
            if name == "optimizer":
                found[name] = matching.find_optimizer(source, tree, optimizer)
            else:
                roots[name], found[name] = matching.find_tree(source, tree, name, keys[name])
        if "params" in roots:
            used = {x for paths in found.values() for x in paths} | {counter}
            matching.require_used(source, roots["params"], used)
        later = {x: sparse_tables.find(source, state, x, optimizer=bool(optimizer)) for x in names}
        read = {name: _read(source, found[name], trees[name], park=donate) for name in trees}
        if donate:
            replaced = [getattr(state, name) for name in trees if name != "optimizer"]
            contents.delete(contents.live_arrays((replaced, state.strategy_state)))
        values = {name: jax.tree.map(arrays.placed, read[name], trees[name]) for name in trees}
        _require_finite(values.get("optimizer"), path)
        rows = {
            name: later[name](number, donate) if name in later else sparse_tables.at_step(x, number)
            for name, x in state.tables.items()
        }
    dense = _assembled(dataclasses.replace(state, tables={}), values, number, donate=donate)
    return dataclasses.replace(dense, tables=rows)


def read_params(path: epath.PathLike, params: PyTree) -> PyTree:
    """The parameters in a plain Orbax checkpoint, in the form of `params`."""
    contents.params_item(params)  # Refuses leaves that are no arrays.
    source = Source(path)
    root, found = matching.find_tree(source, params, "params", True)
    matching.require_used(source, root, set(found))
    return jax.tree.map(arrays.placed, _read(source, found, params), params)


def _read(source: Source, found: Sequence[Path], tree: PyTree, *, park: bool = False) -> PyTree:
    wanted = dict(zip(found, jax.tree.leaves(tree), strict=True))
    values = dict(zip(wanted, source.read(list(wanted.items()), park=park), strict=True))
    return jax.tree.unflatten(jax.tree.structure(tree), [values[path] for path in found])


def _require_finite(optimizer: PyTree, path: epath.PathLike) -> None:
    """A step may trust the moments that it is given. A single number may be a best loss so far."""
    named = named_leaves(optimizer)
    moments = {name: x for name, x in named if x.ndim and jnp.issubdtype(x.dtype, jnp.inexact)}
    for name, is_finite in _are_finite(moments).items() if moments else ():
        if not is_finite:
            raise UsageError(
                f"The optimizer's state in {path} holds a NaN or an infinity at {name}. Start from "
                "an earlier checkpoint, or without `optimizer`."
            )


@jax.jit
def _are_finite(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.isfinite(x).all(), tree)


def _step(source: Source, step: Any) -> tuple[int | None, Path | None]:
    """The step to start at, and the leaf that it came from."""
    if step is False:
        return None, None
    if step is not True and not isinstance(step, str):
        return step_count("step", step), None
    if (path := matching.find_step(source, step)) is None:
        return source.step, None
    return step_count("step", int(source.read([(path, np.int64(0))])[0])), path


def _has_optimizer(node: Any) -> bool:
    return isinstance(node, tuple) and "optimizer" in getattr(node, "_fields", ())


def _optimizer(state: TrainState) -> PyTree:
    """The shapes of one replica's Optax state, split as it is within that replica."""
    held = state.layout.unpadded_shapes(state).strategy_state
    holders = [x for x in jax.tree.leaves(held, _has_optimizer) if _has_optimizer(x)]
    if len(holders) != 1:
        raise UsageError(
            f"The strategy {state.strategy.name} does not keep the state of one Optax optimizer. "
            "Start without `optimizer`."
        )
    own = is_per_replica(tree := holders[0].optimizer)

    def shape(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding: Any = leaf.sharding
        sharding = sharding.update(spec=jax.P(*sharding.spec[own:]))
        return jax.ShapeDtypeStruct(leaf.shape[own:], leaf.dtype, sharding=sharding)

    return jax.tree.map(shape, tree.value if own else tree)


def _assembled(
    state: TrainState, values: dict[str, PyTree], step: int | None, *, donate: bool
) -> TrainState:
    """`state` with the values. Optimizers may remember where they began, so they begin anew."""

    def at_step(node: Any) -> Any:
        return (
            node._replace(count=jnp.full_like(node.count, step or 0)) if is_schedule(node) else node
        )

    def with_optimizer(node: Any, optimizer: PyTree) -> Any:
        if not _has_optimizer(node):
            return node
        if optimizer is None:
            return node._replace(
                optimizer=jax.tree.map(at_step, node.optimizer, is_leaf=is_schedule)
            )
        own = is_per_replica(node.optimizer)
        return node._replace(optimizer=PerReplica(optimizer) if own else optimizer)

    def assemble(rest: TrainState, optimizer: PyTree) -> TrainState:
        fresh = rest.strategy.init(rest.params)
        if optimizer is not None or step is not None:
            fresh = jax.tree.map(
                lambda x: with_optimizer(x, optimizer), fresh, is_leaf=_has_optimizer
            )
        own = PerReplica(rest.model_state) if state.local_model_state else None
        fresh, own = map_per_replica(
            lambda x: jnp.broadcast_to(x, (state.replicas, *jnp.shape(x))), (fresh, own)
        )
        count = rest.step if step is None else jnp.int32(step)
        new = dataclasses.replace(rest, step=count, strategy_state=fresh, local_model_state=own)
        new = state.layout.padded(new)
        return jax.tree.map(lambda x, old: jnp.array(x, old.dtype, copy=True), new, state)

    optimizer = values.pop("optimizer", None)
    rest = dataclasses.replace(state, strategy_state=None, local_model_state=None, **values)
    shardings = state.layout.shardings(state)
    with state.layout.context():
        jitted = jax.jit(assemble, out_shardings=shardings, donate_argnums=0 if donate else ())
        return jitted(rest, optimizer)
