"""Trains with every strategy on one GPU, in one process and in several, and compares with the CPU.

    python benchmarks/gpu_training.py --processes 1 2 4

NCCL refuses two ranks of one host on the same GPU, so each is given a host name of its own, and
they talk over loopback. That exercises the collectives, but says nothing of their speed. `--cpu`
rehearses the same steps without a GPU. Exits with 1 if a result is wrong.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import jax  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402

import fnpar  # noqa: E402
from fnpar import rules, strategies  # noqa: E402

REPLICAS, STEPS = 8, 6
# Enough values that the exchange deals out slices, and leaves that start at odd addresses.
SHAPES = {"bias": (37,), "kernel": (301, 97), "scalar": (), "second": (65, 33)}
SGD, ADAM = optax.sgd(0.1, 0.9), optax.adam(0.01)
# Each with its tolerance. Where values are rounded, a few fall on the other side of a step.
CASES = {
    "mean": (strategies.mean(SGD), 1e-5),
    "adascale": (strategies.adascale(SGD), 1e-5),
    "adasum": (strategies.adasum(ADAM), 1e-4),
    "adasum, portable": (strategies.adasum(ADAM, kernel="xla"), 1e-4),
    "adasum, bfloat16": (strategies.local(SGD, rules.adasum(wire="bfloat16")), 8e-3),
    "mean, int8": (strategies.synchronous(SGD, rules.mean(wire="int8")), 1e-3),
    "one_bit_sgd": (strategies.one_bit_sgd(SGD), 1e-4),
    "dgc": (strategies.dgc(0.1, 0.9, (0.5, 0.99), ramp_steps=2), 1e-4),
    "power_sgd": (strategies.power_sgd(SGD, rank=2), 1e-4),
    "local_sgd": (strategies.local_sgd(SGD, 3), 1e-5),
    "bmuf": (strategies.bmuf(SGD, 2), 1e-5),
    "diloco": (strategies.diloco(ADAM, 2), 1e-4),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2], choices=[1, 2, 4, 8])
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return train_all(args.worker)

    jobs = [("cpu", 1), *(("cpu" if args.cpu else "cuda", count) for count in args.processes)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stems = [Path(folder, str(index)) for index in range(len(jobs))]
        started = [start(stack, stem, *job) for stem, job in zip(stems, jobs, strict=True)]
        succeeded = finish(started)
        if not succeeded[0]:
            sys.exit("The run on the CPU failed.")
        (expected,), *results = (
            [dict(np.load(path)) for path in Path(folder).glob(f"{stem.name}-*") if whole]
            for stem, whole in zip(stems, succeeded, strict=True)
        )
    print("Distance from the CPU's parameters, over the distance that they moved\n")
    print(f"{'processes':<18}" + "".join(f"{count:>16}" for count in args.processes))
    wrong = False
    for name, (_, tolerance) in CASES.items():
        cells = [
            verdict([rank[name] for rank in job], expected[name], tolerance) for job in results
        ]
        print(f"{name:<18}" + "".join(f"{cell:>16}" for cell in cells))
        wrong |= not all(cell.endswith("ok") for cell in cells)
    return int(wrong)


def finish(jobs):
    """Whether each job succeeded. A rank that fails ends its job, whose other ranks would wait."""
    while any(rank.poll() is None for ranks in jobs for rank in ranks):
        for ranks in jobs:
            if any(rank.poll() for rank in ranks):
                for rank in ranks:
                    rank.kill()
        time.sleep(0.2)
    return [not any(rank.returncode for rank in ranks) for ranks in jobs]


def verdict(ranks, expected, tolerance):
    if not ranks:
        return "FAILED"
    if len({moved.tobytes() for moved in ranks}) > 1:
        return "RANKS DIFFER"
    error = np.linalg.norm(ranks[0] - expected) / np.linalg.norm(expected)
    return f"{error:.1e} {'ok' if error <= tolerance else 'WRONG'}"


def start(stack, stem, platform, count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    ranks = []
    for rank in range(count):
        env = os.environ | {
            "JAX_PLATFORMS": platform,
            "FNPAR_PROCESSES": str(count),
            "FNPAR_RANK": str(rank),
            "FNPAR_COORDINATOR": coordinator,
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "NCCL_HOSTID": f"fnpar-{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_RAS_ENABLE": "0",
        }
        command = [sys.executable, __file__, "--worker", f"{stem}-{rank}.npz"]
        ranks.append(stack.enter_context(subprocess.Popen(command, env=env)))
        stack.callback(ranks[-1].kill)
    return ranks


def random_tree(seed, *leading):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(0.5, 1, (*leading, *s)).astype(np.float32) for k, s in SHAPES.items()}


@fnpar.parallelize
def step(state, targets):
    """Each replica pulls the parameters towards a target of its own."""
    grads = jax.tree.map(lambda p, target: p - target[0], state.params, targets)
    return state.apply_gradients(grads), {}


def train_all(path):
    fnpar.init()
    first, moved = random_tree(0), {}
    for name, (strategy, _) in CASES.items():
        state = fnpar.TrainState.create(first, strategy, replicas=REPLICAS)
        for index in range(STEPS):
            state, _ = step(state, random_tree(1 + index, REPLICAS))
        last = {key: np.asarray(x.addressable_data(0)) for key, x in state.params.items()}
        moved[name] = np.concatenate([(last[key] - first[key]).ravel() for key in SHAPES])
    np.savez(path, **moved)


if __name__ == "__main__":
    sys.exit(main())
