"""Bytes, rounds and dependencies of the exchange, from shapes."""

import functools
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from fnpar import collectives
from fnpar.collectives import _schedule, _traffic
from tests import hlo, reference
from tests.replicas import replicated

SHAPES = [(512, 512), (512,), (300, 101), (7,), (), (3, 3, 64, 64), (64,)]


def shapes(replicas, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct((replicas, *shape), dtype) for shape in SHAPES]


def all_reduce_bytes(sizes, devices, itemsize=4):
    return 2 * (devices - 1) / devices * itemsize * sum(map(math.prod, sizes))


@pytest.mark.parametrize(
    ("devices", "rows", "dtype", "collective"),
    [
        (2, 1, jnp.float32, collectives.adasum),
        (2, 4, jnp.bfloat16, collectives.adasum),
        (3, 2, jnp.float32, collectives.adasum),
        (8, 1, jnp.bfloat16, collectives.adasum),
        (12, 1, jnp.float32, collectives.adasum),
        (8, 1, jnp.float32, functools.partial(collectives.adasum, group_size=2)),
        (4, 1, jnp.bfloat16, collectives.mean),
        (4, 2, jnp.float32, collectives.mean),
    ],
)
def test_the_compiled_module_sends_an_all_reduces_bytes(devices, rows, dtype, collective):
    traced = replicated(collective, devices, rows).trace(shapes(devices * rows, dtype))
    sent = hlo.bytes_sent(traced.lower().compile().as_text())
    assert 0.99 <= sent / all_reduce_bytes(SHAPES, devices, jnp.dtype(dtype).itemsize) <= 1.1
    assert _traffic.count_traffic(traced.jaxpr, {"data": devices}).bytes == pytest.approx(
        sent, rel=1e-3
    )


def test_a_tree_of_small_leaves_sends_hardly_any_padding():
    sizes = [(128, 4), (4, 384), (512, 4), (4, 128)]  # Low-rank adapters.
    traced = replicated(collectives.adasum, 2, 1).trace([jnp.ones((2, *x)) for x in sizes])
    assert _traffic.count_traffic(traced.jaxpr, {"data": 2}).bytes == all_reduce_bytes(sizes, 2)


@pytest.mark.parametrize("devices", [64, 96, 256, 1024])
def test_pods(devices):
    sizes = [(2048, 2048), (2048,), (1000, 1001), (64,)] * 3
    exchange = jax.shard_map(
        lambda tree: collectives.adasum([x[0] for x in tree], "data"),
        mesh=AbstractMesh((devices,), ("data",), (jax.sharding.AxisType.Auto,)),
        in_specs=P("data"),
        out_specs=P(),
    )
    traced = jax.jit(exchange).trace([jax.ShapeDtypeStruct((devices, *s), "f4") for s in sizes])
    sent, rounds = _traffic.count_traffic(traced.jaxpr, {"data": devices})
    assert sent <= 1.1 * all_reduce_bytes(sizes, devices)
    assert rounds <= 4 * math.ceil(math.log(devices, 16))
    assert "fnpar_" not in traced.lower(lowering_platforms=("tpu",)).as_text().replace("fnpar/", "")


@pytest.mark.slow
def test_values_on_32_and_48_devices():
    program = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 48)
from fnpar.collectives import adasum
from tests import reference
from tests.replicas import assert_close, one_copy, replicated
rng = np.random.default_rng(0)
for devices, kernel in [(32, "native"), (48, "native"), (48, "xla")]:
    tree = [(rng.normal(size=(devices, n)) + rng.normal(size=n)).astype("f4") for n in (999, 5)]
    result = replicated(lambda tree, axis: adasum(tree, axis, kernel), devices)(tree)
    assert_close(one_copy(result), [reference.adasum(x) for x in tree])
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=reference.HOROVOD.parents[2])


def test_buckets_depend_only_on_their_own_leaves():
    """Or XLA could not start one before the backward pass has finished."""
    exchange = replicated(lambda tree, axis: collectives.adasum(tree, axis)[0], 4)
    compiled = exchange.lower(shapes(4)).compile().as_text()
    assert hlo.bytes_sent(compiled) <= 1.01 * all_reduce_bytes(SHAPES[:1], 4)


def test_the_bucket_size_sets_the_number_of_messages():
    tree = [jax.ShapeDtypeStruct((2, 4096), "f4")] * 8

    def messages(bucket_bytes):
        exchange = replicated(functools.partial(collectives.adasum, bucket_bytes=bucket_bytes), 2)
        return len(hlo.collectives(exchange.lower(tree).compile().as_text()))

    assert [messages(1 << power) for power in (14, 16, 20)] == [8, 2, 1]


@settings(max_examples=150)
@given(rows=st.integers(1, 40), devices=st.integers(1, 70), data=st.data())
def test_every_schedule_reduces_only_subtrees(rows, devices, data):
    replicas = rows * devices
    group_size = data.draw(st.sampled_from([g for g in range(1, 13) if replicas % g == 0]))
    x = np.random.default_rng(replicas).normal(size=(replicas, 4)) + 1
    held = x.reshape(devices, rows, 4)
    for dealt, reductions in _schedule.plan(rows, devices, group_size):
        held = held.reshape(len(held) // dealt, -1, 4)
        for kind, run in reductions:
            reduce = reference.adasum if kind == "adasum" else lambda x: x.mean(0)
            assert kind == "mean" or run <= _schedule.MAX_ROWS
            held = np.array([[reduce(h[i : i + run]) for i in range(0, len(h), run)] for h in held])
    expected = reference.adasum(x.reshape(-1, group_size, 4).mean(1))
    np.testing.assert_allclose(held, expected[None, None], rtol=1e-9, atol=1e-12)
