"""LeNet-5."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from flax import nnx

from fnpar._errors import UsageError
from fnpar.models._mlp import MLP


class LeNet(nnx.Module):
    def __init__(self, input_shape: Sequence[int], classes: int, *, rngs: nnx.Rngs) -> None:
        height, width, channels = input_shape
        # The second convolution is unpadded, as in the paper, wherever the image is large enough.
        trim = 4 if min(height, width) >= 12 else 0
        self.first = nnx.Conv(channels, 6, (5, 5), padding="SAME", rngs=rngs)
        self.second = nnx.Conv(6, 16, (5, 5), padding="VALID" if trim else "SAME", rngs=rngs)
        features = 16 * ((height // 2 - trim) // 2) * ((width // 2 - trim) // 2)
        self.head = MLP([features, 120, 84, classes], rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        for convolution in (self.first, self.second):
            images = _max_pool(jax.nn.relu(convolution(images)))
        return self.head(images)


def _max_pool(images: jax.Array) -> jax.Array:
    """2 by 2 pooling as a plain reduction, whose gradient needs no select-and-scatter."""
    count, height, width, channels = images.shape
    rows, columns = height // 2, width // 2
    blocks = images[:, : 2 * rows, : 2 * columns].reshape(count, rows, 2, columns, 2, channels)
    return blocks.max(axis=(2, 4))


def lenet(*, input_shape: Sequence[int], classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, from images to `classes` logits.

    Two 5 by 5 convolutions of 6 and 16 channels, each pooled by 2, then dense layers of 120 and 84.

    Args:
        input_shape: One image's (height, width, channels), at least 4 by 4.
        classes: The number of outputs.
        rngs: The source of the initial weights.
    """
    if len(input_shape) != 3 or min(input_shape[:2]) < 4:
        raise UsageError(
            f"lenet takes images of shape (height, width, channels), at least 4 by 4, but the "
            f"examples have shape {tuple(input_shape)}; reshape them, or use mlp."
        )
    return LeNet(input_shape, classes, rngs=rngs)
