"""When cuDNN's fused attention is taken."""

import jax
import numpy as np
import pytest

from fnpar import UsageError
from fnpar.models import _attention


@pytest.mark.parametrize(
    ("dtype", "shape", "capability", "obstacle"),
    [
        ("bfloat16", (1, 8, 2, 64), "9.0", None),
        ("float16", (1, 7, 2, 128), "10.0", None),
        ("float32", (1, 8, 2, 64), "9.0", "gets float32"),
        ("bfloat16", (1, 8, 2, 12), "9.0", "and 12;"),
        ("bfloat16", (1, 8, 2, 64), "7.5", "older than Ampere"),
        ("bfloat16", (1, 8, 2, 64), "10.3", "JAX says: cuDNN is too old"),
    ],
)
def test_a_gpu_is_asked_for_its_fused_attention(monkeypatch, dtype, shape, capability, obstacle):
    class Device:
        platform, compute_capability = "gpu", capability
        client = type("Client", (), {"platform_version": "PJRT C API\ncuda 13000"})

    def attention(queries, *_, **options):
        if capability == "10.3" and options["implementation"] == "cudnn":
            raise NotImplementedError("cuDNN is too old.")
        assert options["implementation"] == "xla" or queries.shape[1] % 2 == 0  # As JAX demands.
        calls.append(options)
        return queries

    calls, x = [], np.zeros(shape, dtype)
    monkeypatch.setattr(jax, "local_devices", lambda: [Device])
    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    _attention.attend(x, x, x, window=4, implementation="auto")
    assert calls[-1] == {
        "is_causal": True,
        "local_window_size": (3, 0),
        "implementation": "xla" if obstacle else "cudnn",
    }
    if obstacle:
        with pytest.raises(UsageError, match=obstacle):
            _attention.attend(x, x, x, window=4, implementation="cudnn")
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):  # CPUs, on a machine that has GPUs too.
        _attention.attend(x, x, x, window=4, implementation="cudnn")
    assert calls[-1]["implementation"] == "xla"


def test_a_row_of_odd_length_is_padded_for_cudnn_to_no_effect():
    parts = np.random.default_rng(0).normal(size=(3, 2, 5, 2, 8)).astype(np.float32)

    def mix(*parts):
        return jax.nn.dot_product_attention(*parts, is_causal=True, local_window_size=(2, 0))

    padded = jax.jit(lambda *x: _attention._fused(mix, *x))(*parts)
    np.testing.assert_allclose(padded, jax.jit(mix)(*parts), atol=1e-6)
