import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar import collectives
from tests.replicas import assert_close, assert_same_bits, mesh_of, one_copy, replicated

LAYOUTS = pytest.mark.parametrize(("devices", "rows"), [(1, 6), (2, 3), (6, 1)])


def floats():
    rng = np.random.default_rng(0)
    return {
        "w": rng.normal(size=(6, 5, 3)).astype(np.float32),
        "empty": np.zeros((6, 0), np.float32),
        "bf16": rng.normal(size=(6, 41)).astype(jnp.bfloat16),
    }


@LAYOUTS
@pytest.mark.usefixtures("like_a_large_tree")
def test_mean(devices, rows):
    tree = {**floats(), "near_the_limit": np.full((6, 3), 60000, np.float16)}
    result = one_copy(replicated(collectives.mean, devices, rows)(tree))
    for name, x in tree.items():
        assert result[name].dtype == x.dtype
        assert_close(result[name], x.astype(np.float64).mean(0), 1e-6 if name == "w" else 1e-2)


@LAYOUTS
def test_sum(devices, rows):
    tree = {**floats(), "count": np.arange(6, dtype=np.int32), "flag": np.arange(6) % 2 == 0}
    result = one_copy(replicated(collectives.sum, devices, rows)(tree))
    for name, x in tree.items():
        assert result[name].dtype == (np.int32 if name == "flag" else x.dtype)
        assert_close(result[name], x.astype(np.float64).sum(0), 1e-2 if name == "bf16" else 1e-6)


@LAYOUTS
def test_broadcast_keeps_every_bit(devices, rows):
    odd = np.full((6, 3), np.nan, np.float32)
    odd[4] = -0.0, 1e-42, np.inf
    tree = {
        **floats(),
        "odd": odd,
        "count": np.arange(6, dtype=np.int8) - 9,
        "flag": np.arange(6) == 4,
        "complex": (np.arange(6) * (1 + 2j)).astype(np.complex64),
        "key": jax.random.split(jax.random.key(0), 6),
    }
    result = replicated(functools.partial(collectives.broadcast, root=4), devices, rows)(tree)
    for each in (result, tree):
        each["key"] = jax.random.key_data(each["key"])
    assert_same_bits(one_copy(result), jax.tree.map(lambda x: x[4], tree))


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("collective", "gradient"),
    [
        (collectives.mean, [0.25] * 4),
        (collectives.sum, [1] * 4),
        (collectives.broadcast, [1, 0, 0, 0]),
    ],
)
def test_derivatives_under_a_checked_shard_map(collective, gradient, dtype):
    run = jax.shard_map(
        lambda x: collective(x[0], "data"), mesh=mesh_of(4), in_specs=P("data"), out_specs=P()
    )
    assert jax.jit(jax.grad(run))(jnp.ones(4, dtype)).tolist() == gradient


def test_mistakes():
    x = {"n": jnp.arange(2)}
    with pytest.raises(TypeError, match=r"\['n'\] is int32"):
        jax.vmap(lambda x: collectives.mean(x, "i"), axis_name="i")(x)
    with pytest.raises(fnpar.UsageError, match=r"root=2 .* from 0 to 1"):
        jax.vmap(lambda x: collectives.broadcast(x, "i", root=2), axis_name="i")(x)
