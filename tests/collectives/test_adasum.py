import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnpar
from fnpar.collectives import adasum, adasum_stacked
from tests import reference
from tests.replicas import assert_close, one_copy, replicated
from tests.sweeps import slow

KERNELS = pytest.mark.parametrize("kernel", ["native", "xla"])
TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}


def mixed_tree(replicas, seed=0):
    """Correlated rows, so that Adasum is far from both the sum and the mean."""
    rng = np.random.default_rng(seed)

    def leaf(*shape, dtype=np.float32):
        return (rng.normal(size=shape) + rng.normal(size=(replicas, *shape))).astype(dtype)

    return {
        "matrix": leaf(13, 7),
        "scalar": np.abs(leaf()),
        "empty": leaf(0, 3),
        "half": [leaf(33, dtype=jnp.bfloat16), leaf(5, 2, dtype=np.float16)],
        "large": leaf(1031),
    }


def assert_is_adasum(result, tree, group_size=1):
    for ours, rows in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True):
        assert ours.dtype == rows.dtype
        groups = rows.astype(np.float64).reshape(len(rows) // group_size, group_size, *ours.shape)
        assert_close(ours, reference.adasum(groups.mean(1)), TOLERANCE[rows.dtype.name])


@pytest.mark.parametrize(
    ("replicas", "kernel"),
    [
        *((replicas, kernel) for replicas in (1, 2, 5) for kernel in ("native", "xla")),
        (21, "native"),
        *slow((21, "xla"), *((n, x) for n in (3, 6, 8, 12, 64) for x in ("native", "xla"))),
    ],
)
def test_stacked(replicas, kernel):
    tree = mixed_tree(replicas)
    assert_is_adasum(adasum_stacked(tree, kernel=kernel), tree)


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize(
    ("devices", "rows", "kernel"),
    [
        *((devices, 1, "native") for devices in (1, 2, 3, 5, 6, 8, 12)),
        *((devices, rows, "native") for devices, rows in [(2, 3), (2, 4), (3, 2), (8, 3), (3, 7)]),
        (2, 1, "xla"),
        (3, 1, "xla"),
        *slow((8, 1, "xla"), (4, 6, "xla")),
    ],
)
def test_on_devices(devices, rows, kernel):
    tree = mixed_tree(devices * rows)
    combine = functools.partial(adasum, kernel=kernel, bucket_bytes=4096)
    assert_is_adasum(one_copy(replicated(combine, devices, rows)(tree)), tree)


@pytest.mark.parametrize(("devices", "rows"), [(2, 1), (3, 2), (2, 3)])
def test_small_trees_are_gathered(devices, rows):
    tree = mixed_tree(devices * rows)
    assert_is_adasum(one_copy(replicated(adasum, devices, rows)(tree)), tree)


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize(
    ("devices", "rows", "group_size"),
    [(6, 1, 3), (2, 3, 2), (4, 2, 4), *slow((8, 1, 2), (4, 1, 4), (2, 4, 2))],
)
def test_hierarchical(devices, rows, group_size):
    tree = mixed_tree(devices * rows)
    combine = functools.partial(adasum, group_size=group_size)
    assert_is_adasum(one_copy(replicated(combine, devices, rows)(tree)), tree, group_size)
    assert_is_adasum(adasum_stacked(tree, group_size=group_size), tree, group_size)


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize(
    ("world", "kernel"),
    [(2, "native"), (8, "native"), *slow((4, "native"), (2, "xla"), (4, "xla"), (8, "xla"))],
)
def test_matches_horovod(world, kernel):
    cases = reference.horovod_cases(world)
    for wide in (False, True):
        tree = {name: x for name, (x, _) in cases.items() if (x.dtype == np.float64) == wide}
        with jax.enable_x64(wide):
            combine = replicated(functools.partial(adasum, kernel=kernel), world)
            results = one_copy(combine(tree)), adasum_stacked(tree, kernel=kernel)
        for result in results:
            for name, ours in result.items():
                reference.assert_matches_horovod(name, ours, *cases[name], kernel)


@pytest.mark.usefixtures("like_a_large_tree")
@KERNELS
def test_partners_agree_in_the_last_bit(kernel):
    combine = replicated(functools.partial(adasum, kernel=kernel), 2)
    for seed in range(20):
        one_copy(combine(np.random.default_rng(seed).normal(size=(2, 999)).astype(np.float32)))


@given(replicas=st.sampled_from([2, 3, 7]), seed=st.integers(0, 1000), power=st.integers(-60, 60))
@KERNELS
def test_limits_and_scale(kernel, replicas, seed, power):
    row = np.random.default_rng(seed).normal(size=7).astype(np.float32) * np.float32(2.0**power)
    tree = {"equal": np.tile(row, (replicas, 1)), "orthogonal": np.diag(row)[:replicas]}
    result = adasum_stacked(tree, kernel=kernel)
    assert_close(result, {"equal": row, "orthogonal": tree["orthogonal"].sum(0)})


def test_an_empty_tree():
    assert adasum_stacked({}) == {}
    assert jax.vmap(lambda _: adasum({}, "i"), axis_name="i")(jnp.ones(2)) == {}


def under_vmap(function, tree):
    return jax.vmap(function, axis_name="i")(tree)


def test_integers_are_refused_by_path():
    tree = {"w": jnp.ones((2, 3)), "counts": [jnp.ones(2, int)]}
    with pytest.raises(TypeError, match=r"\['counts'\]\[0\] is int32"):
        adasum_stacked(tree)
    with pytest.raises(TypeError, match=r"\['counts'\]\[0\] is int32"):
        under_vmap(lambda tree: adasum(tree, "i"), tree)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: adasum_stacked({"a": x, "b": x[:3]}), r"\['b'\] has shape \(3, 2\)"),
        (lambda x: adasum_stacked(x[0, 0]), "same leading axis"),
        (lambda x: adasum_stacked(x, kernel="fast"), "fast"),
        (lambda x: adasum_stacked(x, group_size=3), r"use one of \[1, 2, 4\]"),
        (lambda x: adasum(x, "nowhere"), "binds the axis 'nowhere'"),
        (lambda x: under_vmap(lambda x: adasum(x, ("i", "i")), x), "distinct"),
        (lambda x: under_vmap(lambda x: adasum(x, "i", bucket_bytes=0), x), "bucket_bytes=0"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(fnpar.UsageError, match=message):
        call(jnp.ones((4, 2)))


def test_differentiating_is_an_error_and_not_a_zero():
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: adasum_stacked(x).sum())(jnp.ones((2, 3)))
