"""Test accuracy of the shipped Fashion-MNIST config, with Adasum and with the mean, by seed.

    python benchmarks/fashion_mnist.py [--seeds 0 1 2 3 4] [--set section.key=value]...

Each cell is one `fnpar train fashion_mnist` in a fresh process. The exit code is 1 if a seed
misses the targets: 85.0% for Adasum on the native kernel, and 2.5 points above the mean.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET_ACCURACY, TARGET_LEAD = 85.0, 2.5


def train(settings: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fnpar", "train", "fashion_mnist", "--out", folder]
        command += [f"--set={setting}" for setting in settings]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(Path(folder, "summary.json").read_text())


def print_row(label: object, adasum: float, mean: float) -> None:
    print(f"| {label} | {adasum:.2f} | {mean:.2f} | {adasum - mean:.2f} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    args = parser.parse_args()

    print("| Seed | Adasum, % | Mean, % | Lead, points |\n|---|---|---|---|")
    rows, kernels = [], set()
    for seed in args.seeds:
        adasum, mean = (
            train([*args.set, f"run.seed={seed}", f"strategy.name={name}"])
            for name in ("adasum", "mean")
        )
        kernels.add(adasum["kernel"])
        rows.append([100 * summary["eval"]["accuracy"] for summary in (adasum, mean)])
        print_row(seed, *rows[-1])
    print_row("Average", *map(statistics.mean, zip(*rows, strict=True)))

    met = kernels == {"native"} and all(
        adasum >= TARGET_ACCURACY and adasum - mean >= TARGET_LEAD for adasum, mean in rows
    )
    print(f"\nKernel: {', '.join(kernels)}. Targets {'met' if met else 'MISSED'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
