"""The state of a training run, as one pytree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from fnpar import insight as insights
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, is_per_replica
from fnpar.insight import Insight
from fnpar.rules import inherit
from fnpar.step import building, inputs
from fnpar.step.health import Health
from fnpar.step.layout import REPLICA_AXES, Layout, place
from fnpar.step.model_state import agreed, for_each_replica, pooled
from fnpar.step.precision import LossScale, Precision, cast_floats, next_scale
from fnpar.step.replicate import map_replicas
from fnpar.strategies import Outcome, Strategy, Update, select

# Keeps the steps' keys apart from those that a function of `params` splits off the same root.
_STEP_STREAM = 0x666E70


class InStep(NamedTuple):
    """What a state carries only while a step runs."""

    replica: jax.Array
    weight: jax.Array
    """As last given to `apply_gradients`; negative before that."""
    rows: jax.Array
    """The length of this replica's batch, or 0 if its leaves disagree."""
    synced: PyTree = None
    """With a period above 1, the shared `(params, model_state)` as of the last sync."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrainState:
    """Parameters, optimizer state and randomness of all replicas. Make one with `create`.

    Inside a step that `fnpar.parallelize` runs, it is one replica's view of the same.

    Attributes:
        step: Calls of `apply_gradients` so far, skipped updates included.
        params: Inside a step, this replica's parameters. Outside, those of the last sync.
        model_state: Values that are not trained, such as BatchNorm's statistics.
        extras: The user's own shared values.
        strategy_state: The state of the optimizers and the rule.
        health: How many updates were skipped as non-finite, and which replica was at fault.
        loss_scale: None, or under float16 an object whose `scale` is the current loss scale.
        insight: None, or the running figures that `insight=True` asks for.
        strategy: The strategy that the state was created with.
        precision: The precision that it was created with, or None.
        mesh: The mesh. If it has axes beside "data", this is its form with Auto axes.
        replicas: The number of replicas.
    """

    step: jax.Array
    params: PyTree
    model_state: PyTree
    extras: PyTree
    strategy_state: PyTree
    seed: jax.Array
    health: Health
    loss_scale: LossScale | None = None
    insight: Insight | None = None
    local_model_state: PerReplica[PyTree] | None = None
    in_step: InStep | None = None
    strategy: Strategy = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    precision: Precision | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def create(
        cls,
        params: PyTree | Callable[[jax.Array], PyTree],
        strategy: Strategy,
        *,
        mesh: Mesh | None = None,
        replicas: int | None = None,
        param_specs: PyTree = None,
        model_state: PyTree = None,
        extras: PyTree = None,
        extras_specs: PyTree = None,
        precision: Precision | None = None,
        seed: int = 0,
        insight: bool = False,
        insight_every: int = 8,
    ) -> TrainState:
        """A state at step 0. Arrays are copied, so that donating it never deletes the caller's.

        Args:
            params: Any pytree of floating-point arrays, or a function from a random key to one.
                Take Linen's partitioning boxes off with `nn.unbox`.
            strategy: One of `fnpar.strategies`.
            mesh: A mesh with a "data" axis, of Auto or Explicit type. By default, all devices.
            replicas: A multiple of that axis's size, which is the default. The result depends on
                this and not on the number of devices.
            param_specs: Splits each replica over the mesh's other axes: a tree like `params` of
                `PartitionSpec`s, or `fnpar.fully_sharded(axis)`. Optimizer state follows, and a
                function of `params` runs sharded.
            model_state: Its floats are averaged at each sync, unless their mean is not finite.
                Other leaves are taken from the first replica that has examples.
            extras: Checkpointed but never exchanged: frozen weights, an EMA, a target network.
            extras_specs: As `param_specs`. Without it, an array of `extras` that is already split
                over the mesh stays so, and a tree like `params` is split like them.
            precision: The type that `fnpar.gradients` computes in; `params` are kept in float32.
            seed: The root of `state.key`, and the key that a function of `params` is given.
            insight: Whether to keep running figures on how the replicas differ, in `state.insight`.
            insight_every: The steps from one of their measurements to the next.
        """
        recipe = building.recipe(
            params,
            strategy,
            mesh=mesh,
            replicas=replicas,
            param_specs=param_specs,
            model_state=model_state,
            extras=extras,
            extras_specs=extras_specs,
            precision=precision,
            seed=seed,
            insight=insight,
            insight_every=insight_every,
        )
        state = recipe.build(cls)
        strategy.check(state.strategy_state, state.params, state.replicas)
        return state

    @classmethod
    def abstract(
        cls,
        params: Any,
        strategy: Strategy,
        *,
        mesh: Mesh | AbstractMesh | None = None,
        replicas: int | None = None,
        param_specs: PyTree = None,
        model_state: PyTree = None,
        extras: PyTree = None,
        extras_specs: PyTree = None,
        precision: Precision | None = None,
        seed: int = 0,
        insight: bool = False,
        insight_every: int = 8,
    ) -> TrainState:
        """Like `create`, but from shapes to shapes: for `step.lower` and `Checkpointer.restore`.

        The mesh may be an `AbstractMesh`.
        """
        recipe = building.recipe(
            params,
            strategy,
            mesh=mesh,
            replicas=replicas,
            param_specs=param_specs,
            model_state=model_state,
            extras=extras,
            extras_specs=extras_specs,
            precision=precision,
            seed=seed,
            insight=insight,
            insight_every=insight_every,
        )
        return recipe.shapes(cls)

    @property
    def mesh(self) -> Any:
        return self.layout.mesh

    @property
    def replicas(self) -> int:
        return self.layout.replicas

    @property
    def key(self) -> jax.Array:
        """A random key for this replica and step. Outside a step, it is replica 0's."""
        key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        for part in (_STEP_STREAM, self.step, self.in_step.replica if self.in_step else 0):
            key = jax.random.fold_in(key, part)
        return key

    @property
    def synced_params(self) -> PyTree:
        """The parameters that all replicas shared at the last sync, inside a step too."""
        return _synced(self)[0]

    @property
    def keeps_average(self) -> bool:
        """Whether the weights to evaluate depend on the optimizer's state."""
        return bool(self.strategy.average and self.strategy.average.is_kept(self.strategy_state))

    @property
    def per_replica(self) -> dict[str, PyTree]:
        """What differs between replicas, by field, with a leading replica axis."""
        self._require_outside("per_replica")
        differing = {
            name: jax.tree.map(
                lambda node: node.value if is_per_replica(node) else None,
                getattr(self, name),
                is_leaf=is_per_replica,
            )
            for name in ("strategy_state", "model_state", "extras")
        }
        if self.local_model_state:
            differing["params"], differing["model_state"] = _each_replica(self, _own_values).value
        return {name: tree for name, tree in differing.items() if jax.tree.leaves(tree)}

    def replace(
        self, *, params: PyTree = ..., model_state: PyTree = ..., extras: PyTree = ...
    ) -> TrainState:
        """A state with other values for those that are given.

        Outside a step, new `params` also become a schedule-free optimizer's evaluation weights.
        """
        given = {"params": params, "model_state": model_state, "extras": extras}
        changes = {name: value for name, value in given.items() if value is not ...}
        if self.in_step and self.strategy.period > 1 and "params" in changes:
            raise UsageError(
                f"Under {self.strategy.name} a step cannot replace params, which differ between "
                "replicas until the next sync. Make the change part of the optimizer."
            )
        if self.in_step:
            return dataclasses.replace(self, **changes)
        if self.precision and "params" in changes:
            changes["params"] = cast_floats(changes["params"], jnp.float32)
        for name in changes:
            changes[name] = inputs.unshared(changes[name], getattr(self, name))
        state = dataclasses.replace(self, **changes)
        if self.local_model_state and "model_state" in changes:
            own = for_each_replica(state.model_state, self.replicas)
            state = dataclasses.replace(state, local_model_state=own)
        if self.keeps_average and _ids(state.params) != _ids(self.params):
            return _compiled(_restarted, state)
        return state

    def apply_gradients(
        self, grads: PyTree, *, model_state: PyTree = None, weight: Any = None, **extra_args: Any
    ) -> TrainState:
        """Gives this replica's gradients to the strategy, which does the exchange.

        If any replica's gradients are not finite, the update is skipped and counted in `health`.

        Args:
            grads: The gradient of the mean loss over this replica's real examples.
            model_state: This replica's new model state.
            weight: The count of those examples, if it can differ between replicas. A replica of
                weight 0 is ignored, whatever its gradients and metrics hold.
            **extra_args: For the Optax optimizer.
        """
        if not self.in_step:
            raise UsageError(
                "apply_gradients exchanges between replicas, so it works only inside a step. "
                "Decorate your train_step with @fnpar.parallelize."
            )
        if model_state is None:
            model_state = self.model_state
        inputs.require_like(model_state, self.model_state, "model_state", check_dtypes=False)
        grads = self.layout.like_params(grads)

        def update(grads: PyTree) -> Update:
            with self.layout.exchanging_shards():
                return self.strategy.update(
                    grads,
                    self.strategy_state,
                    self.synced_params,
                    axis_name=REPLICA_AXES,
                    weight=weight,
                    **extra_args,
                )

        own = jnp.float32(1)
        if weight is not None:
            own = jnp.asarray(weight, jnp.float32)
            own = jnp.where(own > 0, own, 0)
        if self.insight:
            examples = self.in_step.rows if weight is None else own
            step = insights.Step(self.step, self.strategy, grads, own, examples)
            (updates, strategy_state, outcome), seen = insights.observe(self.insight, step, update)
        else:
            (updates, strategy_state, outcome), seen = update(grads), None
        state = self._updated(updates, strategy_state, outcome, model_state)
        assert state.in_step
        return dataclasses.replace(
            state,
            step=self.step + 1,
            loss_scale=self._next_scale(outcome),
            insight=seen,
            in_step=state.in_step if weight is None else state.in_step._replace(weight=own),
        )

    def synchronized(self) -> TrainState:
        """The state as if the replicas synced now. It does not change the run.

        Finish with the result before you call the step again, because the step deletes its arrays.
        """
        self._require_outside("synchronized()")
        return self if self.strategy.period == 1 else _compiled(_synchronized, self)

    def for_evaluation(self) -> TrainState:
        """The synchronized state, whose `params` are the weights to evaluate and to export.

        A schedule-free optimizer trains at other weights than these, so train on from the original
        state. With any other optimizer this is `synchronized()`. A second call changes nothing.
        """
        self._require_outside("for_evaluation()")
        state = self.synchronized()
        return _compiled(_averaged, state) if self.keeps_average else state

    def resized(self, replicas: int) -> TrainState:
        """The state for another number of replicas.

        Each new replica copies the optimizer of the nearest old one. Residuals, and the progress of
        an unfinished period, are averaged. Of the insight, only the noise scale is kept.
        """
        self._require_outside("resized()")
        replicas = Layout.of(self.mesh, replicas).replicas
        if replicas == self.replicas:
            return self
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract_resized(replicas))
        return jax.jit(functools.partial(_resize, replicas=replicas), out_shardings=shardings)(self)

    def abstract_resized(self, replicas: int) -> TrainState:
        """The shapes of this state at a count of replicas that need not fit the mesh."""
        resize = functools.partial(_resize, replicas=replicas)
        shapes = jax.eval_shape(resize, inputs.bare_shapes(self))
        return shapes.layout.with_shardings(shapes)

    def as_stored(self, was_stored: Callable[[str], bool]) -> TrainState:
        """A template for a checkpoint, which may have an optional field or lack it."""
        return self._observed_every(1 if was_stored("insight") else None)

    def as_wanted(self, like: TrainState) -> TrainState:
        """After a restore: has the optional fields that `like` has, new if need be."""
        return self._observed_every(like.insight.every if like.insight else None)

    def _observed_every(self, every: int | None) -> TrainState:
        """With no observer, or with its own, or else with a new one that has that interval."""
        if every is None:
            return dataclasses.replace(self, insight=None)
        if self.insight:
            return self
        new = insights.start(self.params, self.strategy, self.replicas, every)
        new = jax.tree.map(lambda x: place(np.asarray(x), self.layout.replicated), new)
        return dataclasses.replace(self, insight=new)

    def _updated(
        self, updates: PyTree, strategy_state: PyTree, outcome: Outcome, model_state: PyTree
    ) -> TrainState:
        """One replica's view after the strategy has spoken."""
        assert self.in_step
        params, synced_model_state = _synced(self)
        params = select(outcome.applied, optax.apply_updates(params, updates), params)
        model_state = select(outcome.kept, model_state, self.model_state)

        def agree() -> PyTree:
            return agreed(model_state, synced_model_state, outcome)

        changes = {"strategy_state": strategy_state, "health": self.health.after(outcome)}
        if not self.strategy.local_params:
            return dataclasses.replace(self, params=params, model_state=agree(), **changes)
        synced = lax.cond(outcome.applied, agree, lambda: synced_model_state)
        return dataclasses.replace(
            self,
            params=self.strategy.local_params(strategy_state, params),
            model_state=select(outcome.applied, synced, model_state),
            in_step=self.in_step._replace(synced=(params, synced)),
            **changes,
        )

    def _next_scale(self, outcome: Outcome) -> LossScale | None:
        if not (self.loss_scale and self.precision):
            return None
        progress = self.strategy.progress
        steps = progress(self.strategy_state).phase + 1 if progress else self.strategy.period
        return next_scale(self.loss_scale, self.precision, outcome, steps)

    def _require_outside(self, what: str) -> None:
        if self.in_step:
            raise UsageError(f"state.{what} sees all replicas; use it outside the step.")


def is_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def states_in(tree: PyTree) -> list[TrainState]:
    return list(filter(is_state, jax.tree.leaves(tree, is_leaf=is_state)))


def map_states(function: Callable[[TrainState], Any], tree: PyTree) -> PyTree:
    """Applies `function` to the `TrainState`s of a tree, and leaves the rest alone."""
    return jax.tree.map(lambda x: function(x) if is_state(x) else x, tree, is_leaf=is_state)


def enter(state: TrainState, replica: jax.Array, batch: PyTree = None) -> TrainState:
    """One replica's view of a state, from its share of the leaves."""
    lengths = {len(x) for x in jax.tree.leaves(batch)}
    rows = jnp.float32(lengths.pop() if len(lengths) == 1 else 0)
    in_step = InStep(replica, jnp.float32(-1), rows)
    if not (state.strategy.local_params and state.local_model_state):
        return dataclasses.replace(state, in_step=in_step)
    return dataclasses.replace(
        state,
        params=state.strategy.local_params(state.strategy_state, state.params),
        model_state=state.local_model_state.value,
        local_model_state=None,
        in_step=in_step._replace(synced=(state.params, state.model_state)),
    )


def leave(state: TrainState) -> TrainState:
    """Undoes `enter`."""
    params, model_state = _synced(state)
    own = PerReplica(state.model_state) if state.strategy.local_params else None
    return dataclasses.replace(
        state, params=params, model_state=model_state, local_model_state=own, in_step=None
    )


def _synced(state: TrainState) -> tuple[PyTree, PyTree]:
    """The shared `(params, model_state)` as of the last sync, inside a step or outside."""
    return (state.in_step and state.in_step.synced) or (state.params, state.model_state)


def _resize(state: TrainState, replicas: int) -> TrainState:
    layout = dataclasses.replace(state.layout, replicas=replicas)
    if state.local_model_state and state.strategy.progress:
        own = pooled(state.local_model_state, state.strategy.progress(state.strategy_state).weight)
        state = dataclasses.replace(state, local_model_state=own)
    rest = inherit(dataclasses.replace(state, strategy_state=None), replicas)
    strategy_state = state.strategy.resize(state.strategy_state, replicas)
    insight = insights.resize(state.insight, replicas) if state.insight else None
    return dataclasses.replace(rest, strategy_state=strategy_state, insight=insight, layout=layout)


@functools.partial(jax.jit, static_argnums=1)
def _each_replica(state: TrainState, function: Callable[[TrainState], Any]) -> Any:
    return map_replicas(lambda state, _, i: function(enter(state, i)), state.layout, state)


def _own_values(state: TrainState) -> PerReplica[tuple[PyTree, PyTree]]:
    return PerReplica((state.params, state.model_state))


def _ids(tree: PyTree) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def _compiled(function: Callable[[TrainState], TrainState], state: TrainState) -> TrainState:
    with state.layout.context():
        return jax.jit(function, out_shardings=state.layout.shardings(state))(state)


def _averaged(state: TrainState) -> TrainState:
    assert state.strategy.average
    params = state.strategy.average.params(state.strategy_state, state.params)
    return _restarted(dataclasses.replace(state, params=params))


def _restarted(state: TrainState) -> TrainState:
    assert state.strategy.average
    restarted = state.strategy.average.restart(state.strategy_state, state.params)
    return dataclasses.replace(state, strategy_state=restarted)


def _synchronized(state: TrainState) -> TrainState:
    (synced,) = _each_replica(state, _synchronize)
    return synced


def _synchronize(state: TrainState) -> tuple[TrainState]:
    assert state.strategy.synchronize
    with state.layout.exchanging_shards():
        update = state.strategy.synchronize(
            state.strategy_state, state.synced_params, axis_name=REPLICA_AXES
        )
    return (leave(state._updated(*update, state.model_state)),)
