"""Low-rank adaptation (Hu et al., 2021) of a frozen transformer that is split over devices.

    python examples/lora.py

The frozen weights are `extras`: sharded over the mesh's "model" axis and checkpointed, but never
exchanged, and without optimizer state. Only the adapters are `params`, so only their bytes travel
between replicas. The frozen weights here are random; in earnest, restore trained ones into the same
shardings with `Checkpointer.restore_params`. A run writes them once, however often it saves.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fnpar

RANK = 4


def main() -> fnpar.TrainState:
    fnpar.init(cpu_devices=4)
    mesh = fnpar.make_mesh(model=math.gcd(jax.device_count(), 2))
    text = fnpar.data.text(context=32)

    def base() -> Any:
        sizes: Any = {"layers": 1, "width": 128, "heads": 4}
        return nnx.split(
            fnpar.models.transformer(input_shape=(32,), classes=256, rngs=nnx.Rngs(0), **sizes)
        )

    graph, shapes = jax.eval_shape(base)
    # Each device makes only its own shards.
    frozen = jax.jit(lambda: base()[1], out_shardings=nnx.get_named_sharding(shapes, mesh))()

    def adapted_layers(model: Any) -> list[Any]:
        return [layer for block in model.blocks for layer in (block.attention_in, block.mlp_out)]

    def initial_adapters(key: jax.Array) -> list[dict[str, jax.Array]]:
        kernels = [layer.kernel for layer in adapted_layers(nnx.merge(graph, shapes))]
        return [
            {
                "down": jax.random.normal(key, (kernel.shape[0], RANK)) / kernel.shape[0] ** 0.5,
                "up": jnp.zeros((RANK, *kernel.shape[1:])),
            }
            for kernel, key in zip(kernels, jax.random.split(key, len(kernels)), strict=True)
        ]

    @fnpar.parallelize
    def train_step(state: fnpar.TrainState, batch: Any) -> tuple[fnpar.TrainState, Any]:
        def loss_fn(adapters: Any) -> jax.Array:
            model = nnx.merge(graph, state.extras, copy=True)
            for layer, adapter in zip(adapted_layers(model), adapters, strict=True):
                layer.kernel[...] += jnp.tensordot(adapter["down"], adapter["up"], 1)
            logits, labels = model(batch["inputs"]), batch["labels"].astype(jnp.int32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads), {"loss": loss}

    strategy = fnpar.strategies.adasum(optax.adam(3e-3))
    state = fnpar.TrainState.create(initial_adapters, strategy, mesh=mesh, extras=frozen)
    losses = []
    state = fnpar.fit(
        train_step,
        state,
        text.train,
        batch_size_per_replica=4,
        steps=30,
        callbacks=[lambda report: losses.append(report.metrics["loss"])],
    )
    held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state.extras))
    whole, trained = (sum(x.nbytes for x in jax.tree.leaves(t)) for t in (frozen, state.params))
    print(f"frozen: {whole:,} bytes, {held:,} on each device; adapters: {trained:,} bytes")
    print(f"loss {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
    return state


if __name__ == "__main__":
    main()
