"""Training part of a model: frozen weights, and low-rank adapters."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from fnpar._checks import is_number, positive_int
from fnpar._errors import UsageError
from fnpar.models._dense import Dense

Model = TypeVar("Model", bound=nnx.Module)
Path = tuple[Any, ...]


class Frozen(nnx.Variable):
    """A weight that is not trained. Give these to `TrainState.create` as `extras`.

        graph, params, frozen = nnx.split(model, nnx.Param, fnpar.models.Frozen)

    They then get no gradient, no optimizer state and no exchange.
    """


class Adapted(nnx.Module):
    """A dense layer plus `scale * x @ down @ up`, with no product of the layer's size."""

    def __init__(self, base: Any, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        stack, inputs, outputs = _axes(base)
        marks: dict[str, Any] = {"stacked": True} if stack else {}
        if stack and (stage := base.kernel.out_sharding[0]):
            marks |= {"out_sharding": (stage,), "eager_sharding": False}
        bound = 1 / math.sqrt(math.prod(inputs))
        down = jax.random.uniform(
            rngs.params(), (*stack, *inputs, rank), jnp.float32, -bound, bound
        )
        self.base, self.scale, self.contracted = base, scale, len(inputs)
        self.down = nnx.Param(down, **marks)
        self.up = nnx.Param(jnp.zeros((*stack, rank, *outputs), jnp.float32), **marks)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        y = self.base(x, **options)
        narrow = jnp.tensordot(x, self.down[...].astype(y.dtype), self.contracted)
        change = jnp.tensordot(self.scale * narrow, self.up[...].astype(y.dtype), 1)
        return y + change.astype(y.dtype)

    def merged(self) -> Any:
        base = nnx.clone(self.base)
        stack, inputs, _ = _axes(base)
        down, up = self.down[...], self.up[...]
        down = down.reshape(*stack, math.prod(inputs), -1)
        change = jnp.matmul(down, up.reshape(*stack, down.shape[-1], -1), precision="highest")
        base.kernel.set_value(base.kernel[...] + self.scale * change.reshape(base.kernel.shape))
        return base


def freeze(model: Model, patterns: Sequence[str]) -> Model:
    """A copy of `model` in which the parameters that match a pattern are `Frozen`.

    A parameter's name is its path with dots, such as "blocks.query.kernel". A pattern matches any
    run of its parts, and may hold `*`: "tokens", "*norm" and "blocks.query" are patterns. One that
    matches nothing is an error, which lists the names. The layers of a stack are frozen together.
    """
    return _frozen(model, _matching(patterns, _parameters(model), "parameter"))


def add_adapters(
    model: Model,
    *,
    rank: int = 8,
    alpha: float | None = None,
    targets: Sequence[str] = ("*",),
    also_train: Sequence[str] = (),
    rngs: nnx.Rngs | None = None,
) -> Model:
    """A frozen copy of `model` with low-rank adapters to train (LoRA; Hu et al., 2021).

    Each adapted layer adds `alpha / rank * x @ down @ up` to its output. `up` starts at zero, so
    the copy first computes what `model` does.

    Args:
        model: Its dense layers are those of `llama`, `gpt2` and `transformer`, and any `nnx.Linear`
            and `nnx.LinearGeneral`.
        rank: The width between `down` and `up`.
        alpha: The scale times the rank; by default, the rank.
        targets: Patterns, as for `freeze`, of the layers to adapt, such as "query" and "value".
        also_train: Patterns of the parameters that are not to be frozen.
        rngs: The source of each `down`.
    """
    rank = positive_int("rank", rank)
    if alpha is not None and not (is_number(alpha) and 0 < alpha < math.inf):
        raise UsageError(f"alpha is {alpha!r}, but must be a number above 0.")
    modules = dict(nnx.iter_modules(model))
    if any(isinstance(module, Adapted) for module in modules.values()):
        raise UsageError("The model has adapters already; call merge_adapters first.")
    layers = [path for path, module in modules.items() if _is_dense(module)]
    if not (layers and targets):
        raise UsageError(
            "Nothing can be adapted: the model needs a dense layer of NNX, and targets a pattern."
        )
    chosen, parameters = _matching(targets, layers, "dense layer"), _parameters(model)
    streams = nnx.Rngs(0) if rngs is None else rngs

    def adapt(path: Path, node: Any) -> Any:
        return Adapted(node, rank, (alpha or rank) / rank, streams) if path in chosen else node

    rest = set(parameters) - _matching(also_train, parameters, "parameter")
    return nnx.recursive_map(adapt, _frozen(model, rest))


def merge_adapters(model: Model) -> Model:
    """A copy of `model` with each adapter added to its layer's kernel. It computes the same."""
    return nnx.recursive_map(lambda _, x: x.merged() if isinstance(x, Adapted) else x, model)


def _parameters(model: nnx.Module) -> list[Path]:
    return [path for path, _ in nnx.to_flat_state(nnx.state(model, (nnx.Param, Frozen)))]


def _frozen(model: Model, paths: set[Path]) -> Model:
    def convert(path: Path, variable: nnx.Variable) -> nnx.Variable:
        if path not in paths:
            return variable
        return Frozen.from_metadata(variable.get_value(), variable.get_metadata())

    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(convert, state), copy=True)


def _matching(patterns: Sequence[str], paths: Iterable[Path], what: str) -> set[Path]:
    if isinstance(patterns, str):
        raise UsageError(f"Give a list of patterns, such as [{patterns!r}].")
    names, found = {path: ".".join(map(str, path)) for path in paths}, set()
    for pattern in patterns:
        matches = {x for x in names if fnmatch.fnmatchcase(f".{names[x]}.", f"*.{pattern}.*")}
        if not matches:
            listed = ", ".join(list(names.values())[:20]) + ", ..." * (len(names) > 20)
            raise UsageError(f"The pattern {pattern!r} matches no {what}. The model has {listed}.")
        found |= matches
    return found


def _is_dense(module: Any) -> bool:
    if isinstance(module, nnx.LinearGeneral):
        return not module.batch_axis and module.axis == tuple(range(-len(module.axis), 0))
    return isinstance(module, Dense | nnx.Linear)


def _axes(layer: Any) -> tuple[tuple[int, ...], ...]:
    """The kernel's shape in three parts: that of a stack of layers, of an input, of an output."""
    inputs, outputs = 1, len(layer.spec) - 1 if isinstance(layer, Dense) else 1
    if isinstance(layer, nnx.LinearGeneral):
        inputs, outputs = len(layer.in_features), len(layer.out_features)
    shape = layer.kernel.get_value().shape
    return shape[: -inputs - outputs], shape[-inputs - outputs : -outputs], shape[-outputs:]
