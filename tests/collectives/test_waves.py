"""CPU devices deal a large bucket out a run of columns at a time."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from fnpar.collectives import _buckets, _exchange, adasum
from tests import hlo, reference
from tests.replicas import assert_close, one_copy, replicated
from tests.sweeps import slow


@pytest.fixture
def short_waves(monkeypatch, like_a_large_tree):
    monkeypatch.setattr(_buckets, "waves", lambda parts, _: three_waves(parts.shape[2]))
    _exchange._exchange.clear_cache()
    yield
    _exchange._exchange.clear_cache()


def three_waves(columns):
    edges = np.unique([0, columns // 5, columns // 2 + 1, columns])
    return list(map(range, edges[:-1], edges[1:]))


@pytest.mark.usefixtures("short_waves")
@pytest.mark.parametrize(("devices", "rows"), [(4, 1), *slow((3, 3), (6, 2), (8, 1))])
def test_waves_may_cut_through_leaves_and_layers(devices, rows):
    rng, replicas = np.random.default_rng(0), devices * rows

    def leaf(layers, size, dtype=np.float32):
        common = rng.normal(size=(layers, size)) * np.arange(1, layers + 1)[:, None]
        return (common + rng.normal(size=(replicas, layers, size))).astype(dtype)

    # Packed together, cut into whole layers, cut into cells, and sent as integers.
    tree = [leaf(1, 37), leaf(1, 900), leaf(24, 700), leaf(2, 8201), leaf(1, 99, jnp.bfloat16)]
    weights = np.arange(replicas, dtype=np.float32) % 3 + 1

    def combine(given, names):
        return adasum(given[0], names, weight=given[1], stacked=True, bucket_bytes=1 << 15)

    results = one_copy(replicated(combine, devices, rows)((tree, weights)))
    for ours, x in zip(results, tree, strict=True):
        expected = np.stack([reference.weighted_adasum(y, weights) for y in x.swapaxes(0, 1)])
        assert_close(ours, expected, 1e-5 if x.dtype == np.float32 else 2e-2)


@pytest.mark.every_jax
def test_a_large_leaf_goes_in_waves_and_xla_makes_no_copy_of_it():
    x = np.random.default_rng(0).normal(1, 1, (4, 1_500_004)).astype(np.float32)
    compiled = replicated(lambda x, name: adasum(x, name, "native"), 4).lower(x).compile()
    text = compiled.as_text()
    assert text.count(" all-to-all(") == 3
    assert hlo.bytes_sent(text) <= 1.001 * 1.5 * x[0].nbytes
    assert not re.search(r"= f32\[[\d,]*\d{6}[\d,]*\]\S* (copy|slice)\(", text)
    assert_close(one_copy(compiled(x)), reference.adasum(x))
