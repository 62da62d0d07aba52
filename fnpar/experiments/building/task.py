"""Supervised learning with the data and the model that a config names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.sharding import AbstractMesh, Mesh

from fnpar import data, models
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.collectives import Traffic
from fnpar.experiments.building import lookups, meshes, tuning
from fnpar.experiments.building.embeddings import Embeddings
from fnpar.experiments.building.scores import Scoring
from fnpar.experiments.config import Config, Data, Schedule, factories
from fnpar.experiments.wording import show
from fnpar.loop import evaluate
from fnpar.models import FromLinen
from fnpar.step import Precision, TrainState, exchange_cost, gradients
from fnpar.strategies import Strategy


def load_dataset(section: Data) -> data.Dataset:
    choices = factories.returning(data.Dataset, factories.exported(data))
    factory = factories.find("data", section.name, choices)
    dataset = factories.call("data", section, factory)
    if not isinstance(dataset, data.Dataset):
        raise UsageError(
            f"data.name {show(section.name)} returned {type(dataset).__name__}, but must return "
            "a fnpar.data.Dataset."
        )
    return dataset


def batch_like(description: Mapping[str, Any], part: str) -> PyTree:
    """The shapes of a small batch of the data's "input" or "label"."""

    def like(dtype: str, shape: list[int]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, *shape), jax.dtypes.canonicalize_dtype(dtype))

    return jax.tree.map(like, description[f"{part}_dtype"], description[f"{part}_shape"])


def build_precision(config: Config) -> Precision | None:
    """None for float32, so that a model's parameters stay in the types that it gave them."""
    try:
        precision = Precision(**config.precision.model_dump(exclude_none=True))
    except UsageError as error:
        raise UsageError(f"[precision] {error}") from None
    return None if precision.compute == "float32" else precision


class Task:
    """A model's functions on a data set.

    The model's `nnx.Param`s are the state's `params`, and its other variables, such as BatchNorm's,
    the `model_state`. Its random streams are not stored, but made from `state.key` at each step.
    Frozen weights are the state's `extras`; `shapes`, `initialize` and `forward` count them to the
    `model_state`. Sparse tables are outside the model: `forward` takes their rows among its inputs.

    The model is built under `jax.jit`. But a factory that takes `load_weights` has its values in
    files: it is traced with False for its shapes, and called outside `jax.jit` with True. If it
    takes `defer_weights` too, each device's shards are all that is read.
    """

    def __init__(self, config: Config, description: Mapping[str, Any]) -> None:
        """`description` is that of the data, from `describe`; the data itself is not needed."""
        self._config, self._section, self._data = config, config.model, description
        self._precision = build_precision(config)
        self.scoring = Scoring(description, config.model.name)
        self.embeddings = Embeddings(config.tables, self.example("input"))
        self._factory = factories.find("model", config.model.name, _choices())
        _require_fit(self._factory, config.model.name, description["input_shape"])
        # Jitted, so that the model is built once however often its shapes are asked for.
        traced = jax.jit(self._initialize)
        self.shapes = traced.eval_shape(jax.eval_shape(jax.random.key, 0))
        self._pretrained = "load_weights" in factories.parameters(self._factory)
        self.initialize: Callable[[jax.Array], tuple[PyTree, PyTree]] = (
            self._load if self._pretrained else traced
        )
        self._options: dict[str, Any] = {
            **meshes.specs(config, self.shapes[0], tuning.apart(self.shapes[1]).get("extras")),
            "precision": self._precision,
            "insight": config.run.insight and not config.run.shard_gradients,
            "insight_every": config.run.insight_every,
        }
        jax.eval_shape(
            self._measure, *self.shapes, self.embeddings.looked_up, self.example("label")
        )

    def abstract_state(
        self,
        strategy: Strategy,
        mesh: Mesh | AbstractMesh,
        replicas: int | None,
        schedule: Schedule | None = None,
    ) -> TrainState:
        """`schedule` is for the sparse tables, once it has its length."""
        tables = self.embeddings.tables(schedule or self._config.schedule)
        params, others = self.shapes[0], tuning.apart(self.shapes[1])
        return TrainState.abstract(
            params, strategy, mesh=mesh, replicas=replicas, tables=tables, **others, **self._options
        )

    def initial_state(self, like: TrainState, seed: int) -> TrainState:
        """The values for an abstract state. Each device gets only its shards of the weights."""
        params, others = lambda key: self.initialize(key)[0], tuning.apart(self.shapes[1])
        if self._pretrained:
            params, loaded = self._load(jax.random.key(seed), defer=True)
            others = tuning.apart(loaded)
        elif jax.tree.leaves(others):  # XLA drops the parameters, which this does not return.
            places = {
                name: jax.tree.map(lambda x: x.sharding, getattr(like, name)) for name in others
            }
            others = jax.jit(
                lambda: tuning.apart(self.initialize(jax.random.key(seed))[1]), out_shardings=places
            )()
        return TrainState.create(
            params,
            like.strategy,
            mesh=like.mesh,
            replicas=like.replicas,
            seed=seed,
            tables={name: x.table for name, x in like.tables.items()},
            **others,
            **self._options,
        )

    def gradients(self, state: TrainState, batch: PyTree) -> Any:
        """The part of a step that comes before the exchange."""
        return gradients(
            functools.partial(self._loss, state.extras),
            state,
            batch,
            microbatches=self._config.run.microbatches,
            count=self.scoring.count if self.scoring.leaves_out else None,
            has_model_state=True,
            tables=self.embeddings.ids(batch["inputs"]) or None,
            shard=self._config.run.shard_gradients,
        )

    def train_step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
        """One replica's step, for `parallelize`."""
        result = self.gradients(state, batch)
        state = state.apply_gradients(
            result.grads,
            model_state=result.model_state,
            weight=result.weight,
            tables=result.tables if state.tables else None,
            value=result.loss,
        )
        scale = {"loss_scale": state.loss_scale.scale} if state.loss_scale else {}
        return state, {"loss": result.loss, **scale}

    def measure(self, state: TrainState, batch: PyTree) -> dict[str, Any]:
        """For `evaluate`."""
        inputs = self.embeddings.lookup(state.tables, batch["inputs"])
        return self._measure(*tuning.variables(state), inputs, batch["labels"])

    def evaluate(self, state: TrainState, split: Mapping[str, Any], size: int) -> dict[str, float]:
        """The scores over all labels of `split` that count, with `size` examples to a replica."""
        scores = evaluate(self.measure, state, dict(split), batch_size_per_replica=size)
        return self.scoring.completed(scores)

    def input_limits(self) -> Any:
        """How many rows the model's embeddings have for each input, or for all of them."""
        limits = lookups.input_limits(self.forward, self.shapes, self.embeddings.looked_up)
        return self.embeddings.limited(limits)

    def forward(self, params: PyTree, model_state: PyTree, inputs: PyTree) -> jax.Array:
        """The model's outputs as it is evaluated: without dropout, and on running statistics."""
        return self.model(self._cast(params), model_state)(self._cast(inputs))

    def model(self, params: PyTree, model_state: PyTree) -> Any:
        """The model with these values, in evaluation mode."""
        model = self._assemble(params, model_state, jax.random.key(0))
        model.eval()
        return model

    def example(self, part: str) -> PyTree:
        return batch_like(self._data, part)

    def _loss(
        self,
        frozen: PyTree,
        params: PyTree,
        batch: PyTree,
        key: jax.Array,
        model_state: PyTree,
        rows: PyTree = None,
    ) -> tuple[jax.Array, PyTree]:
        model = self._assemble(params, tuning.together(model_state, frozen), key)
        model.train()
        inputs = self._cast(self.embeddings.filled(batch["inputs"], rows))
        loss = self.scoring.loss(model(inputs), batch["labels"])
        return loss, tuning.apart(_split(model)[3])["model_state"]

    def _measure(
        self, params: PyTree, model_state: PyTree, inputs: PyTree, labels: jax.Array
    ) -> dict[str, Any]:
        return self.scoring.measure(self.forward(params, model_state, inputs), labels)

    def _cast(self, tree: PyTree) -> PyTree:
        return self._precision.cast(tree) if self._precision else tree

    def _initialize(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The model's `params` and `model_state`. Tracing this also records its structure."""
        self._graph, params, streams, model_state = _split(self._build(key, load_weights=False))
        self._streams = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), streams)
        return params, model_state

    def _load(self, key: jax.Array, *, defer: bool = False) -> tuple[PyTree, PyTree]:
        _, params, _, model_state = _split(self._build(key, load_weights=True, defer=defer))
        if _outline((params, model_state)) != _outline(self.shapes):
            raise UsageError(
                f"model.name {show(self._section.name)} gives other variables with "
                "load_weights=True than with False; their names, shapes and types must be the same."
            )
        return params, model_state

    def _build(self, key: jax.Array, *, load_weights: bool, defer: bool = False) -> nnx.Module:
        name, targets, rngs = self._section.name, self._data["label_shape"], nnx.Rngs(key)
        supplied = {
            **self.embeddings.supplied,
            "classes": self._data["classes"] or (targets[-1] if targets else 1),
            "rngs": rngs,
            "load_weights": load_weights,
            "defer_weights": defer,
            **meshes.pipeline_arguments(self._config),
        }
        with nnx.use_eager_sharding(False):  # Annotations must not need a mesh to be made.
            model = factories.call("model", self._section, self._factory, **supplied)
        if isinstance(model, linen.Module):
            model = FromLinen(
                model, jax.tree.map(jnp.zeros_like, self.embeddings.embedded), rngs=rngs
            )
        if not isinstance(model, nnx.Module):
            raise UsageError(
                f"model.name {show(name)} returned {type(model).__name__}, but must return a "
                "flax.nnx.Module or a flax.linen.Module."
            )
        with nnx.use_eager_sharding(False):
            return tuning.tuned(self.embeddings.around(model, rngs), self._config, rngs)

    def _assemble(self, params: PyTree, model_state: PyTree, key: jax.Array) -> Any:
        shapes, structure = jax.tree.flatten(self._streams)
        streams = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jnp.zeros(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(shapes)
        ]
        # Copies belong to the current trace, so the model may update them under `grad`.
        return nnx.merge(
            self._graph, params, jax.tree.unflatten(structure, streams), model_state, copy=True
        )


def traffic_of(config: Config, task: Task, state: TrainState) -> Traffic:
    """What a device sends to other replicas in a step."""
    traffic = exchange_cost(state, task.embeddings.counts(config.data.batch_size_per_replica))
    if not config.run.shard_gradients:
        return traffic
    # Each microbatch sends the first half of an exchange.
    again = exchange_cost(state).bytes // 2 * (config.run.microbatches - 1)
    return traffic._replace(bytes=traffic.bytes + again)


def _require_fit(factory: factories.Factory, name: str, shape: Any) -> None:
    taken = factories.parameters(factory).get("input_shape")
    if taken and isinstance(shape, dict) and factories.mentions(taken.annotation, Sequence):
        raise UsageError(
            f"The model {show(name)} takes one array, but the data's inputs are a dict of "
            f'{show(list(shape))}; for ids, use the model "dlrm".'
        )


def _split(model: nnx.Module) -> tuple[Any, ...]:
    return nnx.split(model, nnx.Param, nnx.RngState, ...)


def _outline(tree: PyTree) -> list[tuple[str, Any, Any]]:
    return [(path, x.shape, jax.typeof(x).dtype) for path, x in named_leaves(tree)]


def _choices() -> dict[str, factories.Factory]:
    """The functions that make a model, without those that take one."""
    functions = factories.exported(models).items()
    return {name: x for name, x in functions if "model" not in factories.parameters(x)}
