"""Causal attention: over whole rows for training, and over a cache for generation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._errors import UsageError
from fnpar.models._dense import AXIS
from fnpar.step import DATA_AXIS

Implementation = Literal["auto", "xla", "cudnn"]


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    window: int | None,
    implementation: Implementation,
) -> jax.Array:
    """Each is `[rows, length, heads, size]`. A token sees the last `window`, itself included."""
    span = (window - 1, 0) if window and window < keys.shape[1] else None
    mix = functools.partial(_attention, is_causal=True, local_window_size=span)
    if implementation != "xla" and _is_for_cuda(queries):
        fused = functools.partial(_fused, functools.partial(mix, implementation="cudnn"))
        if not (obstacle := _obstacle(fused, queries, keys, values)):
            return fused(queries, keys, values)
        if implementation == "cudnn":
            raise UsageError(f'attention is "cudnn", but {obstacle}; change that, or use "auto".')
    return mix(queries, keys, values, implementation="xla")


def is_fusable(dtype: Any, head_size: int) -> bool:
    """Whether cuDNN's attention, and its gradient, take these on all GPUs that have them."""
    return dtype in (jnp.bfloat16, jnp.float16) and head_size % 8 == 0 and head_size <= 128


class Cache(NamedTuple):
    """The keys and values of the `length` tokens so far, as `[layers, rows, room, heads, size]`."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any) -> Cache:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    def positions(self, count: int) -> jax.Array:
        """Those of the next `count` tokens."""
        return self.length + jnp.arange(count)

    def attend(
        self,
        layer: int | jax.Array,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        *,
        window: int | None = None,
    ) -> tuple[jax.Array, Cache]:
        """As `attend`, for the next tokens. The cache that it returns has their keys and values."""
        keys, values = (
            lax.dynamic_update_slice(
                old, new[None].astype(old.dtype), (layer, 0, self.length, 0, 0)
            )
            for old, new in ((self.keys, keys), (self.values, values))
        )
        ages = self.positions(queries.shape[1])[:, None] - jnp.arange(keys.shape[2])
        seen = (ages >= 0) & (ages < (window or keys.shape[2]))
        attended = _attention(queries.astype(keys.dtype), keys[layer], values[layer], mask=seen)
        return attended, self._replace(keys=keys, values=values)

    def advanced(self, count: int) -> Cache:
        """Once every layer has seen `count` more tokens."""
        return self._replace(length=self.length + count)


def require_room(context: int, room: int) -> None:
    """For a model that has nothing for positions beyond its `context`."""
    if room > context:
        raise UsageError(
            f"The model has positions for {context:,} tokens, but {room:,} are needed; use a "
            "shorter prompt, or ask for fewer tokens."
        )


def _attention(queries: jax.Array, *others: jax.Array, **options: Any) -> jax.Array:
    dtype = queries.dtype
    if dtype == jnp.float16 and options.get("implementation") != "cudnn":
        # JAX would ask for a product in float16 that only GPUs compile.
        queries, *others = (x.astype(jnp.float32) for x in (queries, *others))  # type: ignore[assignment]
    return jax.nn.dot_product_attention(queries, *others, **options).astype(dtype)


def _fused(mix: Callable[..., jax.Array], *parts: jax.Array) -> jax.Array:
    """JAX has no gradient of cuDNN's call at an odd length. No token sees one that is added."""
    length = parts[0].shape[1]
    even = (jnp.pad(x, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for x in parts)
    return _on_each_device(mix, *(even if length % 2 else parts))[:, :length]


def _on_each_device(mix: Callable[..., jax.Array], *parts: jax.Array) -> jax.Array:
    """Splits rows and heads by hand, since JAX cannot partition cuDNN's call inside a step."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes:
        return mix(*parts)
    rows, _, heads, _ = parts[1].shape
    others = tuple(name for name in mesh.auto_axes if name not in (AXIS, DATA_AXIS))
    by_row = others and rows % math.prod(mesh.shape[name] for name in others) == 0
    by_head = AXIS in mesh.auto_axes and heads % mesh.shape[AXIS] == 0
    spec = jax.P(others if by_row else None, None, AXIS if by_head else None)
    names = set(mesh.auto_axes)
    return jax.shard_map(mix, in_specs=spec, out_specs=spec, axis_names=names, check_vma=False)(
        *parts
    )


def _is_for_cuda(queries: jax.Array) -> bool:
    if not isinstance(queries.shape[0], int):  # An export, which must run on every platform.
        return False
    target = jax.sharding.get_abstract_mesh().abstract_device
    if target and target.device_kind == "cpu":
        return False
    device = jax.local_devices()[0]
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def _obstacle(fused: Callable[..., jax.Array], *parts: jax.Array) -> str | None:
    """Why cuDNN cannot take these, if it cannot. JAX has no fall-back of its own."""
    size, dtype = parts[0].shape[-1], parts[0].dtype
    if float(jax.local_devices()[0].compute_capability) < 8:
        return "the GPU is older than Ampere"
    if not is_fusable(dtype, size):
        return (
            "that needs bfloat16 or float16 and a head size that is a multiple of 8 up to 128, "
            f"and gets {dtype} and {size}"
        )
    try:  # JAX knows which version of cuDNN each GPU needs, and checks more for a gradient.
        jax.eval_shape(lambda *x: jax.vjp(fused, *x)[0], *parts)
    except RuntimeError as error:
        return f"JAX says: {str(error).rstrip('.')}"
    return None
