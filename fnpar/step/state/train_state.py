"""The state of a training run, as one pytree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, is_per_replica
from fnpar.sparse import Table
from fnpar.step import building, inputs
from fnpar.step.layout import Layout
from fnpar.step.precision import Precision
from fnpar.step.state import editing, updating, views
from fnpar.step.state.accumulator import with_room, without_room
from fnpar.step.state.fields import Fields
from fnpar.strategies import Strategy, at_fixed_rate, unguarded

# Keeps the steps' keys apart from those that a function of `params` splits off the same root.
_STEP_STREAM = 0x666E70


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrainState(Fields):
    """Parameters, optimizer state and randomness of all replicas. Make one with `create`.

    Inside a step that `fnpar.parallelize` runs, it is one replica's view of the same.

    Attributes:
        step: Calls of `apply_gradients` so far, skipped updates included.
        params: Inside a step, this replica's parameters. Outside, those of the last sync.
        model_state: Values that are not trained, such as BatchNorm's statistics.
        extras: The user's own shared values.
        tables: The sparse tables by name, each a `fnpar.sparse.TableState`.
        strategy_state: The state of the optimizers and the rule.
        health: How many updates were skipped as non-finite, and which replica was at fault.
        loss_scale: None, or under float16 an object whose `scale` is the current loss scale.
        insight: None, or the running figures that `insight=True` asks for.
        accumulator: None, or once `fit` has been given `batch_growth`, an object whose `length` is
            the number of steps that make one update. Any loop goes on with that.
        strategy: The strategy that the state was created with.
        precision: The precision that it was created with, or None.
        mesh: The mesh. If it has axes beside "data", this is its form with Auto axes, unless
            the state was created under `jax.set_mesh(mesh)`.
        replicas: The number of replicas.
    """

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
        tables: Mapping[str, Table] | None = None,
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
            tables: Sparse tables by name, each a `fnpar.sparse.Table`. With those, `params` may be
                `{}`, unless a replica spans devices.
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
            tables=tables,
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
        tables: Mapping[str, Table] | None = None,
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
            tables=tables,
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
        return views.last_synced(self)[0]

    @property
    def keeps_average(self) -> bool:
        """Whether the weights to evaluate depend on the optimizer's state."""
        return editing.keeps_average(self)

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
            own = views.each_replica(self, _own_values)
            differing["params"], differing["model_state"] = own.value
        return {name: tree for name, tree in differing.items() if jax.tree.leaves(tree)}

    def replace(
        self,
        *,
        params: PyTree = ...,
        model_state: PyTree = ...,
        extras: PyTree = ...,
        step: int | None = None,
    ) -> TrainState:
        """A state with other values for those that are given.

        Outside a step, all replicas go on from the new arrays, and leaves that you pass back as
        they are keep their progress. For that, new `params` end an unfinished period with a sync;
        to edit the weights that this gives, start from `synchronized()`. An optimizer's own copy of
        the weights moves with them, and a schedule-free optimizer's average starts from them.

        A new `step` is where `fit` and `state.key` go on from. Schedules count in the optimizer's
        state, which it leaves as it is; `fnpar.warm_start` moves both.
        """
        given = {"params": params, "model_state": model_state, "extras": extras}
        changes = {name: value for name, value in given.items() if value is not ...}
        state = self
        if step is not None:
            self._require_outside("replace(step=)")
            state = editing.at_step(self, step)
        return editing.replaced(state, changes)

    def apply_gradients(
        self,
        grads: PyTree,
        *,
        model_state: PyTree = None,
        weight: Any = None,
        tables: Mapping[str, Any] | None = None,
        **extra_args: Any,
    ) -> TrainState:
        """Gives this replica's gradients to the strategy, which does the exchange.

        If any replica's gradients are not finite, the update is skipped and counted in `health`.

        Args:
            grads: The gradient of the mean loss over this replica's real examples.
            model_state: This replica's new model state.
            weight: The count of those examples, if it can differ between replicas. A replica of
                weight 0 is ignored, whatever its gradients and metrics hold.
            tables: For each sparse table to train, `(ids, gradients)`: the ids that were looked
                up, and the gradient with respect to their rows. Those of equal ids add up. Under
                any strategy, rows get the replicas' mean gradient at every step. For a keyed
                table, a third item may give each example or id an importance: it then counts as
                so many occurrences, for admission and in its score.
            **extra_args: For the Optax optimizer.
        """
        if not self.in_step:
            raise UsageError(
                "apply_gradients exchanges between replicas, so it works only inside a step. "
                "Decorate your train_step with @fnpar.parallelize."
            )
        return updating.stepped(self, grads, model_state, weight, tables, extra_args)

    def synchronized(self) -> TrainState:
        """The state as if the replicas synced now. It does not change the run.

        Finish with the result before you call the step again, because the step deletes its arrays.
        """
        self._require_outside("synchronized()")
        return self if self.strategy.period == 1 else views.compiled(updating.synchronized, self)

    def for_evaluation(self) -> TrainState:
        """The synchronized state, whose `params` are the weights to evaluate and to export.

        A schedule-free optimizer trains at other weights than these, so train on from the original
        state. With any other optimizer this is `synchronized()`. A second call changes nothing.
        """
        self._require_outside("for_evaluation()")
        state = self.synchronized()
        return views.compiled(editing.averaged, state) if self.keeps_average else state

    def resized(self, replicas: int) -> TrainState:
        """The state for another number of replicas.

        Each new replica copies the optimizer of the nearest old one. Residuals and accumulated
        gradients are averaged. In the middle of a period, all replicas go on from where the rule
        would have combined the old ones. Of the insight, only the noise scale is kept.
        """
        self._require_outside("resized()")
        replicas = Layout.of(self.mesh, replicas).replicas
        if replicas == self.replicas:
            return self
        dense = dataclasses.replace(self, tables={})
        shardings = jax.tree.map(lambda x: x.sharding, dense.abstract_resized(replicas))
        resize: Any = functools.partial(editing.resized, replicas=replicas)
        if self.mesh.explicit_axes:  # Picking and averaging rows needs XLA to choose the layout.
            resize = jax.sharding.auto_axes(resize, out_sharding=shardings)
        with self.layout.context():
            new = jax.jit(resize, out_shardings=shardings)(dense)
        return dataclasses.replace(new, tables=self.tables)

    def abstract_resized(self, replicas: int) -> TrainState:
        """The shapes of this state at a count of replicas that need not fit the mesh."""
        resize = functools.partial(editing.resized, replicas=replicas)
        shapes = jax.eval_shape(resize, inputs.bare_shapes(self))
        return shapes.layout.with_shardings(shapes)

    def as_stored(self, was_stored: Callable[[str], bool]) -> TrainState:
        """A template for a checkpoint, which may have an optional field or lack it."""
        state = editing.observed_every(self, 1 if was_stored("insight") else None)
        state = with_room(state) if was_stored("accumulator") else without_room(state)
        # A run goes on with the method that it began with.
        kept = state.strategy_state
        kept = kept if was_stored("strategy_state.rule") else unguarded(kept)
        kept = kept if was_stored("strategy_state.outer[1]") else at_fixed_rate(kept)
        return dataclasses.replace(state, strategy_state=kept)

    def as_wanted(self, like: TrainState) -> TrainState:
        """After a restore: has the optional fields that `like` has, new if need be."""
        return editing.observed_every(self, like.insight.every if like.insight else None)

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


def _own_values(state: TrainState) -> PerReplica[tuple[PyTree, PyTree]]:
    return PerReplica((state.params, state.model_state))
