import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from fnpar.loop.consistency import check_drift, tree_sha256
from tests.loop import toy


def test_the_hash_sees_values_names_and_shapes_but_not_devices():
    def digest(name="w", values=(1, 2, 3, 4), devices=1):
        sharding = NamedSharding(toy.mesh_of(devices), PartitionSpec("data"))
        return tree_sha256({name: jax.device_put(np.float32(values), sharding)})

    assert digest() == digest(devices=2)
    others = digest(name="v"), digest(values=(1, 2, 3, 5)), digest(values=[(1, 2), (3, 4)])
    assert len({digest(), *others}) == 4


def test_drift_is_seen_in_every_type_even_where_changes_could_cancel():
    mesh = toy.mesh_of(3)
    sharding = NamedSharding(mesh, PartitionSpec())

    def leaf(usual, odd):
        arrays = jax.device_put([odd, usual, usual], list(mesh.devices))
        return jax.make_array_from_single_device_arrays(usual.shape, sharding, arrays)

    kinds = ["float32", "bfloat16", "complex64", "int8", "bool"]
    usual = {kind: np.array([1, 0, -2]).astype(jnp.dtype(kind)) for kind in kinds}
    sound = {kind: leaf(value, value) for kind, value in usual.items()}
    sound |= jax.device_put({"key": jax.random.key(0), "empty": np.zeros(0, "f4")}, sharding)
    check_drift(sound, mesh, 1)
    for kind, value in usual.items():
        for odd in [value[[1, 0, 2]]] + ([] if kind == "bool" else [-value]):
            with pytest.raises(RuntimeError, match=rf"\['{kind}'\] on device 0 .* 2 of 3"):
                check_drift(sound | {kind: leaf(value, odd)}, mesh, 1)
