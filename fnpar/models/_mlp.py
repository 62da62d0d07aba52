"""The multilayer perceptron."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jax
from flax import nnx

from fnpar.models._batch_norm import BatchNorm, Scope
from fnpar.models._sizes import require_widths


class MLP(nnx.Module):
    """Dense layers from each width to the next, with ReLU between them."""

    def __init__(
        self, widths: Sequence[int], *, rngs: nnx.Rngs, batch_norm: Scope | None = None
    ) -> None:
        self.layers = nnx.List(
            [nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)]
        )
        self.norms = nnx.List(
            [BatchNorm(width, scope=batch_norm) for width in widths[1:-1]] if batch_norm else []
        )

    def __call__(self, inputs: jax.Array) -> jax.Array:
        first, *others = self.layers
        values = first(inputs.reshape(inputs.shape[0], -1))
        for layer, norm in itertools.zip_longest(others, self.norms):
            values = layer(jax.nn.relu(values if norm is None else norm(values)))
        return values


def mlp(
    *,
    input_shape: Sequence[int],
    classes: int,
    rngs: nnx.Rngs,
    hidden: Sequence[int] = (128, 64),
    batch_norm: Scope | None = None,
) -> nnx.Module:
    """A ReLU network from a batch of examples, each flattened, to `classes` logits.

    Args:
        input_shape: The shape of one example.
        classes: The number of outputs.
        rngs: The source of the initial weights.
        hidden: The width of each hidden layer. With none, the model is linear.
        batch_norm: The scope of a `BatchNorm` before each ReLU, if there is to be one.
    """
    require_widths("hidden", hidden)
    return MLP([math.prod(input_shape), *hidden, classes], rngs=rngs, batch_norm=batch_norm)
