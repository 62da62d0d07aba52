"""The shapes of chunks, the selection on one device, and the packing."""

import jax
import numpy as np
import pytest

from fnpar.rules._top_k import selection
from fnpar.rules._top_k.chunks import chunk_shape
from fnpar.rules._top_k.messages import Format
from tests.rules.top_k import reference
from tests.sweeps import slow


def test_chunks_are_even_tiles_within_a_layer():
    tiles = {
        (4096, 11008): (64, 64),
        (50257, 768): (64, 64),
        (96, 48): (48, 48),
        (8, 4096): (8, 512),
        (3, 3, 16, 32): (2, 3, 16, 32),
        (4099,): (2050,),
    }
    assert {shape: chunk_shape(shape, 4096, is_stack=False) for shape in tiles} == tiles
    assert chunk_shape((12, 768), 4096, is_stack=True) == (1, 768)
    assert chunk_shape((12, 70, 90), None, is_stack=True) == (1, 70, 90)


def test_the_largest_are_found_among_ties_without_sorting_a_row():
    rows = np.random.default_rng(0).integers(-40, 40, (20, 4099)).astype(np.float32)
    rows[0], rows[1, -1], rows[2, 77] = 1, -np.inf, -np.nan
    traced = jax.jit(selection.largest, static_argnums=1).trace(rows, 64)
    sorting = [x for x in traced.jaxpr.eqns if x.primitive.name in ("top_k", "sort")]
    assert max(x.invars[0].aval.shape[1] for x in sorting) <= 513
    expected = reference.largest(np.nan_to_num(rows, nan=1e9), 64).nonzero()[1].reshape(20, 64)
    assert (np.sort(traced.lower().compile()(rows)) == expected).all()


@pytest.mark.parametrize(
    ("size", "k", "bits"),
    [
        (4096, 64, 2),
        *slow((1, 1, None), (7, 7, 1), (1000, 3, 8), (2**30 + 5, 33, None), (50, 26, 3)),
    ],
)
def test_a_message_reads_back(size, k, bits):
    """Its rows have every number of values, at the start, at the end and anywhere."""
    rng, form = np.random.default_rng(size), Format(3 * (k + 1), size, k, bits)
    positions, values = np.full((form.chunks, k), size, np.int32), np.zeros((form.chunks, k), "f4")
    expected = values.astype(float)
    for row in range(3, form.chunks):
        n = row // 3
        anywhere = np.sort(rng.choice(size, n, replace=False))
        positions[row, :n] = (np.arange(n), np.arange(size - n, size), anywhere)[row % 3]
        values[row, :n] = own = rng.laplace(size=n).astype("f4") * np.float32(
            10.0 ** (row % 41 - 20)
        )
        expected[row, :n] = reference.rounded(own.astype(float), bits) if bits else own
    words = jax.jit(form.encode)(positions, values)
    assert (words.dtype, words.shape) == (np.uint32, (form.words,))
    found = jax.jit(form.decode)(words)
    assert (found[0] == positions).all()
    np.testing.assert_allclose(found[1], expected, rtol=1e-2 if bits else 0)
