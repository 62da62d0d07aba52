import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fnpar import UsageError, models
from tests.models.test_models import with_random_weights

SMALL = {"input_shape": (7,), "classes": 256, "layers": 2, "width": 12, "heads": 3}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 5)).astype(np.uint8)


def gpt2(weights, tokens, heads):
    """On matrices shaped as in GPT-2's own checkpoints."""

    def norm(x, layer):
        centered = x - x.mean(-1, keepdims=True)
        return centered / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer["scale"] + layer["bias"]

    def dense(x, layer):
        return x @ layer["kernel"].reshape(x.shape[-1], -1) + layer["bias"].ravel()

    def head(q, k, v):
        scores = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
        return scores / scores.sum(1, keepdims=True) @ v

    x = weights["tokens"][tokens] + weights["positions"][: len(tokens)]
    for _, block in sorted(weights["blocks"].items()):
        parts = np.split(dense(norm(x, block["attention_norm"]), block["attention_in"]), 3, 1)
        attended = list(map(head, *(np.split(part, heads, 1) for part in parts)))
        x = x + dense(np.hstack(attended), block["attention_out"])
        h = dense(norm(x, block["mlp_norm"]), block["mlp_in"])
        h = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, block["mlp_out"])
    return norm(x, weights["norm"]) @ weights["tokens"].T


def test_the_arithmetic_is_that_of_gpt2():
    apply, weights = with_random_weights(models.transformer, **SMALL)
    expected = [gpt2(weights, row, 3) for row in TOKENS]
    np.testing.assert_allclose(apply(TOKENS), expected, atol=2e-6)


def test_the_defaults_are_the_smallest_gpt2():
    model = jax.eval_shape(
        lambda: models.transformer(input_shape=(1024,), classes=50_257, rngs=nnx.Rngs(0))
    )
    assert sum(x.size for x in jax.tree.leaves(model)) == 124_439_808


@pytest.mark.slow
def test_remat_repeats_the_forward_pass_with_the_same_dropout():
    random = np.random.default_rng(0)

    def gradient(remat):
        options = SMALL | {"layers": 1, "dropout": 0.3, "remat": remat}
        model = nnx.eval_shape(lambda: models.transformer(rngs=nnx.Rngs(0), **options))
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params):
            stream = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), rest)
            model = nnx.merge(graph, params, stream, copy=True)
            noisy = model(TOKENS)
            return jnp.square(noisy - nnx.view(model, deterministic=True)(TOKENS)).mean()

        return params, jax.jit(jax.grad(loss)).trace(params)

    (shapes, plain), (_, again) = gradient(False), gradient(True)
    assert str(again.jaxpr).count("dot_general") > str(plain.jaxpr).count("dot_general")
    params = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    ours, expected = (jax.tree.leaves(x.lower().compile()(params)) for x in (again, plain))
    assert all(np.any(x) for x in expected[:8])
    for x, y in zip(ours, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "tokens", "message"),
    [
        ({"heads": 5}, TOKENS, "width 12 does not split over 5 heads; use a width of 15"),
        ({"layers": 0}, TOKENS, "layers=0"),
        ({"dropout": 1}, TOKENS, "less than 1"),
        ({"input_shape": (8, 8, 1)}, TOKENS, "rows of tokens"),
        ({"input_shape": (4,)}, TOKENS, "up to 4 integer tokens"),
        ({}, np.float32(TOKENS), "got float32"),
    ],
)
def test_mistakes(change, tokens, message):
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: models.transformer(rngs=nnx.Rngs(0), **SMALL | change)(tokens))
