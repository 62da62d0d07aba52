"""The first step of a model with many small leaves, with tracing and compilation, beside plain JAX.

    python -m benchmarks.first_step [--leaves 1000] [--devices 2]

Each contender has a process of its own and no compilation cache. Its time runs from the parameters
in NumPy to the end of the first step, so it includes creating the state. The time spent on
all cores together is given too, as it depends less on what else the machine is doing.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

CONTENDERS = "by hand", "mean", "adasum", "adasum, portable"
WIDTH = 16


def measure(name, leaves, devices):
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    import fnpar

    fnpar.init(cpu_devices=devices)
    jax.config.update("jax_enable_compilation_cache", False)
    random = np.random.default_rng(0)
    shapes = {"kernel": (WIDTH, WIDTH), "bias": (WIDTH,)}
    params = [
        {key: np.float32(random.normal(size=shape) / 100) for key, shape in shapes.items()}
        for _ in range(leaves // 2)
    ]
    batch = np.float32(random.normal(size=(8 * devices, WIDTH)))
    optimizer, mesh = optax.adam(1e-3), Mesh(np.array(jax.devices()), ("data",))
    fnpar.TrainState, fnpar.parallelize, fnpar.strategies  # noqa: B018  Imports are not timed.

    def loss_fn(params, x):
        for layer in params:
            x += jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return jnp.square(x).mean()

    def by_hand(state, batch):
        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(state[0], batch), "data")
        updates, optimizer_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer_state), loss

    def train_step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
        return state.apply_gradients(grads), loss

    times, start = [time.perf_counter()], time.process_time()
    if name == "by hand":
        state = jax.device_put((params, optimizer.init(params)), NamedSharding(mesh, P()))
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
        step = jax.jit(jax.shard_map(by_hand, mesh=mesh, **specs), donate_argnums=0)
    else:
        strategy, _, kernel = name.partition(", ")
        options = {"kernel": kernel} if kernel else {}
        strategy = getattr(fnpar.strategies, strategy)(optimizer, **options)
        state = fnpar.TrainState.create(params, strategy, mesh=mesh)
        step = fnpar.parallelize(train_step)
    jax.block_until_ready(state)
    times.append(time.perf_counter())
    step.lower(state, batch)
    times.append(time.perf_counter())
    loss = float(jax.block_until_ready(step(state, batch))[1])
    times.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    cpu = time.process_time() - start
    return {"seconds": np.diff(times).tolist(), "cpu": cpu, "peak": peak, "loss": loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--leaves", type=int, default=1000)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker, args.leaves, args.devices)))
        return
    print("| Step | State | Tracing | Compiling and running | In all | CPU time | Peak memory |")
    first = None
    for name in args.contenders:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--worker", name]
        output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        found = json.loads(output.splitlines()[-1])
        first = first or found
        assert abs(found["loss"] / first["loss"] - 1) < 1e-4, (found, first)
        total = sum(found["seconds"])
        parts = " | ".join(f"{x:.1f} s" for x in (*found["seconds"], total))
        print(
            f"| {name} | {parts}, {total / sum(first['seconds']):.2f}x "
            f"| {found['cpu']:.1f} s, {found['cpu'] / first['cpu']:.2f}x "
            f"| {found['peak']:.2f} GiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
