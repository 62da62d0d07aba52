"""A Llama-style mixture of experts on a mesh of data x fsdp x tensor.

    python examples/mixture_of_experts.py

The layers are scanned and rematerialized. Nothing in the model knows of fnpar: `loss_fn` runs under
plain `jax.jit` on the same mesh, and its specs name "data" as they would there.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

import fnpar

LAYERS, WIDTH, HEADS, EXPERTS, CHOSEN, HIDDEN, BYTES = 2, 32, 4, 4, 2, 48, 256
ROWS = P(("data", "fsdp"))

# Each parameter's shape, and how it is split. Those of the layers are stacked.
EMBEDDING = (BYTES, WIDTH), P("tensor", "fsdp")
LAYER = {
    "attention_in": ((WIDTH, 3, HEADS, WIDTH // HEADS), P("fsdp", None, "tensor")),
    "attention_out": ((HEADS, WIDTH // HEADS, WIDTH), P("tensor", None, "fsdp")),
    "router": ((WIDTH, EXPERTS), P()),
    "gate": ((EXPERTS, WIDTH, HIDDEN), P(None, "fsdp", "tensor")),
    "up": ((EXPERTS, WIDTH, HIDDEN), P(None, "fsdp", "tensor")),
    "down": ((EXPERTS, HIDDEN, WIDTH), P(None, "tensor", "fsdp")),
}
SPECS = {"embedding": EMBEDDING[1], "layers": {k: P(None, *spec) for k, (_, spec) in LAYER.items()}}
STACKED = {"embedding": False, "layers": True}


def init_params(key: jax.Array) -> Any:
    first, *keys = jax.random.split(key, 1 + len(LAYER))
    layers = {
        name: 0.1 * jax.random.normal(key, (LAYERS, *shape))
        for key, (name, (shape, _)) in zip(keys, LAYER.items(), strict=True)
    }
    return {"embedding": 0.1 * jax.random.normal(first, EMBEDDING[0]), "layers": layers}


def normalized(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def rotated(x: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    rates = 1e4 ** -(jnp.arange(a.shape[-1]) / a.shape[-1])
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def attention(layer: Any, x: jax.Array) -> jax.Array:
    query, key, value = jnp.einsum("btw,wchd->cbthd", x, layer["attention_in"])
    mixed = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
    return jnp.einsum("bthd,hdw->btw", mixed, layer["attention_out"])


def experts(layer: Any, x: jax.Array) -> jax.Array:
    """Each device sorts its own tokens by expert, so that none is dropped."""

    def on_device(x: jax.Array, router: Any, gate: Any, up: Any, down: Any) -> jax.Array:
        tokens = x.reshape(-1, WIDTH)
        scores, chosen = lax.top_k(tokens @ router, CHOSEN)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)
        sent = tokens[order // CHOSEN]
        hidden = jax.nn.silu(lax.ragged_dot(sent, gate, sizes)) * lax.ragged_dot(sent, up, sizes)
        answers = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
        mixed = jnp.einsum("tc,tcw->tw", jax.nn.softmax(scores), answers.reshape(*chosen.shape, -1))
        return lax.psum(mixed, "tensor").reshape(x.shape)

    columns = P(None, None, "tensor")
    specs = ROWS, P(), columns, columns, P(None, "tensor")
    run = jax.shard_map(on_device, in_specs=specs, out_specs=ROWS, check_vma=False)
    return run(x, *(layer[name] for name in ("router", "gate", "up", "down")))


def loss_fn(params: Any, batch: Any) -> jax.Array:
    @jax.checkpoint
    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        x = lax.with_sharding_constraint(x, ROWS)
        x += attention(layer, normalized(x))
        return x + experts(layer, normalized(x)), None

    x, _ = lax.scan(block, params["embedding"][batch["inputs"]], params["layers"])
    logits, labels = normalized(x) @ params["embedding"].T, batch["labels"].astype(jnp.int32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@fnpar.parallelize
def train_step(state: fnpar.TrainState, batch: Any) -> tuple[fnpar.TrainState, Any]:
    loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
    return state.apply_gradients(grads), {"loss": loss}


def main() -> None:
    fnpar.init(cpu_devices=8)
    mesh = fnpar.make_mesh(fsdp=2, tensor=2)
    strategy = fnpar.strategies.adasum(optax.adamw(3e-3), stacked=STACKED)
    state = fnpar.TrainState.create(init_params, strategy, mesh=mesh, param_specs=SPECS)
    losses = []
    fnpar.fit(
        train_step,
        state,
        fnpar.data.text(context=32).train,
        batch_size_per_replica=4,
        steps=40,
        callbacks=[lambda report: losses.append(report.metrics["loss"])],
    )
    print(f"loss {losses[0]:.2f} at first, {losses[-1]:.2f} at last")


if __name__ == "__main__":
    main()
