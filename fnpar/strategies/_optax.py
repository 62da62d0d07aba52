"""A strategy as an Optax transformation, for programs that have their own `pmap` or `shard_map`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree, by_marker, is_per_replica, map_per_replica
from fnpar.collectives import Axes, AxisName, holding, is_bound
from fnpar.rules import compressor_specs
from fnpar.strategies import _split as split
from fnpar.strategies._base import Strategy, require_strategy, same_on_shards


class DistributedState(NamedTuple):
    strategy: PyTree
    skipped: jax.Array
    """Updates that were zeroed because a gradient, or what came of it, was not finite."""


def distributed_optimizer(
    strategy: Strategy, axis_name: AxisName, *, param_specs: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """An optimizer that takes each replica's own gradients and gives all the same updates.

    Call `update` under the `pmap`, `shard_map` or `vmap` that binds `axis_name`, and do not average
    the gradients first. It also takes `weight=`, the replica's count of real examples. Give it the
    parameters too, or Adasum runs without its safeguard.

    The state differs between replicas, so keep all of it: `unreplicate` would keep only replica
    0's. The leaves that differ have a leading axis of length 1 on each replica, which lets a
    `shard_map` join them; `fnpar.state_specs` gives the specs.

    >>> import jax, jax.numpy as jnp, optax, fnpar
    >>> tx = fnpar.distributed_optimizer(fnpar.strategies.adasum(optax.sgd(1.0)), "i")
    >>> params = jnp.full(2, 50.0)
    >>> step = lambda grads: tx.update(grads, tx.init(params), params)[0]
    >>> jax.vmap(step, axis_name="i")(jnp.eye(2)).tolist()
    [[-1.0, -1.0], [-1.0, -1.0]]

    Args:
        param_specs: How the `shard_map` splits the parameters over its other axes: a prefix of
            their tree, of `PartitionSpec`s. Split leaves get the whole leaves' result, and are
            skipped together. Devices along an axis that no spec names have nothing to do with each
            other, so `PartitionSpec()` suits separate models. By default a leaf counts as split
            over every other axis along which it may vary.
    """
    require_strategy(strategy)
    if strategy.sharded:
        raise UsageError(
            "shard_optimizer=True needs fnpar.TrainState with fnpar.parallelize, which lay the "
            "state over the devices. Use those, or leave the option out."
        )
    if strategy.period > 1:
        raise UsageError(
            f"{strategy.name} has a period of {strategy.period}, and your replicated parameters "
            "would diverge between its syncs. Use period=1, or fnpar.TrainState with "
            "fnpar.parallelize, which keep each replica's parameters."
        )

    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def outside(state: PyTree) -> PyTree:
        state = map_per_replica(lambda x: jnp.asarray(x)[None], state)
        if all(map(is_bound, names)):
            # A checked scan needs its carry to be typed as varying from the start.
            state = map_per_replica(Axes.of(axis_name).varying, state)
        return state

    def inside(x: jax.Array) -> jax.Array:
        if x.shape[:1] != (1,):
            raise UsageError(
                f"A per-replica leaf of the optimizer's state has shape {x.shape} on this replica, "
                "not a leading axis of 1. Make the state with this optimizer's init on every "
                "replica, and give shard_map fnpar.state_specs(state, axis_name) as its specs."
            )
        return x[0]

    def init(params: PyTree) -> DistributedState:
        is_inside = jax.sharding.get_abstract_mesh().manual_axes and param_specs is not None
        with holding(split.shards_of(params, param_specs, names) if is_inside else ()):
            return DistributedState(outside(strategy.init(params)), jnp.int32(0))

    def update(
        updates: PyTree, state: DistributedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, DistributedState]:
        own = map_per_replica(inside, state.strategy)
        axes = Axes.of(axis_name)

        @jax.jit  # So that it is traced once, though it may be examined before it runs.
        def step(grads: PyTree, params: PyTree) -> tuple[PyTree, PyTree, Any]:
            updates, new, outcome = strategy.update(
                grads, own, params, axis_name=axis_name, **extra_args
            )
            return updates, same_on_shards(new, own), outcome.skipped

        shards, stated = split.shards_of(updates, param_specs, axes.names), param_specs is not None
        with holding(shards):
            split.require_whole_result(strategy, step, updates, params, shards, axes, stated=stated)
            updates, new, skipped = step(updates, params)
        return updates, DistributedState(outside(new), state.skipped + skipped)

    return optax.GradientTransformationExtraArgs(init, update)


def state_specs(state: PyTree, axis_name: AxisName, *, param_specs: PyTree = None) -> PyTree:
    """`PartitionSpec`s for a tree that holds the state of a `distributed_optimizer`, or its shapes.

    What differs between replicas is sharded over `axis_name`, and the rest is replicated.
    With the optimizer's `param_specs`, what belongs to a parameter is also split like it.

        specs = fnpar.state_specs(jax.eval_shape(tx.init, params), "data")
        state = jax.shard_map(tx.init, mesh=mesh, in_specs=P(), out_specs=specs)(params)
    """
    prefix = by_marker(state, per_replica=PartitionSpec(axis_name), shared=PartitionSpec())
    specs = jax.tree.map(
        lambda node, spec: jax.tree.map(lambda _: spec, node), state, prefix, is_leaf=is_per_replica
    )

    if param_specs is None:
        return specs
    stated = compressor_specs(state, lambda name: split.spec_by_name(name, param_specs))

    def follow(path: tuple[Any, ...], leaf: Any, spec: PartitionSpec) -> PartitionSpec:
        if path in stated:
            return PartitionSpec(*spec, *stated[path])
        return PartitionSpec(*spec, *split.spec_in_state(path, leaf.ndim - len(spec), param_specs))

    return jax.tree.map_with_path(follow, state, specs)
