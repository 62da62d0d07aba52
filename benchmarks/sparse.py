"""What a sparse table costs, beside the same update written by hand.

python benchmarks/sparse.py steps [--devices 1] [--ids 4096] [--width 32] [--keys]
python benchmarks/sparse.py memory [--devices 1] [--gib 4] [--folder DIR]
python benchmarks/sparse.py plan
python benchmarks/sparse.py h100 [--devices 1]     # Needs JAX's CUDA plugin, but no GPU.
"""

import argparse
import functools
import resource
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh

import fnpar
from fnpar import sparse
from fnpar.experiments import compiling
from fnpar.step import exchange_cost, memory

RATE = 0.05
SIZES = 2**16, 2**23


def loss_fn(params, rows, labels):
    return jnp.mean((rows @ params - labels) ** 2)


@fnpar.parallelize
def train_step(state, batch):
    rows = state.tables["items"].lookup(batch["ids"])
    loss, (grads, of_rows) = jax.value_and_grad(loss_fn, (0, 1))(state.params, rows, batch["y"])
    return state.apply_gradients(grads, tables={"items": (batch["ids"], of_rows)}), {"loss": loss}


@functools.partial(jax.jit, donate_argnums=0)
def by_hand(state, batch):
    """Row-wise Adagrad on one device, with no check of ids or gradients."""
    (params, table, accumulator), ids = state, batch["ids"]
    loss, (grads, of_rows) = jax.value_and_grad(loss_fn, (0, 1))(params, table[ids], batch["y"])
    unique, inverse = jnp.unique(ids, size=len(ids), fill_value=len(table), return_inverse=True)
    totals = jax.ops.segment_sum(of_rows, inverse, len(ids))
    sums = accumulator[unique] + jnp.square(totals).mean(1)
    table = table.at[unique].add(-RATE * totals / (jnp.sqrt(sums) + 1e-8)[:, None], mode="drop")
    return (params - RATE * grads, table, accumulator.at[unique].set(sums, mode="drop")), loss


def make_state(options, kind, size, *, mesh=None, make=fnpar.TrainState.create):
    table = sparse.Table(**{kind: size}, width=options.width, optimizer=sparse.adagrad(RATE))
    strategy = fnpar.strategies.adasum(optax.sgd(RATE))
    return make(np.ones(options.width, np.float32), strategy, mesh=mesh, tables={"items": table})


def make_batch(options, kind, size, seed=0):
    """Keys are those of `half_filled`, but for one in 20 that is new."""
    random, count = np.random.default_rng(seed), options.ids * options.devices
    ids = random.integers(0, size // (1 if kind == "rows" else 2), count)
    if kind == "capacity":
        ids = sparse.keys(np.where(np.arange(count) % 20, ids, random.integers(0, 2**63, count)))
    return {"ids": ids, "y": random.random(count, "f4")}


def half_filled(state, size):
    for keys in np.arange(size // 2).reshape(-1, 2**15):
        state, _ = train_step(state, {"ids": sparse.keys(keys), "y": np.zeros(len(keys), "f4")})
    return state


def steps(options):
    """The contenders take turns, on batches that are already on the devices."""
    runs, mesh = {}, fnpar.make_mesh()
    for size in SIZES:
        runs["rows", size] = [train_step, make_state(options, "rows", size)]
        if options.keys:
            state = half_filled(make_state(options, "capacity", size), size)
            runs["capacity", size] = [train_step, state]
        if options.devices == 1:
            arrays = jnp.ones(options.width), jnp.full((size, options.width), 0.01), jnp.zeros(size)
            runs["by hand", size] = [by_hand, jax.device_put(arrays, jax.devices()[0])]
    times, temporaries = {key: [] for key in runs}, {}
    for turn in range(12):
        for (name, size), run in runs.items():
            kind, step = "rows" if name == "by hand" else name, run[0]
            batches = [make_batch(options, kind, size, 20 * turn + i) for i in range(20)]
            batches = [fnpar.global_batch(batch, mesh) for batch in batches]
            if not turn:
                needs = step.lower(run[1], batches[0]).compile().memory_analysis()
                temporaries[name, size] = needs.temp_size_in_bytes
            start = time.perf_counter()
            for batch in batches:
                run[1], _ = step(run[1], batch)
            jax.block_until_ready(run[1])
            times[name, size].append((time.perf_counter() - start) / len(batches))
    print(f"{options.devices} devices, {options.ids:,} ids each, width {options.width}")
    for (name, size), seconds in sorted(times.items()):
        median, temporary = statistics.median(seconds[2:]) * 1e3, temporaries[name, size]
        print(f"{name:>9} {size:>10,}: {median:6.2f} ms a step, {temporary:,} bytes of temporaries")


def peak_memory(options):
    def report(what):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seconds = time.perf_counter() - start
        print(f"{what:>9}: peak {peak / 2**30:.2f} GiB, {peak / size:.2f} times, {seconds:.0f} s")

    def train(state, seeds):
        for seed in seeds:
            state, _ = train_step(state, make_batch(options, "rows", rows, seed))
        return jax.block_until_ready(state)

    rows, start = int(options.gib * 2**30) // (4 * options.width), time.perf_counter()
    state = make_state(options, "rows", rows)
    size = sum(x.nbytes for x in jax.tree.leaves(state))
    print(f"The state has {size / 2**30:.2f} GiB. The peak is that of the whole process so far.")
    state = train(state, range(5))
    report("trained")
    ids = make_batch(options, "rows", rows)["ids"]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        with fnpar.Checkpointer(folder) as checkpoints:
            checkpoints.save(state)
            state = train(state, range(3))
            expected = np.array(state.tables["items"].lookup(ids))
        report("saved")
        with fnpar.Checkpointer(folder) as checkpoints:
            state = train(checkpoints.restore(state, donate=True), range(3))
    np.testing.assert_array_equal(state.tables["items"].lookup(ids), expected)
    report("restored")


def plan(options):
    start, options.width = time.perf_counter(), 128
    mesh = AbstractMesh((1024,), ("data",))
    state = make_state(options, "rows", 2**33, mesh=mesh, make=fnpar.TrainState.abstract)
    size, sent = memory.bytes_per_device(state), exchange_cost(state, {"items": options.ids}).bytes
    print(
        f"{2**33 * options.width:,} parameters on 1,024 devices: each holds {size / 2**30:.2f} GiB "
        f"and sends {sent / 2**20:.1f} MiB a step. Planned in {time.perf_counter() - start:.1f} s."
    )


def h100(options):
    mesh = fnpar.make_mesh(compiling.Gpu.named("h100").devices(options.devices))
    for kind in ("rows", "capacity"):
        size = 2**28 * options.devices
        state = make_state(options, kind, size, mesh=mesh, make=fnpar.TrainState.abstract)
        batch = jax.tree.map(jax.ShapeDtypeStruct.like, make_batch(options, kind, 2**31))
        needs = compiling.compiled(train_step, state, batch).memory_analysis()
        print(
            f"{kind}={size:,}: each device holds {memory.bytes_per_device(state):,} bytes, "
            f"overwrites {needs.alias_size_in_bytes:,}, and needs {needs.temp_size_in_bytes:,} more"
        )


if __name__ == "__main__":
    studies = {"steps": steps, "memory": peak_memory, "plan": plan, "h100": h100}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--ids", type=int, default=4096, help="on each device")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--keys", action="store_true", help="time keyed tables too")
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    studies[arguments.study](arguments)
