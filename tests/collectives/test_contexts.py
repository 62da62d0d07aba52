"""Adasum under each of JAX's ways to name an axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.collectives import adasum, adasum_stacked
from tests import reference
from tests.replicas import assert_close, assert_copies_agree, mesh_of, one_copy, put

pytestmark = pytest.mark.usefixtures("like_a_large_tree")
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def rows(*leading):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(*leading, 37)) + rng.normal(size=37)).astype(np.float32)


def make_mesh(shape, names, kind):
    return jax.make_mesh(
        shape, names, (kind,) * len(shape), devices=jax.devices()[: np.prod(shape)]
    )


@KINDS
@pytest.mark.parametrize(
    ("devices", "checked", "kernel"),
    [
        (2, True, "native"),
        (2, True, "xla"),
        (4, True, "native"),
        (3, True, "xla"),
        (4, False, "auto"),
    ],
)
def test_shard_map_sees_a_replicated_result(kind, devices, checked, kernel):
    mesh, x = make_mesh((devices,), ("d",), kind), rows(devices)
    combine = jax.shard_map(
        lambda x: adasum({"x": x[0], "none": x[0, :0]}, "d", kernel)["x"],
        mesh=mesh,
        in_specs=P("d"),
        out_specs=P(),
        check_vma=checked,
    )
    result = jax.jit(combine)(put(x, mesh, "d"))
    assert_copies_agree(result)
    assert_close(result, reference.adasum(x))


def test_eager_shard_map():
    x = rows(2)
    combine = jax.shard_map(
        lambda x: adasum(x[0], "data"), mesh=mesh_of(2), in_specs=P("data"), out_specs=P()
    )
    assert_close(combine(x), reference.adasum(x))


@pytest.mark.parametrize("devices", [2, 3])
def test_pmap(devices):
    x = rows(devices)
    assert_close(one_copy(jax.pmap(lambda x: adasum(x, "i"), "i")(x)), reference.adasum(x))


def test_vmap_inside_an_unrelated_vmap():
    x = rows(3, 5)
    result = jax.vmap(jax.vmap(lambda x: adasum(x, "i"), axis_name="i"))(x)
    for ours, group in zip(result, x, strict=True):
        assert_close(one_copy(ours), reference.adasum(group))


@pytest.mark.parametrize("devices", [2, 4])
def test_inside_a_checked_scan(devices):
    x = rows(devices, 3)

    def total(x):
        return lax.scan(lambda carry, x: (carry + adasum(x, "data"), None), jnp.zeros(37), x[0])[0]

    run = jax.jit(jax.shard_map(total, mesh=mesh_of(devices), in_specs=P("data"), out_specs=P()))
    assert_close(run(x), sum(reference.adasum(x[:, step]) for step in range(3)))


@KINDS
@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_tuple_of_axes_goes_major_first(kind, names):
    mesh, x = make_mesh((2, 3), ("a", "b"), kind), rows(6)
    combine = jax.shard_map(
        lambda x: (adasum(x[0], names), adasum(x[0], names, group_size=2)),
        mesh=mesh,
        in_specs=P(names),
        out_specs=P(),
    )
    flat, grouped = jax.jit(combine)(put(x, mesh, names))
    assert_close(flat, reference.adasum(x))
    assert_close(grouped, reference.adasum(x.reshape(3, 2, -1).mean(1)))


@KINDS
@pytest.mark.parametrize("axis", [0, 1])
def test_one_axis_of_a_grid(kind, axis):
    mesh, x = make_mesh((2, 4), ("a", "b"), kind), rows(2, 4)
    name, other = ("a", "b") if axis == 0 else ("b", "a")
    combine = jax.shard_map(
        lambda x: adasum(x[0, 0], name)[None], mesh=mesh, in_specs=P("a", "b"), out_specs=P(other)
    )
    expected = [reference.adasum(line) for line in np.moveaxis(x, 1 - axis, 0)]
    assert_close(jax.jit(combine)(put(x, mesh, "a", "b")), np.stack(expected))


def test_a_vmap_axis_may_be_the_major_one():
    x = rows(3, 2)
    combine = jax.shard_map(
        jax.vmap(lambda x: adasum(x[0], ("v", "data"))[None], axis_name="v"),
        mesh=mesh_of(2),
        in_specs=P(None, "data"),
        out_specs=P(None, "data"),
        check_vma=False,
    )
    assert_close(one_copy(jax.jit(combine)(x).reshape(6, -1)), reference.adasum(x.reshape(6, -1)))


@KINDS
def test_stacked_takes_sharded_arrays(kind):
    mesh, x = make_mesh((4,), ("d",), kind), rows(8)
    assert_close(adasum_stacked(put(x, mesh, "d")), reference.adasum(x))


@pytest.mark.parametrize("collective", [adasum, fnpar.collectives.mean, fnpar.collectives.sum])
def test_an_already_summed_gradient_is_refused(collective):
    def step(params, x):
        return collective(jax.grad(lambda params: (params["w"] * x).sum())(params), "data")

    run = jax.shard_map(step, mesh=mesh_of(4), in_specs=(P(), P("data")), out_specs=P())
    with pytest.raises(fnpar.UsageError, match=r"\['w'\] does not vary.*already the sum.*pcast"):
        jax.jit(run)({"w": jnp.ones(37)}, rows(4))


def test_vmap_inside_a_checked_shard_map_is_explained():
    body = jax.vmap(lambda x: adasum(x, ("data", "v")), axis_name="v")
    run = jax.shard_map(body, mesh=mesh_of(2), in_specs=P("data"), out_specs=P("data"))
    with pytest.raises(fnpar.UsageError, match="check_vma=False"):
        jax.jit(run)(rows(4))
