"""Compiles a training step for 8 H100s, and reads the schedule that XLA chose. Nothing runs.

    JAX_PLATFORMS=cpu python -m benchmarks.h100 [CASE ...] [--dump FOLDER]

It needs the extra "cuda", but no GPU. The model is three residual MLP blocks of width 2,048, which
compute in bfloat16 and are trained by AdamW. P is the size of its parameters in float32.
"""

import argparse
import collections
import math
import pathlib
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import fnpar
from fnpar.experiments import compiling

BLOCKS, WIDTH, ROWS, DEVICES = 3, 2048, 256, 8
SHAPES = [{"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}] * BLOCKS
P = 4 * sum(math.prod(shape) for block in SHAPES for shape in block.values())

OPTIMIZER = optax.adamw(1e-3)
STRATEGIES = {
    "mean": fnpar.strategies.mean(OPTIMIZER),
    "adasum": fnpar.strategies.adasum(OPTIMIZER, kernel="xla"),
    "adasum_cuda": fnpar.strategies.adasum(OPTIMIZER),
    "adasum_unguarded": fnpar.strategies.adasum(OPTIMIZER, kernel="xla", trust=None),
    "diloco": fnpar.strategies.diloco(OPTIMIZER, 16),
}

RARE = "fnpar/rare"
"""The named scope of a branch that only extreme values take."""

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:,|$)")
_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-permute)(-done)?")
_CALLED = re.compile(r"(?:branch_computations=\{|(?:_computation|body|to_apply|calls)=)([^}=]*)")


class Work(NamedTuple):
    traffic: int = 0
    """Bytes that kernels read and write, each operand counted whole."""
    unread: int = 0
    """Of those, what lies outside the slice of an operand that a kernel takes only a slice of."""
    kernels: int = 0
    sent: int = 0
    hidden: int = 0
    """Of the bytes sent, those that travel beside a matmul of the model."""
    branches: int = 0
    """Conditionals and loops, at each of which the host may wait for the device."""

    def plus(self, other, times=1):
        return Work(*(a + times * b for a, b in zip(self, other, strict=True)))


class Schedule(NamedTuple):
    overlap: float
    traffic: float
    """In P, like the next two."""
    touched: float
    """The traffic without what is unread."""
    temporaries: float
    kernels: int
    branches: int


def loss(params, x):
    x = x.astype(jnp.bfloat16)
    for block in params:
        x += jax.nn.gelu(x @ block["up"].astype(x.dtype)) @ block["down"].astype(x.dtype)
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def compile_case(case):
    mesh = fnpar.make_mesh(compiling.Gpu.named("h100").devices(DEVICES))

    def array(shape, *spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    params = [{name: array(shape) for name, shape in block.items()} for block in SHAPES]
    batch = array((DEVICES * ROWS, WIDTH), "data")
    if case == "by_hand":
        moments = jax.eval_shape(OPTIMIZER.init, params)
        moments = jax.tree.map(lambda x: array(x.shape, dtype=x.dtype), moments)
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
        step = jax.shard_map(_by_hand, mesh=mesh, check_vma=False, **specs)
        return jax.jit(step, donate_argnums=(0, 1)).lower(params, moments, batch).compile()
    state = fnpar.TrainState.abstract(params, STRATEGIES[case], mesh=mesh)
    return compiling.compiled(fnpar.parallelize(_step), state, batch)


def _by_hand(params, moments, x):
    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(params, x), "data")
    updates, moments = OPTIMIZER.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments, value


def _step(state, x):
    value, grads = jax.value_and_grad(loss)(state.params, x)
    return state.apply_gradients(grads), {"loss": value}


def read(compiled):
    """A conditional counts as its heaviest branch that is not rare, and a loop as all its turns."""
    found = _COMPUTATION.findall(compiled.as_text())
    entry = next(name for is_entry, name, _ in found if is_entry)
    work = _work(entry, {name: body for _, name, body in found})
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    overlap = work.hidden / max(work.sent, 1)
    sizes = work.traffic / P, (work.traffic - work.unread) / P, temporaries / P
    return Schedule(overlap, *sizes, work.kernels, work.branches)


def _work(computation, bodies):
    work, sizes, matmuls, matmuls_at = Work(), {}, 0, {}
    for line in bodies[computation].splitlines():
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, shape, opcode, arguments = match.groups()
        operands = set(_names(arguments))
        called = _names(" ".join(_CALLED.findall(line)))
        sizes[name] = size = _bytes(shape)
        if opcode in ("fusion", "custom-call", "copy", "sort"):
            unread = _unread(bodies[called[0]]) if opcode == "fusion" else 0
            work = work.plus(Work(size + sum(sizes[x] for x in operands), unread, kernels=1))
            matmuls += (name.startswith("gemm") or "cublas" in line) and "jvp(" in line
        elif opcode.endswith("-start"):
            matmuls_at[name] = matmuls
        elif _COLLECTIVE.fullmatch(opcode) or opcode == "async-done":
            is_hidden = any(matmuls_at.get(start, matmuls) < matmuls for start in operands)
            work = work.plus(Work(sent=size, hidden=size * is_hidden))
        elif opcode == "conditional":
            usual = [x for x in called if RARE not in bodies[x]] or called
            work = work.plus(max(_work(x, bodies) for x in usual)).plus(Work(branches=1))
        elif opcode == "call":
            work = work.plus(_work(called[0], bodies))
        elif opcode == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            turns = int(known[1]) if known else RARE not in bodies[called[0]]
            work = work.plus(_work(called[0], bodies), turns).plus(Work(branches=not known))
    return work


def _unread(fusion):
    rows = [match.groups() for match in map(_INSTRUCTION.match, fusion.splitlines()) if match]
    uses = collections.Counter(name for *_, arguments in rows for name in _names(arguments))
    wholes, unread = {}, 0
    for name, shape, opcode, arguments in rows:
        source = next(iter(_names(arguments)), None)
        if opcode == "parameter" or (opcode == "bitcast" and source in wholes):
            if uses[name] == 1:
                wholes[name] = _bytes(shape)
        elif opcode == "dynamic-slice" and source in wholes:
            unread += wholes[source] - _bytes(shape)
    return unread


def _names(text):
    return re.findall(r"%([\w.\-]+)", text)


def _bytes(shape):
    arrays = re.findall(r"[a-z]+?(\d*)(?:e\d\w*)?\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) * math.prod(int(n) for n in lengths.split(",") if n) // 8
        for bits, lengths in arrays
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"by default {', '.join(STRATEGIES)}")
    parser.add_argument("--dump", type=pathlib.Path, help="a folder for the compiled modules")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(STRATEGIES):
        parser.error(f"there is no case {min(unknown)!r}; use {', '.join(STRATEGIES)}")
    print("| Step | Beside a matmul | Traffic | Of it touched | Temporaries | Kernels | Branches |")
    print("|---|---|---|---|---|---|---|")
    peer = None
    for case in ("by_hand", *(options.cases or STRATEGIES)):
        compiled = compile_case(case)
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            (options.dump / f"{case}.hlo").write_text(compiled.as_text())
        own = read(compiled)
        peer = peer or own
        print(
            f"| {case} | {own.overlap:.0%} "
            f"| {own.traffic:.1f} P, {own.traffic / peer.traffic:.2f}x "
            f"| {own.touched:.1f} P, {own.touched / peer.touched:.2f}x "
            f"| {own.temporaries:.2f} P, {own.temporaries / peer.temporaries:.2f}x "
            f"| {own.kernels} | {own.branches} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
