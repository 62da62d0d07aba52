"""A small causal transformer in plain JAX, for timing a whole step."""

import jax
import jax.numpy as jnp
import optax

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH, SEQUENCES = 4, 256, 4, 256, 128, 8


def init(key):
    keys = iter(jax.random.split(key, 4 * LAYERS + 2))

    def matrix(*shape):
        return 0.02 * jax.random.normal(next(keys), shape)

    def dense(inputs, outputs):
        return {"w": matrix(inputs, outputs), "b": jnp.zeros(outputs)}

    def norm():
        return {"scale": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)}

    def layer():
        return {
            "norms": [norm(), norm()],
            "qkv": dense(WIDTH, 3 * WIDTH),
            "out": dense(WIDTH, WIDTH),
            "up": dense(WIDTH, 4 * WIDTH),
            "down": dense(4 * WIDTH, WIDTH),
        }

    return {
        "tokens": matrix(VOCABULARY, WIDTH),
        "positions": matrix(LENGTH, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "norm": norm(),
    }


def loss(params, tokens):
    def dense(p, x):
        return x @ p["w"] + p["b"]

    def norm(p, x):
        return jax.nn.standardize(x) * p["scale"] + p["bias"]

    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        qkv = dense(layer["qkv"], norm(layer["norms"][0], x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(layer["out"], attended.reshape(x.shape))
        x += dense(layer["down"], jax.nn.gelu(dense(layer["up"], norm(layer["norms"][1], x))))
    logits = norm(params["norm"], x) @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
