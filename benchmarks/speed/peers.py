"""What a JAX user would write without fnpar."""

import jax
import jax.numpy as jnp
from jax import lax


def _coefficients(dots):
    ab, aa, bb = dots
    return (jnp.where(norm > 0, 1 - ab / (2 * norm), 1) for norm in (aa, bb))


def pair(a, b):
    x, y = a.astype(jnp.float32), b.astype(jnp.float32)
    first, second = _coefficients([jnp.vdot(x, y), jnp.vdot(x, x), jnp.vdot(y, y)])
    return (first * x + second * y).astype(a.dtype)


def tree_of_pairs(tree):
    """Adasum over each leaf's leading axis, a level at a time."""

    def reduce(rows):
        while len(rows) > 1:
            rows = jax.vmap(pair)(rows[::2], rows[1::2])
        return rows[0]

    return jax.tree.map(reduce, tree)


def unrolled_pairs(tree):
    """The same a pair at a time, which runs faster on a CPU and compiles more slowly."""

    def reduce(rows):
        level = list(rows)
        while len(level) > 1:
            level = [pair(a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
        return level[0]

    return jax.tree.map(reduce, tree)


def butterfly(tree, axis_name):
    """Partners swap whole vectors at each level. bfloat16 travels as it is, not widened."""
    devices = lax.axis_size(axis_name)
    for level in range(devices.bit_length() - 1):
        partners = [(device, device ^ (1 << level)) for device in range(devices)]

        def step(x, partners=partners):
            bits = lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x
            theirs = lax.bitcast_convert_type(lax.ppermute(bits, axis_name, partners), x.dtype)
            return pair(x, theirs)

        tree = jax.tree.map(step, tree)
    return tree
