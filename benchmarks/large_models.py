"""Sharded replicas against unsharded ones, and the 7-billion-parameter config on 256 devices.

    python -m benchmarks.large_models matrix
    python -m benchmarks.large_models compile [--set SECTION.KEY=VALUE]...
    python -m benchmarks.large_models remat

`matrix` trains a one-layer transformer for 20 steps with 8 replicas on every layout below, with the
mean and with Adasum, under SGD and under LAMB with clipping. It then restores every layout's
checkpoint on every other. `compile` compiles the step from shapes for 256 CPU devices. `remat`
counts the bytes that the backward pass needs, with and without rematerialization.
"""

import argparse
import functools
import hashlib
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import fnpar
from tests.experiments.large import runs

# The sizes of "data", "fsdp" and "model". In the last, each replica spans both processes.
ONE_PROCESS = [(8, 1, 1), (4, 1, 2), (2, 1, 4), (2, 4, 1)]
TWO_PROCESSES = [(4, 1, 2), (1, 4, 2)]
METHODS = list(itertools.product(("mean", "adasum"), runs.OPTIMIZERS))
SAVED = ("adasum", "lamb")


def say(*cells):
    if jax.process_index() == 0:
        print(*cells, sep=" | ", flush=True)


def label(layout):
    return f"{jax.process_count()} process(es), {'x'.join(map(str, layout))}"


def compare(folder, layouts):
    for layout, method in itertools.product(layouts, METHODS):
        run = runs.tiny(*method, *layout)
        state = run.train(run.start())
        expected = np.load(folder / f"{'-'.join(method)}.npz").values()
        cells = [f"difference {runs.difference(runs.on_host(state.params), expected):.1e}"]
        cells.append(f"state/ideal {runs.over_ideal_share(state):.3f}")
        if method == SAVED:
            gathered = max(runs.gathers_within_replicas(state), default=0)
            cells.append(f"largest all-gather within a replica {gathered} bytes")
            with fnpar.Checkpointer(folder / "saved" / label(layout)) as checkpoints:
                checkpoints.save(state, extra={"bits": fingerprint(state)})
        say(label(layout), *method, *cells)


def widen(_):
    """What is gathered within a replica must not grow with the leaves."""
    layout = TWO_PROCESSES[-1]
    for width in (512, 4096):
        gathered = runs.gathers_within_replicas(runs.tiny(*SAVED, *layout, width=width).shapes)
        say(label(layout), f"width {width}", f"largest all-gather within a replica {max(gathered)}")


def fingerprint(state):
    return hashlib.sha256(b"".join(x.tobytes() for x in runs.on_host(state))).hexdigest()


def restore(folder, layouts):
    for layout in layouts:
        shapes, equal = runs.tiny(*SAVED, *layout).shapes, []
        for saved in sorted((folder / "saved").iterdir()):
            with fnpar.Checkpointer(saved) as checkpoints:
                equal.append(fingerprint(checkpoints.restore(shapes)) == checkpoints.extra["bits"])
        say(label(layout), f"{sum(equal)} of {len(equal)} checkpoints restore with the same bits")


def unsharded(folder):
    for method in METHODS:
        run = runs.tiny(*method)
        np.savez(folder / "-".join(method), *runs.on_host(run.train(run.start()).params))


def matrix():
    with tempfile.TemporaryDirectory() as folder:
        for index in range(len(STAGES)):
            stage(index, Path(folder))


def stage(index, folder):
    """Each in fresh processes, as the number of those cannot change."""
    processes = str(STAGES[index][0])
    launch = [sys.executable, "-m", "fnpar", "launch", "-n", processes, "--max-restarts", "0", "--"]
    rank = [sys.executable, "-m", "benchmarks.large_models", "rank", f"--stage={index}"]
    subprocess.run([*launch, *rank, f"--folder={folder}"], check=True)


STAGES = [
    (1, unsharded),
    *[(1, functools.partial(compare, layouts=[layout])) for layout in ONE_PROCESS],
    *[(2, functools.partial(compare, layouts=[layout])) for layout in TWO_PROCESSES],
    (1, functools.partial(restore, layouts=ONE_PROCESS)),
    (2, functools.partial(restore, layouts=TWO_PROCESSES)),
    (1, widen),
]


def compile_seven_billion(overrides):
    jax.config.update("jax_enable_compilation_cache", False)  # Compiling is timed.
    fnpar.init(cpu_devices=256)

    def done(phase):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        clocks = f"{time.monotonic() - start:.0f} s, {time.process_time():.0f} s of CPU"
        say(f"{phase} after {clocks}", f"peak memory {peak:.1f} GiB")

    start = time.monotonic()
    run = runs.seven_billion(*overrides)
    say(f"{sum(x.size for x in jax.tree.leaves(run.shapes.params)):,} parameters")
    lowered = run.trace().lower()
    done("lowered")
    compiled = lowered.compile()
    done("compiled")
    memory = compiled.memory_analysis()
    for part in ("argument", "alias", "temp"):
        say(f"{part} bytes per device", f"{getattr(memory, f'{part}_size_in_bytes'):,}")


def remat():
    def loss(model):
        return model(np.zeros((2, 1024), np.uint8)).var()

    for remat in (False, True):
        sizes = {"input_shape": (1024,), "classes": 256, "layers": 4, "width": 256, "heads": 4}
        make = functools.partial(fnpar.models.transformer, remat=remat, **sizes)
        model = jax.eval_shape(lambda make=make: make(rngs=nnx.Rngs(0)))
        kept = jax.tree.leaves(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], model))
        memory = jax.jit(jax.grad(loss)).lower(model).compile().memory_analysis()
        kept_bytes = sum(x.size * x.dtype.itemsize for x in kept)
        say(f"{remat=}", f"kept {kept_bytes:,}", f"temporaries {memory.temp_size_in_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["matrix", "compile", "remat", "rank"])
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--stage", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "matrix":
        matrix()
    elif args.part == "compile":
        compile_seven_billion(args.overrides)
    elif args.part == "remat":
        remat()
    else:
        processes, work = STAGES[args.stage]
        fnpar.init(cpu_devices=8 // processes)
        work(args.folder)
