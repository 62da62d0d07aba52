"""The first values of a `TrainState`: checked, laid out, and never whole on one device."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fnpar import insight as insights
from fnpar import sparse
from fnpar._checks import positive_int
from fnpar._deferred import Deferred
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten, is_per_replica, map_per_replica, named_leaves
from fnpar.cluster import agreement, notes
from fnpar.collectives import axes_of
from fnpar.step import memory, sharding
from fnpar.step.checksums import checksum
from fnpar.step.health import Health
from fnpar.step.inputs import bare_shapes, require_arrays, strongly_typed
from fnpar.step.layout import Layout, place
from fnpar.step.precision import Precision, cast_floats, initial_scale
from fnpar.strategies import Strategy, require_strategy

State = TypeVar("State")

_LONGEST_INTERVAL = 1_000_000  # Steps are counted in 32 bits.
_MOST_REPLICAS = 65_536  # Tracing an exchange takes time and memory for each.


class Values(NamedTuple):
    params: PyTree
    """None if they come from a function."""
    model_state: PyTree
    extras: PyTree
    seed: Any


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The checked arguments of `TrainState.create`."""

    values: Values
    make_params: Any
    strategy: Strategy
    layout: Layout
    precision: Precision | None
    insight_every: int | None
    tables: dict[str, sparse.Table]

    def build(self, cls: Callable[..., State]) -> State:
        """The state at step 0, made in its shardings."""
        layout, make = self.layout, jax.jit(functools.partial(self._make, cls))
        notes.declare_replicas(layout.replicas, devices=layout.devices)
        with layout.context(), memory.running_out("The state"):
            given = layout.shardings(self.values, stacked=False)
            self._require_room(bare_shapes(self.values), given)
            values = jax.tree.map(place, self.values, given)
            shapes = make.eval_shape(values)
            shardings = layout.shardings(shapes)
            whole = self._with_tables(shapes)
            self._require_room(whole, layout.shardings(whole))
            leaves, structure = flatten(values)
            # What was read just now is nobody else's, and may be too large to hold twice.
            own = [i for i, x in enumerate(jax.tree.leaves(self.values)) if isinstance(x, Deferred)]
            state: Any = jax.jit(
                lambda *leaves: make(structure.unflatten(leaves)),
                out_shardings=shardings,
                donate_argnums=own,
            )(*leaves)
            tables = {
                name: sparse.create(name, table, layout.mesh, self.values.seed)
                for name, table in self.tables.items()
            }
            state = jax.block_until_ready(dataclasses.replace(state, tables=tables))
            _require_same_on_all_processes(
                Values(state.params, state.model_state, state.extras, values.seed)
            )
        return state

    def shapes(self, cls: Callable[..., State]) -> State:
        shapes = jax.eval_shape(functools.partial(self._make, cls), bare_shapes(self.values))
        return self.layout.with_shardings(self._with_tables(shapes))

    def _with_tables(self, shapes: Any) -> Any:
        devices = self.layout.mesh.size
        tables = {name: sparse.abstract(name, x, devices) for name, x in self.tables.items()}
        return dataclasses.replace(shapes, tables=tables)

    def _require_room(self, shapes: PyTree, shardings: PyTree) -> None:
        is_real = not isinstance(jax.device_put(0), jax.core.Tracer)  # As under `jax.eval_shape`.
        if is_real and isinstance(mesh := self.layout.mesh, Mesh):
            memory.require_room("The state", memory.bytes_per_device(shapes, shardings), mesh)

    def _make(self, cls: Callable[..., State], values: Values) -> State:
        params, replicas, every = self.params(values), self.layout.replicas, self.insight_every
        own = PerReplica(values.model_state) if self.strategy.local_params else None
        state = cls(
            step=jnp.int32(0),
            params=params,
            model_state=values.model_state,
            extras=values.extras,
            strategy_state=self.strategy.init(params),
            seed=values.seed,
            health=Health(jnp.int32(0), jnp.int32(0), jnp.int32(-1)),
            loss_scale=initial_scale(self.precision),
            insight=insights.start(params, self.strategy, replicas, every) if every else None,
            local_model_state=own,
            strategy=self.strategy,
            layout=self.layout,
            precision=self.precision,
        )
        state = jax.tree.map(lambda x: jnp.copy(strongly_typed(x)), self.layout.padded(state))
        return map_per_replica(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), state)

    def params(self, values: Values) -> PyTree:
        params = values.params
        if self.make_params:
            params = self.make_params(jax.random.wrap_key_data(values.seed, impl="threefry2x32"))
            require_arrays(params, "params")
        # Without a parameter to say so, a replica cannot span devices.
        if (
            jax.tree.leaves(params)
            or not self.tables
            or self.layout.mesh.size > self.layout.devices
        ):
            _require_trainable(params)
        return cast_floats(params, jnp.float32) if self.precision else params


def recipe(
    params: Any,
    strategy: Strategy,
    *,
    mesh: Any,
    replicas: int | None,
    param_specs: PyTree,
    model_state: PyTree,
    extras: PyTree,
    extras_specs: PyTree,
    tables: Any,
    precision: Precision | None,
    seed: int,
    insight: bool,
    insight_every: int,
) -> Recipe:
    require_strategy(strategy)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise UsageError(f"seed={seed!r} must be a whole number from 0 to 2**64 - 1.")
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(f'precision={precision!r} must be such as fnpar.Precision("bfloat16").')
    if not isinstance(insight, bool):
        raise UsageError(f"insight={insight!r} must be True or False; see also insight_every=.")
    every = positive_int("insight_every", insight_every)
    if every > _LONGEST_INTERVAL:
        raise UsageError(f"insight_every={every} must be at most {_LONGEST_INTERVAL:,} steps.")
    key_data = np.array(divmod(int(seed), 2**32), np.uint32)
    function = params if _is_function(params) else None
    values = Values(None if function else params, model_state, extras, key_data)
    require_arrays(values, "")
    layout = Layout.of(mesh, replicas)
    if layout.replicas > _MOST_REPLICAS:
        raise UsageError(
            f"{layout.replicas:,} replicas are more than {_MOST_REPLICAS:,}, the limit; use fewer, "
            "with a larger batch for each."
        )
    tables = sparse.checked(tables, layout.mesh.size)
    interval = every if insight else None
    plain = Recipe(values, function, strategy, layout, precision, interval, tables)

    if extras_specs is None:
        extras_specs = sharding.as_given(extras, layout.mesh)
    placed_extras = sharding.resolve(extras_specs, extras, layout.mesh, "extras")
    placed_extras = tuple(leaf for leaf in placed_extras if axes_of(leaf.spec))
    is_split = param_specs is not None or placed_extras or layout.mesh.size > layout.devices
    if not is_split and not strategy.sharded:
        return plain
    shapes = jax.eval_shape(plain.params, Values(values.params, None, None, key_data))
    placed = sharding.resolve(param_specs, shapes, layout.mesh, "params")
    policies = [x for x in (param_specs, extras_specs) if isinstance(x, sharding.FullySharded)]
    batch_axis = policies[0].axis if policies else None
    layout = layout.sharded(placed, placed_extras, batch_axis)
    if strategy.sharded:
        layout = layout.slicing(jax.eval_shape(strategy.init, shapes), strategy.sharded)
    return dataclasses.replace(plain, layout=layout)


def _require_same_on_all_processes(values: Values) -> None:
    """JAX takes each process's word that its copy of a replicated array is like the others."""
    if jax.process_count() == 1:
        return
    trees = dict(zip(("parameters", "model state", "extras"), values, strict=False))
    summed = jax.jit(checksum)  # A leaf at a time, or a CPU holds a second copy of them all.
    facts = {"seed": str(int(np.asarray(values.seed) @ np.array([2**32, 1], np.uint64)))}
    for name, tree in trees.items():
        leaves = named_leaves(tree)
        text = [(path, x.dtype, x.shape, int(summed(x).addressable_data(0))) for path, x in leaves]
        facts[f"initial {name}"] = hashlib.sha256(repr(text).encode()).hexdigest()[:16]
    agreement.require_same(facts)


def _require_trainable(params: PyTree) -> None:
    if any(map(is_per_replica, jax.tree.leaves(params, is_leaf=is_per_replica))):
        raise UsageError("params cannot hold a PerReplica value; keep it in extras.")
    if not jax.tree.leaves(params):
        raise UsageError(f"params={params!r} holds no array to train.")
    for path, leaf in named_leaves(params):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"Parameter {path} is {dtype}, which has no gradient. Keep counters and random "
                "keys in model_state or extras."
            )


def _is_function(params: Any) -> bool:
    """An Equinox module is callable too, but it is a pytree of its arrays."""
    is_leaf = jax.tree_util.all_leaves([params])
    return callable(params) and (is_leaf or isinstance(params, jax.tree_util.Partial))
