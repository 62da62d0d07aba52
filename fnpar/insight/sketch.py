"""Short vectors that stand in for large ones: sums and dot products need no large exchange."""

from __future__ import annotations

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

Leaves = list[jax.Array]

# In widths. Flattening spreads a leaf over all of the sketch, but would gather its shards; a larger
# one is first summed down to its longest axis.
_LARGEST_FLATTENED = 16


def squared_norms(x: jax.Array, stacked: bool) -> jax.Array:
    """A vector with that of each layer, in float32. A leaf that is not `stacked` is one layer."""
    within = range(int(stacked), jnp.ndim(x))
    total = jnp.stack([jnp.square(part).sum(within) for part in _real_parts(x)]).sum(0)
    return _whole(total) if stacked else total[None]


def sketches(x: jax.Array, stacked: bool, width: int, seed: jax.Array) -> jax.Array:
    """A row for each layer, which is the sketch that it has as a leaf."""
    if not stacked:
        return sketch([x], width, seed)[None]
    return _whole(jax.vmap(lambda layer: sketch([layer], width, seed))(x))


def sketch(leaves: Leaves, width: int, seed: jax.Array) -> jax.Array:
    """At most `width` float32 values, each a sum of some of the leaves' values with random signs.

    This is a count sketch (Charikar, Chen and Farach-Colton, 2002). It is linear, and over the
    seeds the dot product of two sketches averages that of the originals. Up to `width` values in
    all, it is exact. The signs follow from each value's position, so sharding does not matter.
    """
    parts = [jnp.atleast_1d(part) for x in leaves if jnp.size(x) for part in _real_parts(x)]
    if not parts:
        return jnp.zeros(1, jnp.float32)
    lengths = [length for x in parts for length in x.shape]
    stream = _mix(_mix(seed.astype(jnp.uint32)) + jnp.arange(sum(lengths), dtype=jnp.uint32)) | 1
    # The barrier keeps XLA from hashing again for every value.
    words = map(_whole, lax.split(lax.optimization_barrier(_whole(stream)), lengths))
    lines = []
    for x in parts:
        own = list(itertools.islice(words, x.ndim))
        if x.size > _LARGEST_FLATTENED * width:
            longest = x.shape.index(max(x.shape))
            line = _with_signs(x, own).sum([axis for axis in range(x.ndim) if axis != longest])
        else:
            line = _with_signs(_whole(x), own).reshape(-1)
        lines.append(_whole(line))
    line = _whole(jnp.concatenate(lines))
    if len(line) <= width:
        return line
    return jnp.pad(line, (0, -len(line) % width)).reshape(-1, width).sum(0)


def _whole(x: jax.Array) -> jax.Array:
    """On every device of a replica.

    Left to itself, XLA splits the joined line like some leaf, and then reshards every other leaf to
    match, with several collectives and a warning for each.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_split = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    return lax.with_sharding_constraint(x, jax.P()) if is_split else x


def _real_parts(x: jax.Array) -> Leaves:
    parts = (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)
    return [jnp.asarray(part, jnp.float32) for part in parts]


def _with_signs(x: jax.Array, words: list[jax.Array]) -> jax.Array:
    """A value's sign is the top bit of the product of a random odd word from each axis."""
    spread = [lax.broadcast_in_dim(line, x.shape, (axis,)) for axis, line in enumerate(words)]
    return jnp.where(functools.reduce(jnp.multiply, spread) >> 31 == 0, x, -x)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, which costs a small part of what `jax.random` would."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
