"""Ways to run a function on replicas, and to look at every copy of the result."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(devices, name="data"):
    return Mesh(np.array(jax.devices()[:devices]), (name,))


def replicated(function, devices, rows=1):
    """`function(tree, axis_name)` over a leading axis of `devices * rows`; keeps every result."""
    names = ("data", "row") if rows > 1 else "data"

    def on_device(tree):
        if rows > 1:
            return jax.vmap(lambda tree: function(tree, names), axis_name="row")(tree)
        result = function(jax.tree.map(lambda x: x[0], tree), names)
        return jax.tree.map(lambda x: x[None], result)

    specs = {"in_specs": P("data"), "out_specs": P("data")}
    return jax.jit(jax.shard_map(on_device, mesh=mesh_of(devices), check_vma=False, **specs))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def bits(x):
    if jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    x = np.asarray(x)
    return x.dtype, x.shape, x.tobytes()


def one_copy(stacked):
    """Asserts that all replicas' results are the same bits, and returns them."""

    def one(x):
        x = np.asarray(x)
        assert all(bits(row) == bits(x[0]) for row in x)
        return x[0]

    return jax.tree.map(one, stacked)


def assert_same_bits(a, b):
    assert [bits(x) for x in jax.tree.leaves(a)] == [bits(x) for x in jax.tree.leaves(b)]


def assert_copies_agree(tree):
    """Each device's copy of a replicated array, which JAX itself never compares."""
    for leaf in jax.tree.leaves(tree):
        if leaf.is_fully_replicated:
            assert len({bits(shard.data) for shard in leaf.addressable_shards}) == 1


def assert_close(a, b, tolerance=1e-5):
    ours, expected = jax.tree.leaves(a), jax.tree.leaves(b)
    for x, y in zip(ours, expected, strict=True):
        x, y = np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64)
        assert x.shape == y.shape
        np.testing.assert_allclose(
            x, y, rtol=0, atol=tolerance * max(np.abs(y).max(initial=0), 1e-30)
        )
