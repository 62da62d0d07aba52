"""Checks the CUDA kernel against NumPy and times it against a copy, on one GPU.

    python benchmarks/gpu.py

It needs a checkout, JAX and no network. Without the CUDA library it first runs `make kernels`; for
a machine without nvcc, run that elsewhere and bring build/lib along. `--cpu` rehearses the same
steps on the CPU kernel with small inputs. Exits with 1 if a result is wrong.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from speed.inputs import resnet50  # noqa: E402

from fnpar import collectives, kernels  # noqa: E402
from fnpar.kernels import library  # noqa: E402
from tests import reference  # noqa: E402
from tests.kernels import support  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU kernel")
    cpu = parser.parse_args().cpu
    if cpu:
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU. Install its CUDA plugin, or rehearse with --cpu.")
    name = f"libfnpar_{'cpu' if cpu else 'cuda'}.so"
    if not any((folder / name).exists() for folder in library.folders()):
        subprocess.run(["make", "kernels", f"PYTHON={sys.executable}"], cwd=ROOT, check=False)
    if reason := kernels.unavailable_reason():
        sys.exit(f"No native kernel: {reason}.")
    print(f"{jax.local_devices()[0].device_kind}, JAX {jax.__version__}")

    wrong = 0
    for check in (check_horovod, check_shapes, check_partners, check_replay):
        try:
            check()
            print(f"ok      {check.__doc__}")
        except AssertionError as error:
            wrong += 1
            print(f"WRONG   {check.__doc__} {error}")
    benchmark(shrink=256 if cpu else 1)
    benchmark_public(shrink=256 if cpu else 1)
    return 1 if wrong else 0


def three_steps(blocks):
    partials = kernels.gram(blocks, kernel="native")[None]
    weights = kernels.solve(partials, rows=blocks[0].rows, wide=True, kernel="native")
    return kernels.weighted_sum(weights, blocks, kernel="native")


fused = functools.partial(kernels.adasum, kernel="native")


@jax.enable_x64()
def check_horovod():
    """Horovod's recorded results for 2, 4 and 8 replicas."""
    for world in (2, 4, 8):
        cases = reference.horovod_cases(world)
        results = fused([support.block([x.reshape(world, -1)]) for x, _ in cases.values()])
        for (name, (inputs, expected)), ours in zip(cases.items(), results, strict=True):
            ours = np.asarray(ours).reshape(expected.shape)
            reference.assert_matches_horovod(name, ours, inputs, expected, "native")


@jax.enable_x64()
def check_shapes():
    """Every dtype, 1 to 70 rows, and empty, misaligned and long leaves, fused and in steps."""
    aligned, misaligned = [70_000, 4101, 3], [0, 1, 3, 8192, 8193, 0, 100_001, *range(5, 60)]
    for rows in (1, 2, 3, 4, 8, 13, 32, 70):
        cases = itertools.product((aligned, misaligned), support.TOLERANCE)
        leaves = [support.random_leaves(rows, sizes, dtype) for sizes, dtype in cases]
        blocks = [support.block(x, cuts=[rows - 1], wire=[0, 1]) for x in leaves]
        results = fused(blocks)
        assert support.bits(jax.jit(three_steps)(blocks)) == support.bits(results), rows
        for result, expected in zip(results, leaves, strict=True):
            support.assert_is_adasum(np.asarray(result)[0], expected)


@jax.enable_x64()
def check_partners():
    """The same bits for both orders of a pair."""
    leaves = support.awkward_leaves(2, 1_000_003)
    lower, upper = (
        kernels.pair([support.block([x[::step]], cuts=[1]) for x in leaves], False, kernel="native")
        for step in (1, -1)
    )
    assert support.bits(lower) == support.bits(upper)


def check_replay():
    """The same bits on every run of a program long enough for a command buffer."""

    @jax.jit
    def chain(rows):
        for _ in range(8):
            (row,) = fused([kernels.Block((rows,), (rows.shape[1],), rows.dtype)])
            rows = rows + row / 8
        return rows

    for seed in range(3):
        (rows,) = support.random_leaves(4, [100_000], seed=seed)
        results = [chain(jnp.array(rows)) for _ in range(5)]
        assert len(set(support.bits(results))) == 1
        for _ in range(8):
            rows = rows + reference.adasum(rows) / 8
        assert reference.relative_error(results[0], rows) < 1e-5


def seconds(function, *operands, calls=50):
    """The median over 7 batches of the time of one call, with a batch queued at once."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def benchmark(*, shrink):
    large = jnp.ones(2**28 // shrink, jnp.float32)
    copy = 2 * large.nbytes / seconds(jax.jit(jnp.negative), large)
    print(f"\ncopy: {copy / 1e9:.0f} GB/s, read plus written")
    print("Adasum's bytes are two reads of every row and one write.\n")
    print(f"{'input':<28}{'rows':>5}{'ms':>9}{'GB/s':>8}{'of copy':>9}{'portable ms':>12}")
    trees = {"one leaf": [25 * 2**20], "ResNet-50": [int(np.prod(s)) for s in resnet50()]}
    for name, sizes in trees.items():
        for dtype in (jnp.float32, jnp.bfloat16):
            for rows in (2, 8, 32):
                # One packed block, so that Python's time to pass 161 arrays is not what is timed.
                columns = tuple(-(-size // shrink) for size in sizes)
                values = jax.random.normal(jax.random.key(0), (rows, sum(columns)), dtype)
                blocks = [kernels.Block((values,), columns, values.dtype)]
                taken = seconds(jax.jit(fused), blocks)
                rate = values.nbytes * (2 + 1 / rows) / taken
                portable = jax.jit(functools.partial(kernels.adasum, kernel="xla"))
                print(
                    f"{f'{name}, {values.dtype}':<28}{rows:>5}{taken * 1e3:>9.3f}{rate / 1e9:>8.0f}"
                    f"{rate / copy:>9.0%}"
                    f"{seconds(portable, blocks, calls=2) * 1e3:>12.3f}"
                )


def benchmark_public(*, shrink):
    """Python's and XLA's time for each array counts here."""
    sizes = [-(-int(np.prod(shape)) // shrink) for shape in resnet50()]
    rng = np.random.default_rng(0)
    tree = jax.device_put([rng.random((8, size), np.float32) for size in sizes])
    print(f"\nResNet-50 as {len(tree)} arrays of 8 rows, float32")
    mean = functools.partial(jax.tree.map, lambda x: x.mean(0))
    for name, function in {"adasum_stacked": collectives.adasum_stacked, "mean": mean}.items():
        print(f"{name:<33}{seconds(jax.jit(function), tree) * 1e3:>9.3f} ms")


if __name__ == "__main__":
    sys.exit(main())
