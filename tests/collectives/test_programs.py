"""What the exchange asks of a compiler."""

import functools
import math
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.collectives import _buckets, _devices, _stacks, adasum, adasum_stacked
from tests import reference
from tests.replicas import assert_close, mesh_of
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


def test_a_step_sends_its_buckets_in_the_order_of_the_backward_pass(monkeypatch):
    """Each waits for the one before, which changes no value."""
    rng = np.random.default_rng(0)
    shapes = {"b": (128, 132), "c": (132, 136), "a": (136, 140)}
    params = {name: rng.normal(size=x).astype(np.float32) / 12 for name, x in shapes.items()}
    batch = rng.normal(size=(4, 128)).astype(np.float32)
    strategy = fnpar.strategies.local(optax.sgd(1.0), fnpar.rules.adasum(bucket_bytes=4096))

    def loss(params, x):
        return ((x @ params["b"] @ params["c"] @ params["a"]) ** 2).mean()

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients(jax.grad(loss)(state.params, x)), {}

    monkeypatch.setattr(fnpar.collectives, "on_cpu", lambda: False)
    state = fnpar.TrainState.create(params, strategy, mesh=mesh_of(4))
    text = step.lower(state, batch).as_text()
    waits = re.findall(r"optimization_barrier .*: tensor<4x1x(\d+)xf32>, tensor<1x(\d+)xf32>", text)
    a, b, c = (math.prod(shapes[name]) for name in "abc")
    assert {(4 * int(x), int(y)) for x, y in waits} == {(a, c), (c, b)}
    grads = jax.vmap(jax.grad(loss), (None, 0))(params, batch)
    expected = {name: x - reference.adasum(grads[name]) for name, x in params.items()}
    assert_close(step(state, batch)[0].params, expected)


def equations(jaxpr):
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inner = (x for e in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(e.params))
    return len(jaxpr.eqns) + sum(map(equations, inner))


@pytest.mark.parametrize("devices", [2, *slow(1, 8)])
def test_more_small_leaves_add_no_operations(devices, monkeypatch):
    """On either kernel, as "auto" traces both. For CPUs, see the next test."""
    monkeypatch.setattr(_stacks, "on_cpu", lambda: False)
    few, many = (traced([(8, 8), (16,), (15,)] * n, devices).jaxpr for n in (150, 600))
    assert equations(many) <= equations(few)


@pytest.mark.every_jax
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this XLA looks through barriers")
def test_more_small_leaves_add_no_kernels_to_compile_on_a_cpu():
    def kernels(leaves):
        tree = list(np.random.default_rng(0).normal(1, 1, (leaves, 2, 16)).astype(np.float32))
        combine = jax.jit(lambda tree: [jax.numpy.sin(x) for x in adasum_stacked(tree)])
        compiled = combine.lower(tree).compile()
        assert_close(compiled(tree), [np.sin(reference.adasum(x)) for x in tree])
        bodies = re.findall(r"^%\S+ .*?\{\n(.*?)^\}", compiled.as_text(), re.DOTALL | re.MULTILINE)
        return len({re.sub(r", metadata=\{.*?\}|%[\w.\-]+", "", body) for body in bodies})

    assert kernels(24) <= kernels(12)


def test_leaves_of_many_sizes_share_few_stacks():
    rng = np.random.default_rng(0)
    tree = [rng.normal(1, 1, (3, size)).astype(np.float32) for size in range(40, 70)]
    combine = functools.partial(adasum_stacked, kernel="xla")
    assert jax.jit(combine).lower(tree).as_text().count("dot_general") <= 4
    assert_close(combine(tree), list(map(reference.adasum, tree)))


@pytest.mark.usefixtures("like_an_accelerator")
def test_leaves_of_one_size_and_all_short_ones_share_their_portable_products():
    large, small = [(256, 256), (256, 512)], [(64,), (128,), (256,), (512,)]
    program = traced(4 * large + small, 8, kernel="xla").lower(lowering_platforms=("tpu",))
    assert re.findall(r"call @_(plain|short)_gram", program.as_text()) == [
        "plain",
        "plain",
        "short",
    ]
