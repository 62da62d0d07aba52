"""The weights that [lora] and [freeze] keep out of training, and their place in a state."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fnpar import models
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.experiments.config import Config
from fnpar.step import TrainState


def tuned(model: nnx.Module, config: Config, rngs: nnx.Rngs) -> nnx.Module:
    """`model` with the config's adapters and frozen weights."""
    section = "lora"
    try:
        if config.lora:
            model = models.add_adapters(model, **config.lora.model_dump(), rngs=rngs)
        section = "freeze"
        if config.freeze:
            model = models.freeze(model, config.freeze.parameters)
            if not nnx.state(model, nnx.Param):
                raise UsageError("Every parameter is frozen; leave some to train.")
    except UsageError as error:
        raise UsageError(f"[{section}] {error}") from None
    if config.precision.compute != "float32":  # What never changes needs no float32 original.
        for frozen in jax.tree.leaves(nnx.state(model, models.Frozen), _is_variable):
            if jnp.issubdtype(frozen.get_value().dtype, jnp.floating):
                frozen.set_value(frozen.get_value().astype(config.precision.compute))
    return model


def apart(others: nnx.State) -> dict[str, PyTree]:
    """A model's variables beside its parameters, as arguments of `TrainState.create`."""
    frozen, model_state = nnx.split_state(others, models.Frozen, ...)
    return {"model_state": model_state, "extras": frozen} if frozen else {"model_state": others}


def together(model_state: PyTree, extras: PyTree) -> PyTree:
    """Undoes `apart`."""
    return nnx.merge_state(model_state, extras) if extras else model_state


def variables(state: TrainState) -> tuple[PyTree, PyTree]:
    """The parameters, and all other variables."""
    return state.params, together(state.model_state, state.extras)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
