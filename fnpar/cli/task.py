"""Supervised learning with the data and the model that a config names."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from fnpar import data, models
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.cli import factories
from fnpar.cli.config import Config, Data
from fnpar.cli.wording import show
from fnpar.training.state import TrainState


def load_dataset(section: Data) -> data.Dataset:
    choices = factories.returning(data.Dataset, factories.exported(data))
    factory = factories.find("data", section.name, choices)
    dataset = factories.call(
        "data", section.name, factory, section.arguments, own_keys=Data.model_fields
    )
    if not isinstance(dataset, data.Dataset):
        raise UsageError(
            f"data.name {show(section.name)} returned {type(dataset).__name__}, but must return "
            "a fnpar.data.Dataset."
        )
    return dataset


class Task:
    """A model's functions on a data set: cross-entropy for classes, or else squared error.

    The model's `nnx.Param`s are the state's `params`, and its other variables, such as BatchNorm's,
    the `model_state`. Its random streams are not stored, but made from `state.key` at each step.
    """

    def __init__(self, config: Config) -> None:
        self._section = config.model
        self._factory = factories.find("model", config.model.name, factories.exported(models))
        self.dataset = load_dataset(config.data)
        # One compilation makes all the variables, where eager code would compile for each.
        self.initialize = jax.jit(self._initialize)
        self.shapes = self.initialize.eval_shape(jax.ShapeDtypeStruct((), jnp.uint32))
        example = {
            key: jax.ShapeDtypeStruct((2, *array.shape[1:]), array.dtype)
            for key, array in self.dataset.train.items()
        }
        jax.eval_shape(self._measure, *self.shapes, example)

    def train_step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
        """One replica's step, for `parallelize`."""

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            model = self._assemble(params, state.model_state, state.key)
            model.train()
            loss = self._scores(model(batch["inputs"]), batch["labels"])["loss"].mean()
            return loss, _split(model)[3]

        (loss, model_state), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads, model_state=model_state, value=loss), {"loss": loss}

    def measure(self, state: TrainState, batch: PyTree) -> dict[str, jax.Array]:
        """Each example's scores, for `evaluate`."""
        return self._measure(state.params, state.model_state, batch)

    def _measure(self, params: PyTree, model_state: PyTree, batch: PyTree) -> dict[str, jax.Array]:
        model = self._assemble(params, model_state, jax.random.key(0))
        model.eval()
        return self._scores(model(batch["inputs"]), batch["labels"])

    def _initialize(self, seed: jax.Array) -> tuple[PyTree, PyTree]:
        """The model's `params` and `model_state`. Tracing this also records its structure."""
        name, dataset = self._section.name, self.dataset
        targets = dataset.train["labels"].shape[1:]
        supplied = {
            "input_shape": dataset.input_shape,
            "classes": dataset.classes or (targets[-1] if targets else 1),
            "rngs": nnx.Rngs(jax.random.key(seed)),
        }
        model = factories.call(
            "model", name, self._factory, self._section.arguments, supplied=supplied
        )
        if not isinstance(model, nnx.Module):
            raise UsageError(
                f"model.name {show(name)} returned {type(model).__name__}, but must return a "
                "flax.nnx.Module."
            )
        self._graph, params, streams, model_state = _split(model)
        self._streams = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), streams)
        return params, model_state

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

    def _scores(self, outputs: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
        classes = self.dataset.classes
        wanted = (*labels.shape, classes) if classes else labels.shape
        if not classes and outputs.shape == (*wanted, 1):
            outputs = outputs[..., 0]
        if outputs.shape != wanted:
            raise UsageError(
                f"The model {show(self._section.name)} gives outputs of shape {outputs.shape[1:]} "
                f"for an example, but the labels call for {wanted[1:]}."
            )
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        if classes:
            scores = {
                "loss": optax.softmax_cross_entropy_with_integer_labels(outputs, labels),
                "accuracy": outputs.argmax(-1) == labels,
            }
        else:
            scores = {"loss": jnp.square(outputs - labels)}
        return {name: x.reshape(len(labels), -1).mean(1) for name, x in scores.items()}


def _split(model: nnx.Module) -> tuple[Any, ...]:
    return nnx.split(model, nnx.Param, nnx.RngState, ...)
