"""The 1-bit quantizer's two kernels against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest

from fnpar.kernels import library, one_bit
from tests.kernels.support import bits


@pytest.fixture(params=["native", "xla"])
def quantize(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return functools.partial(one_bit.quantize, kernel=request.param)


def inputs(*shape):
    return np.random.default_rng(shape).standard_normal((2, *shape), np.float32)


def assert_quantizes(results, x, residual, tolerance=2e-6):
    message, left = map(np.asarray, results)
    total = (x + residual).astype(np.float64)
    upper, rows = total >= 0, np.arange(x.shape[-2])
    low, high = (
        np.where(side, total, 0).sum(-2) / np.maximum(side.sum(-2), 1) for side in (~upper, upper)
    )
    assert message.shape == (*x.shape[:-2], 2 + (len(rows) + 31) // 32, x.shape[-1])
    levels = message[..., :2, :].view(np.float32)
    np.testing.assert_allclose(levels, np.stack([low, high], -2), rtol=tolerance)
    assert ((message[..., 2 + rows // 32, :] >> (rows % 32)[:, None] & 1) == upper).all()
    assert not len(rows) % 32 or not (message[..., -1, :] >> len(rows) % 32).any()
    sent = np.where(upper, levels[..., 1:, :], levels[..., :1, :])
    np.testing.assert_array_equal(left, x + residual - sent)
    return sent


@pytest.mark.parametrize("shape", [(1, 1), (65, 3), (2, 64, 87), (0, 2), (3, 0)], ids=str)
def test_against_numpy(quantize, shape):
    x, residual = inputs(*shape)
    results = quantize(x, residual)
    sent = assert_quantizes(results, x, residual)
    np.testing.assert_array_equal(
        jax.jit(one_bit.decode, static_argnums=1)(results[0], shape[-2]), sent
    )


def test_zeros_are_upper_values_and_an_empty_side_has_level_zero(quantize):
    x, residual = inputs(2, 64, 87)
    residual[:] = -0.0
    x[..., 0::5], x[..., 1::5] = 0.0, -0.0
    x[..., 2::5], x[..., 3::5] = abs(x[..., 2::5]), -abs(x[..., 3::5])
    x[:, ::2, 4::5] = -0.0
    assert_quantizes(quantize(x, residual), x, residual)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_stays_so_and_spoils_only_its_column(quantize, value):
    x, residual = inputs(2, 64, 87)
    x[1, 40, [3, 82, 86]] = value
    spoiled = ~np.isfinite(x)
    message, left = quantize(x, residual)
    for result in (jax.jit(one_bit.decode, static_argnums=1)(message, 64), left):
        finite = np.isfinite(np.asarray(result))
        assert not finite[spoiled].any()
        assert (finite.all(1) == ~spoiled.any(1)).all()


def test_vmap_under_a_checked_shard_map_with_a_shared_residual(quantize):
    x, residual = inputs(6, 33, 5)
    mapped = jax.shard_map(
        jax.vmap(quantize, (0, None)),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("device",)),
        in_specs=(jax.P("device"), jax.P()),
        out_specs=jax.P("device"),
    )
    assert_quantizes(jax.jit(mapped)(x, residual[0]), x, residual[0])


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    "shape", [(2, 131, 1111), (270_001, 1), (45_001, 7), (4_101, 63), (300, 35, 29)], ids=str
)
def test_bits_ignore_the_vector_path_and_the_threads(shape):
    x, residual = inputs(*shape)
    x[..., ::3, :] *= 1e30  # so that a sum in float32 would miss the tolerance
    results = one_bit.quantize(x, residual, kernel="native")
    assert_quantizes(results, x, residual, tolerance=6e-8)
    for path in library.vector_paths():
        for threads in (1, 2, 7):
            library.configure(vector_path=path, threads=threads)
            assert bits(one_bit.quantize(x, residual, kernel="native")) == bits(results), path


@pytest.mark.usefixtures("native")
def test_a_batch_is_one_call_in_place_and_only_on_a_cpu():
    native = jax.vmap(functools.partial(one_bit.quantize, kernel="native"))
    traced = jax.jit(native, donate_argnums=1).trace(*inputs(3, 40, 8))
    text = traced.lower().compile().as_text()
    assert text.count('custom_call_target="fnpar_one_bit"') == 1
    assert " while(" not in text
    assert " copy(" not in text
    for platform in ("cuda", "tpu"):
        assert "@fnpar_one_bit" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_operands_that_differ_are_refused(quantize):
    x, residual = inputs(4, 2)
    for operands in [(x, residual[:1]), (x[0], residual[0]), (x.astype(np.float16), residual)]:
        with pytest.raises(ValueError, match=r"must be the same float32\[\.\.\., rows, columns\]"):
            quantize(*operands)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    ("dtype", "residual_rows", "message_rows", "message"),
    [
        ("int32", 33, 4, "not float32"),
        ("float32", 32, 4, "residual"),
        ("float32", 33, 3, "message"),
    ],
)
def test_the_handler_refuses_bad_arguments(dtype, residual_rows, message_rows, message):
    x, residual = np.ones((33, 2), dtype), np.ones((residual_rows, 2), np.float32)
    results = [jax.ShapeDtypeStruct((message_rows, 2), "uint32"), jax.typeof(residual)]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"fnpar: .*{message}"):
        jax.block_until_ready(jax.ffi.ffi_call("fnpar_one_bit", results)(x, residual))
