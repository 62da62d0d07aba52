"""A process that holds one case's JAX contenders, which share its inputs and its allocator."""

import functools
import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from benchmarks.speed import inputs, peers, transformer
from benchmarks.speed.protocol import serve
from tests import reference


def compile_timed(lower):
    """The executable, and what it took: tracing and lowering count as compile time."""
    start = time.perf_counter()
    compiled = lower().compile()
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    return compiled, {"compile": seconds, "temporary": memory.temp_size_in_bytes}


def reductions(functions, tree, shapes, replicas, dtype):
    runs, facts, results = {}, {}, {}
    for name, (operation, function) in functions.items():
        compiled, facts[name] = compile_timed(lambda f=function: jax.jit(f).lower(tree))
        runs[name] = lambda compiled=compiled: jax.block_until_ready(compiled(tree))
        results[name] = operation, [np.array(x.addressable_data(0)) for x in runs[name]()]
    for name, error in inputs.worst_errors(results, shapes, replicas, dtype).items():
        facts[name]["error"] = error
    return runs, facts


def stacked(shapes, dtype, names):
    functions = {
        "fnpar": ("adasum", lambda tree: fnpar.collectives.adasum_stacked(tree, "native")),
        "portable": ("adasum", lambda tree: fnpar.collectives.adasum_stacked(tree, "xla")),
        "jax.numpy": ("adasum", peers.unrolled_pairs),
        "jax.numpy by level": ("adasum", peers.tree_of_pairs),
        "sum": ("sum", lambda tree: [x.sum(0) for x in tree]),
        "sum unrolled": ("sum", lambda tree: [sum(x[1:], x[0]) for x in tree]),
    }
    tree = [
        jnp.asarray(np.stack([inputs.leaf(i, shape, r) for r in range(8)]).astype(dtype))
        for i, shape in enumerate(shapes)
    ]
    return reductions({name: functions[name] for name in names}, tree, shapes, 8, dtype)


def exchange(shapes, dtype, names):
    mesh = Mesh(np.array(jax.devices()), ("data",))

    def mapped(function):
        return jax.shard_map(
            lambda tree: function([x[0] for x in tree], "data"),
            mesh=mesh,
            in_specs=P("data"),
            out_specs=P(),
            check_vma=False,
        )

    functions = {
        "fnpar": ("adasum", mapped(lambda *a: fnpar.collectives.adasum(*a, "native"))),
        "portable": ("adasum", mapped(lambda *a: fnpar.collectives.adasum(*a, "xla"))),
        "pmean": ("mean", mapped(lax.pmean)),
        "butterfly": ("adasum", mapped(peers.butterfly)),
    }
    tree = [
        jax.make_array_from_callback(
            (mesh.size, *shape),
            NamedSharding(mesh, P("data")),
            # A copy that XLA owns, and has aligned as it would align a gradient.
            lambda at, i=i, s=shape: jnp.array(inputs.leaf(i, s, at[0].start)[None], dtype),
        )
        for i, shape in enumerate(shapes)
    ]
    return reductions({name: functions[name] for name in names}, tree, shapes, mesh.size, dtype)


def whole_step(_shapes, _dtype, names, *, only_update=False):
    """With `only_update`, the batch holds each replica's loss and gradients at the start."""
    mesh = Mesh(np.array(jax.devices()), ("data",))
    shape = mesh.size * transformer.SEQUENCES, transformer.LENGTH + 1
    tokens = np.random.default_rng(0).integers(transformer.VOCABULARY, size=shape, dtype=np.int32)
    start = jax.device_get(transformer.init(jax.random.key(0)))
    batch, differentiate = tokens, jax.value_and_grad(transformer.loss)
    if only_update:
        parts = tokens.reshape(mesh.size, transformer.SEQUENCES, -1)
        batch = jax.jit(jax.vmap(differentiate, (None, 0)))(start, parts)

        def differentiate(_, batch):
            return jax.tree.map(lambda x: x[0], batch)

    batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    # An epsilon above rounding noise, so that steps can be compared where the gradient is zero.
    optimizer = optax.adam(1e-3, eps=1e-5)

    def by_hand(state, batch):
        params, optimizer_state = state
        loss, grads = lax.pmean(differentiate(params, batch), "data")
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), {"loss": loss}

    @fnpar.parallelize
    def train_step(state, batch):
        loss, grads = differentiate(state.params, batch)
        return state.apply_gradients(grads), {"loss": loss}

    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
    hand_step = jax.jit(jax.shard_map(by_hand, mesh=mesh, **specs), donate_argnums=0)
    strategies = {
        "mean": fnpar.strategies.mean(optimizer),
        "adasum": fnpar.strategies.adasum(optimizer),
        "plain": fnpar.strategies.adasum(optimizer, trust=None),
    }
    states = {
        "by hand": jax.device_put((start, optimizer.init(start)), NamedSharding(mesh, P())),
        **{name: fnpar.TrainState.create(start, x, mesh=mesh) for name, x in strategies.items()},
    }
    expected = first_updates(start, tokens, optimizer, mesh.size)
    runs, facts = {}, {}
    for name in names:
        step = hand_step if name == "by hand" else train_step
        _, facts[name] = compile_timed(lambda s=step, n=name: s.lower(states[n], batch))

        def run(step=step, name=name):
            states[name], metrics = step(states[name], batch)
            jax.block_until_ready(metrics)

        runs[name] = run
        run()
        params = states[name][0] if name == "by hand" else states[name].params
        moved = jax.tree.map(np.subtract, jax.device_get(params), start)
        pairs = zip(jax.tree.leaves(moved), expected[name], strict=True)
        facts[name]["error"] = max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs)
    return runs, facts


def first_updates(params, tokens, optimizer, replicas):
    """What the first step must add under each contender, computed on one device."""

    @jax.jit
    def update(tokens):
        grads = jax.grad(transformer.loss)(params, tokens)
        return jax.tree.leaves(optimizer.update(grads, optimizer.init(params))[0])

    each = [update(part) for part in np.split(tokens, replicas)]
    by_leaf, mean = list(zip(*each, strict=True)), update(tokens)
    pairs = zip(jax.tree.leaves(params), by_leaf, strict=True)
    capped = [reference.safeguarded(x, [rows], np.ones(replicas)) - x for x, rows in pairs]
    plain = list(map(inputs.adasum, by_leaf))
    return {"by hand": mean, "mean": mean, "adasum": capped, "plain": plain}


def main(kind, devices, input_name, dtype, names):
    jax.config.update("jax_enable_compilation_cache", False)  # Compiling is timed.
    fnpar.init(cpu_devices=devices, stall_timeout=float("inf"))
    update = functools.partial(whole_step, only_update=True)
    build = {"stacked": stacked, "exchange": exchange, "step": whole_step, "update": update}[kind]
    runs, facts = build(inputs.SHAPES.get(input_name), jnp.dtype(dtype), names)
    meet = None
    if jax.process_count() > 1:
        mesh = Mesh(np.array(jax.devices()), ("data",))
        total = jax.shard_map(
            lambda: lax.psum(lax.axis_index("data"), "data"),
            mesh=mesh,
            in_specs=(),
            out_specs=P(),
        )
        barrier = jax.jit(total)

        def meet():
            barrier().block_until_ready()

    serve(runs, facts, pids=[os.getpid()], before=meet)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
