"""The layers of one stage, run so that filler leaves no trace in a gradient.

A layer may give NaN on filler, and a cotangent of zero times that is NaN. So whatever a layer reads
passes a gate that drops the cotangent instead, the values that it closes over included.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._trees import PyTree, flatten
from fnpar.step.inputs import require_like
from fnpar.step.pipelines.schedule import Turn
from fnpar.step.programs import everywhere, is_stream, salted

Leaves = list[jax.Array]
Remat = bool | Callable[..., bool]

# A saved result of these could be a copy of a weight, of which every tick would keep another.
_MOVES = {
    *("dynamic_slice", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "split"),
    *("concatenate", "convert_element_type", "sharding_constraint", "reshard", "copy"),
}


def flattened(
    layer: Callable[..., PyTree], stacked: PyTree, batch: PyTree, key: list[jax.Array]
) -> Callable[..., Leaves]:
    """`layer` over lists of arrays, in which keys are their bits. `key` holds one key or none."""

    def flat(keys: Leaves, weights: Leaves, values: Leaves, number: Any, microbatch: Any) -> Leaves:
        def own(node: Any) -> Any:
            if not is_stream(node):
                return node
            return jax.tree.map(lambda stream: salted(stream, [microbatch]), node)

        params, x, keys = map(from_bits, (weights, values, keys), (stacked, batch, key))
        keys = [jax.random.fold_in(jax.random.fold_in(k, number), microbatch) for k in keys]
        result = layer(jax.tree.map(own, params, is_leaf=is_stream), x, *keys)
        require_like(result, x, "x, after a layer,")
        return [new.astype(old.dtype) for new, old in zip(as_bits(result), values, strict=True)]

    return flat


@dataclasses.dataclass(frozen=True)
class Layer:
    jaxpr: Any
    """That of a `flattened` layer."""
    policy: Callable[..., bool] | None
    """What the backward pass keeps of it."""

    @classmethod
    def of(cls, jaxpr: Any, remat: Remat) -> Layer:
        """JAX lets an outer checkpoint's policy overrule an inner one's, so we take the layer's."""
        if remat:
            return cls(jaxpr, None if remat is True else remat)
        own = (x.params["policy"] for x in everywhere(jaxpr) if x.primitive.name == "remat2")
        return cls(jaxpr, next(own, lambda primitive, *_, **__: primitive.name not in _MOVES))

    def run(self, runs: Held, shared: Held, slot: Any, turn: Turn, x: Leaves) -> Leaves:
        """One tick: `x` through the layers at `slot` of `runs`.

        `shared` is what the layer closes over, and then its key.
        """
        length = runs.values[0].shape[1]

        def one(x: Leaves, handles: Leaves, others: Leaves, index: jax.Array) -> Leaves:
            weights = [_at(_at(value, slot), index) for value in runs.values]
            operands = *_tied(weights, handles), *x, turn.run * length + index, turn.microbatch
            read, closed = _tied(shared.values, others), len(self.jaxpr.constvars)
            return jax.core.eval_jaxpr(self.jaxpr, read[:closed], *read[closed:], *operands)

        saving = jax.checkpoint(one, policy=self.policy, prevent_cse=False)
        others = shared.gated(turn.is_real)
        rows = runs.gated(turn.is_real, lambda x: _at(x, slot)), jnp.arange(length, dtype=jnp.int32)
        x = [jnp.where(turn.is_real, leaf, jnp.zeros_like(leaf)) for leaf in x]
        return lax.scan(lambda x, row: (saving(x, row[0], others, row[1]), None), x, rows)[0]


@dataclasses.dataclass(frozen=True)
class Held:
    """Arrays that every tick reads. Their derivatives go by way of handles, which nothing computes.

    So the ticks' gradients add up in float32 with no such copy of the values, and a run of layers
    gets its gradient in one piece though each layer reads its own weights from the whole stack.
    """

    values: Leaves
    handles: list[Any]

    @classmethod
    def of(cls, values: Leaves) -> Held:
        def handle(x: jax.Array) -> jax.Array | None:
            is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
            return x.astype(_widened(x.dtype)) if is_inexact else None

        return cls(values, list(map(handle, values)))

    def gated(self, is_real: jax.Array, part: Callable[..., jax.Array] = lambda x: x) -> list[Any]:
        return [
            None if handle is None else _gate(is_real, part(handle)).astype(value.dtype)
            for value, handle in zip(self.values, self.handles, strict=True)
        ]


def as_bits(tree: PyTree) -> Leaves:
    return [jax.random.key_data(x) if _is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(tree)]


def from_bits(leaves: Leaves, like: PyTree) -> PyTree:
    olds, structure = flatten(like)
    return structure.unflatten(
        jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if _is_key(old) else x
        for x, old in zip(leaves, olds, strict=True)
    )


def _widened(dtype: Any) -> Any:
    """JAX promotes no 8-bit float."""
    return jnp.float32 if dtype.itemsize < 4 else dtype


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Or its zeros would be kept.
def _gate(is_real: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(is_real, x, 0)


def _at(x: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _tied(values: Leaves, handles: list[Any]) -> Leaves:
    pairs = zip(values, handles, strict=True)
    return [value if handle is None else _with_derivative(value, handle) for value, handle in pairs]


@jax.custom_jvp
def _with_derivative(value: jax.Array, handle: jax.Array) -> jax.Array:
    return value


_with_derivative.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
