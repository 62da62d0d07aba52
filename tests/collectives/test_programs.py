"""What the exchange asks of a compiler."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from fnpar.collectives import _buckets, _devices, adasum, adasum_stacked
from tests import reference
from tests.replicas import assert_close
from tests.sweeps import slow


def traced(shapes, devices, **options):
    exchange = jax.shard_map(
        lambda tree: adasum(tree, "data", **options),
        mesh=AbstractMesh((devices,), ("data",), (jax.sharding.AxisType.Auto,)),
        in_specs=P(),
        out_specs=P(),
        check_vma=False,
    )
    return jax.jit(exchange).trace([jax.ShapeDtypeStruct(x, np.float32) for x in shapes])


@pytest.fixture
def like_an_accelerator(monkeypatch):
    for module in (_buckets, _devices):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("like_an_accelerator")
@pytest.mark.parametrize("devices", [8, *slow(1, 2, 16)])
def test_a_tpu_gets_no_gather_or_scatter_and_moves_no_large_leaf_about(devices):
    shapes = [(6, 1024, 1024), (4096, 1024), (1024, 512), (512, 512), (1024,), (1023,), (10,), ()]
    program = traced(shapes, devices, stacked=[True] + [False] * 7)
    text = program.lower(lowering_platforms=("tpu",)).as_text()
    assert not re.search(r"stablehlo\.(dynamic_)?(gather|scatter)", text)
    results = re.findall(r"stablehlo\.(?:transpose|pad) .*-> tensor<([\dx]+)x\w+>", text)
    assert results
    assert max(math.prod(map(int, x.split("x"))) for x in results) < 1 << 16


def equations(jaxpr):
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inner = (x for e in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(e.params))
    return len(jaxpr.eqns) + sum(map(equations, inner))


@pytest.mark.parametrize("devices", [2, *slow(1, 8)])
def test_more_small_leaves_add_no_operations(devices):
    """On either kernel, as "auto" traces both."""
    few, many = (traced([(8, 8), (16,), (15,)] * n, devices).jaxpr for n in (150, 600))
    assert equations(many) <= equations(few)


def test_leaves_of_many_sizes_share_few_stacks():
    rng = np.random.default_rng(0)
    tree = [rng.normal(1, 1, (3, size)).astype(np.float32) for size in range(40, 70)]
    combine = functools.partial(adasum_stacked, kernel="xla")
    assert jax.jit(combine).lower(tree).as_text().count("dot_general") <= 4
    assert_close(combine(tree), list(map(reference.adasum, tree)))
