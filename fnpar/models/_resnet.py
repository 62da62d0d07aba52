"""Residual networks, laid out as in torchvision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from fnpar._checks import check_choice, positive_int
from fnpar._errors import UsageError
from fnpar.models._batch_norm import BatchNorm, Scope

Stem = Literal["imagenet", "small"]

_HE_NORMAL = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")


class Unit(nnx.Module):
    """A square convolution and its normalization."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, scope: Scope, rngs: nnx.Rngs
    ) -> None:
        # "SAME" would pad a strided convolution on one side only.
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=_HE_NORMAL,
            rngs=rngs,
        )
        self.norm = BatchNorm(outputs, scope=scope)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    """Two 3 by 3 units, or a bottleneck of 1, 3 and 1 that widens by 4, beside a shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, scope: Scope, rngs: nnx.Rngs
    ) -> None:
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.units = nnx.List([Unit(*sizes, scope, rngs) for sizes in plan])
        self.units[-1].norm.scale.set_value(jnp.zeros(self.outputs, jnp.float32))
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = Unit(inputs, self.outputs, 1, stride, scope, rngs) if reshapes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        first, *others = self.units
        branch = first(x)
        for unit in others:
            branch = unit(jax.nn.relu(branch))
        return jax.nn.relu(branch + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        *,
        depths: Sequence[int],
        bottleneck: bool,
        stem: Stem,
        scope: Scope,
        width: int,
        rngs: nnx.Rngs,
    ) -> None:
        if len(input_shape) != 3 or min(input_shape) < 1:
            raise UsageError(
                "A ResNet takes images of shape (height, width, channels), but the examples have "
                f"shape {tuple(input_shape)}; reshape them, or use mlp."
            )
        check_choice("stem", stem, *get_args(Stem))
        positive_int("width", width)
        self.pooled = stem == "imagenet"
        size, stride = (7, 2) if self.pooled else (3, 1)
        self.stem = Unit(input_shape[-1], width, size, stride, scope, rngs)
        blocks, features = [], width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                blocks.append(Block(features, width << stage, stride, bottleneck, scope, rngs))
                features = blocks[-1].outputs
        self.blocks = nnx.List(blocks)
        self.head = nnx.Linear(features, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.stem(images))
        if self.pooled:
            x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def resnet18(
    *,
    input_shape: Sequence[int],
    classes: int,
    rngs: nnx.Rngs,
    stem: Stem = "imagenet",
    batch_norm: Scope = "per_replica",
    width: int = 64,
) -> nnx.Module:
    """ResNet-18 (He et al., 2016), from images to `classes` logits.

    Each block starts as its shortcut alone, since the scale of its last `BatchNorm` is 0 (Goyal et
    al., 2017). The layers are those of torchvision. There are no pretrained weights.

    Args:
        input_shape: One image's (height, width, channels).
        classes: The number of outputs.
        rngs: The source of the initial weights.
        stem: "imagenet" shrinks the image by 4, with a 7 by 7 convolution and max pooling. "small",
            for images of about 32 by 32, keeps its size, with a 3 by 3 convolution.
        batch_norm: The scope of every `BatchNorm`.
        width: The channels of the first stage. Each of the other three doubles them.
    """
    return ResNet(
        input_shape,
        classes,
        depths=(2, 2, 2, 2),
        bottleneck=False,
        stem=stem,
        scope=batch_norm,
        width=width,
        rngs=rngs,
    )


def resnet50(
    *,
    input_shape: Sequence[int],
    classes: int,
    rngs: nnx.Rngs,
    stem: Stem = "imagenet",
    batch_norm: Scope = "per_replica",
    width: int = 64,
) -> nnx.Module:
    """ResNet-50, with the stride in each bottleneck's 3 by 3 convolution ("version 1.5").

    Args:
        input_shape: One image's (height, width, channels).
        classes: The number of outputs.
        rngs: The source of the initial weights.
        stem: "imagenet" or "small", as for `resnet18`.
        batch_norm: The scope of every `BatchNorm`.
        width: The inner channels of the first stage. Each of the other three doubles them.
    """
    return ResNet(
        input_shape,
        classes,
        depths=(3, 4, 6, 3),
        bottleneck=True,
        stem=stem,
        scope=batch_norm,
        width=width,
        rngs=rngs,
    )
