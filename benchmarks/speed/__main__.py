"""Times fnpar and its peers, interleaved, on the same inputs, and checks their results."""

import argparse
import contextlib
import json
import math
import os
import socket
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import inputs
from benchmarks.speed.protocol import Worker

TREES = ("1mib", "16mib", "100mib", "resnet50", "bert")
GROWTH = ("resnet50/10", "resnet50", "10*resnet50/10")
STACKED = ("fnpar", "jax.numpy", "jax.numpy by level", "sum", "sum unrolled")
EXCHANGE = ("fnpar", "pmean", "butterfly")
STEPS = ("by hand", "mean", "adasum", "plain")


class Case(NamedTuple):
    kind: str
    devices: int
    contenders: tuple[str, ...]
    inputs: tuple[str, ...]
    processes: int = 1
    dtypes: tuple[str, ...] = ("float32", "bfloat16")


CASES = {
    "stacked": Case("stacked", 1, STACKED, ("resnet50/8", *TREES)),
    "2-devices": Case("exchange", 2, EXCHANGE, TREES),
    "2-processes": Case("exchange", 1, EXCHANGE, TREES, processes=2),
    "8-devices": Case("exchange", 8, EXCHANGE, TREES),
    "step": Case("step", 2, STEPS, ("transformer",), dtypes=("float32",)),
    "update": Case("update", 2, STEPS, ("transformer",), dtypes=("float32",)),
    "growth-stacked": Case("stacked", 1, ("fnpar",), GROWTH),
    "growth-2-devices": Case("exchange", 2, ("fnpar",), GROWTH),
    "growth-8-devices": Case("exchange", 8, ("fnpar",), GROWTH),
}


def jax_job(case, input_name, dtype, contenders):
    options = {"kind": case.kind, "devices": case.devices, "input_name": input_name}
    options |= {"dtype": dtype, "names": contenders}
    command = [sys.executable, "-m", "benchmarks.speed.jax_worker", json.dumps(options)]
    env = {"JAX_PLATFORMS": "cpu"}
    if case.processes == 1:
        return Worker([(command, env)])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env["FNPAR_COORDINATOR"] = f"127.0.0.1:{probe.getsockname()[1]}"
    env["FNPAR_PROCESSES"] = str(case.processes)
    return Worker([(command, env | {"FNPAR_RANK": str(rank)}) for rank in range(case.processes)])


def horovod_job(python, input_name):
    """Two ranks over shared memory, started by the MPICH of conda-forge's Horovod."""
    command = [str(Path(python).with_name("mpiexec")), "-localhost", "127.0.0.1", "-n", "2"]
    return Worker([([*command, python, "-m", "benchmarks.speed.horovod_worker", input_name], {})])


def measure(case, input_name, dtype, args):
    contenders = [*case.contenders, *["portable"] * (args.portable and case.contenders != STEPS)]
    contenders = [name for name in contenders if name not in args.without]
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(jax_job(case, input_name, dtype, contenders))]
        if args.horovod and case == CASES["2-devices"] and dtype == "float32":
            jobs.append(stack.enter_context(horovod_job(args.horovod, input_name)))
        take_turns(jobs, args.rounds)
    return {name: facts for job in jobs for name, facts in job.facts.items()}


def measure_growth(case, rounds):
    """The inputs take turns, each in a process of its own so that it has its own peak memory."""
    with contextlib.ExitStack() as stack:
        jobs = {x: stack.enter_context(jax_job(case, x, "float32", ["fnpar"])) for x in case.inputs}
        take_turns(jobs.values(), rounds)
    return {input_name: job.facts["fnpar"] for input_name, job in jobs.items()}


def take_turns(jobs, rounds):
    for _ in range(rounds):
        for job in jobs:
            for name in job.facts:
                job.turn(name)


def report(title, results, tolerance):
    """Prints a table, and returns whether every result was right."""
    print(f"\n{title}")
    columns = ("median ms", "quartiles", "ratio", "compile s", "temp MiB", "peak MiB", "error")
    print(f"  {'':<20}" + "".join(f"{column:>14}" for column in columns))
    first = statistics.median(next(iter(results.values()))["times"])
    for name, facts in results.items():
        low, median, high = statistics.quantiles(facts["times"], n=4)
        cells = (
            f"{1e3 * median:.2f}",
            f"{1e3 * low:.1f}-{1e3 * high:.1f}",
            f"{median / first:.3f}",
            f"{facts['compile']:.2f}" if "compile" in facts else "",
            f"{facts['temporary'] / 2**20:.1f}" if "temporary" in facts else "",
            f"{facts['resident'] / 2**20:.0f}",
            f"{facts['error']:.0e}" + ("" if facts["error"] <= tolerance else " WRONG"),
        )
        print(f"  {name:<20}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
    return all(facts["error"] <= tolerance for facts in results.values())


def fits_in_memory(case, size):
    """Inputs, outputs and the peers' temporaries take up to eight times every replica's tree."""
    needed = 8 * size * case.devices * case.processes
    return needed < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--inputs", nargs="+", choices=[*inputs.SHAPES, "transformer"])
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets")
    parser.add_argument("--portable", action="store_true", help='also time kernel="xla"')
    parser.add_argument("--without", nargs="+", default=[], help="contenders to leave out")
    parser.add_argument("--horovod", metavar="PYTHON", help="that of conda-forge's Horovod")
    args = parser.parse_args()

    print("ratio: time over the first row's. temp: XLA's temporaries on one device.")
    print("peak: resident memory of the process, which the JAX contenders share.")
    right = True
    for name in args.cases:
        case = CASES[name]
        if case.inputs == GROWTH:
            is_chosen = set(GROWTH) <= set(args.inputs or GROWTH)
            if not is_chosen or "float32" not in (args.dtypes or case.dtypes):
                continue
            if fits_in_memory(case, 4 * sum(map(math.prod, inputs.SHAPES["resnet50"]))):
                right &= report(name, measure_growth(case, args.rounds), 1e-3)
            else:
                print(f"\n{name}: left out, for want of memory")
            continue
        for input_name in (x for x in case.inputs if x in (args.inputs or case.inputs)):
            for dtype in (x for x in case.dtypes if x in (args.dtypes or case.dtypes)):
                values = sum(map(math.prod, inputs.SHAPES.get(input_name, [])))
                size = values * (4 if dtype == "float32" else 2)
                title = f"{name}, {input_name}, {dtype}" + f", {size / 2**20:.1f} MiB" * bool(size)
                if not fits_in_memory(case, size):
                    print(f"\n{title}: left out, for want of memory")
                    continue
                is_step = case.contenders == STEPS
                tolerance = 5e-2 if dtype == "bfloat16" else 1e-2 if is_step else 1e-3
                right &= report(title, measure(case, input_name, dtype, args), tolerance)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
