"""How a model's outputs are scored: by cross-entropy for classes, or else by squared error."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnpar import data
from fnpar._errors import UsageError
from fnpar.experiments.wording import show
from fnpar.loop import AUC


class Scoring:
    """The scores on the data that `description` describes. A label of -100 counts in none."""

    def __init__(self, description: Mapping[str, Any], model: str) -> None:
        self._data, self._model = description, model
        self.leaves_out: bool = description.get("leaves_out", False)

    def require(self, key: str, metric: str | None) -> None:
        """Refuses the config's `key` if it names a score that this data does not have."""
        classes = self._data["classes"]
        if metric in ("accuracy", "auc") and not classes:
            raise UsageError(f'{key} is "{metric}", but the data has no classes; use "loss".')
        if metric == "auc" and not self._ranks:
            raise UsageError(
                f'{key} is "auc", which needs two classes and one label for each example, but the '
                f"data has {classes:,} classes and labels of shape {self._data['label_shape']}; "
                'use "accuracy" or "loss".'
            )

    def count(self, batch: Mapping[str, Any]) -> jax.Array:
        return _counts(batch["labels"]).sum()

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        losses, counts = self.measure(outputs, labels)["loss"]
        if self.leaves_out:
            return (losses * counts).sum() / jnp.maximum(counts.sum(), 1)
        return losses.mean()

    def measure(self, outputs: jax.Array, labels: jax.Array) -> dict[str, Any]:
        """For `evaluate`: each example's mean over the labels that count, and how many they are."""
        classes = self._data["classes"]
        if data.is_language(self._data):  # Pretrained models pad their vocabulary.
            classes = max(classes, outputs.shape[-1])
        wanted = (*labels.shape, classes) if classes else labels.shape
        if not classes and outputs.shape == (*wanted, 1):
            outputs = outputs[..., 0]
        if outputs.shape != wanted:
            raise UsageError(
                f"The model {show(self._model)} gives outputs of shape {outputs.shape[1:]} "
                f"for an example, but the labels call for {wanted[1:]}."
            )
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        counts = _counts(labels) if self.leaves_out else jnp.ones(labels.shape, bool)
        labels = jnp.where(counts, labels, 0)
        if classes:
            labels = labels.astype(jnp.int32)  # As an index, a narrow type could overflow.
            # Optax's form has a constant scatter in its gradient, which XLA takes seconds to fold.
            right = jnp.take_along_axis(outputs, labels[..., None], -1)[..., 0]
            scores = {
                "loss": jax.nn.logsumexp(outputs, -1) - right,
                "accuracy": outputs.argmax(-1) == labels,
            }
        else:
            scores = {"loss": jnp.square(outputs - labels)}
        axes = tuple(range(1, labels.ndim))
        each = counts.sum(axes, jnp.float32)
        totals = {name: jnp.where(counts, x, 0).sum(axes) for name, x in scores.items()}
        means: dict[str, Any] = {k: (x / jnp.maximum(each, 1), each) for k, x in totals.items()}
        if self._ranks:
            means["auc"] = AUC(outputs[:, 1] - outputs[:, 0], labels, each)
        return means

    def completed(self, scores: dict[str, float]) -> dict[str, float]:
        """What `evaluate` gave, with the scores that follow from it."""
        examples = scores.pop("examples")
        if data.is_language(self._data):
            scores["perplexity"] = math.inf if scores["loss"] > 700 else math.exp(scores["loss"])
        return scores | {"examples": examples}

    @property
    def _ranks(self) -> bool:
        return self._data["classes"] == 2 and not self._data["label_shape"]


def _counts(labels: jax.Array) -> jax.Array:
    return labels.astype(jnp.float32) != data.LEFT_OUT
