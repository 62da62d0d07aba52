"""Measures the `slow_links_*` configs. docs/performance.md has the method and the results.

python -m benchmarks.slow_links accuracy [NAME]...   test accuracy on 8 replicas, by seed
python -m benchmarks.slow_links steps [NAME]...      steps that the large MLP needs for 84%
python -m benchmarks.slow_links llama [NAME]...      the Llama's loss by seed; takes --set
python -m benchmarks.slow_links link [NAME]...       bytes and time per step (needs root)
python -m benchmarks.slow_links train NAME STEPS     `fnpar train` at 100 Mbit/s (needs root)
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
from pathlib import Path

import fnpar
from benchmarks.slow_links import DICTIONARY, LARGE, network, on_link, print_header, print_row
from fnpar.experiments.config import shipped_configs

PREFIX = "slow_links_"
NAMES = [name.removeprefix(PREFIX) for name in shipped_configs() if name.startswith(PREFIX)]
LLAMAS = [name for name in NAMES if name.startswith("llama")]
MLPS = [name for name in NAMES if name not in LLAMAS]
SEEDS = (0, 1, 2)
TARGET = 84.0
# A whole number of periods, so that stopping to evaluate does not add a sync.
STEPS_BETWEEN_EVALUATIONS = 64


def accuracy(names: list[str]) -> None:
    fnpar.init(cpu_devices=1)
    from benchmarks.slow_links.methods import Method

    print_header("Config", *(f"Seed {seed}" for seed in SEEDS), "Mean")
    for name in names:
        method = Method(name)
        states = (method.train(method.create(seed), method.steps) for seed in SEEDS)
        scores = list(map(method.accuracy, states))
        print_row(name, *(f"{score:.2f}" for score in (*scores, statistics.mean(scores))))


def steps(names: list[str]) -> None:
    """In one process: the replicas compute the same wherever they are."""
    fnpar.init(cpu_devices=1)
    from benchmarks.slow_links.methods import Method

    print_header("Config", "Steps", "Accuracy")
    for name in names:
        method = Method(name, LARGE)
        state, step, score = method.create(), 0, 0.0
        while score < TARGET and step < method.steps:
            step = min(step + STEPS_BETWEEN_EVALUATIONS, method.steps)
            state = method.train(state, step)
            score = method.accuracy(state)
        print_row(name, step if score >= TARGET else "never", f"{score:.2f}")


def llama(names: list[str], settings: list[str]) -> None:
    fnpar.init(cpu_devices=1)
    from benchmarks.slow_links.methods import Method

    print_header("Config", *(f"Seed {seed}" for seed in SEEDS), "Mean")
    for name in names:
        method = Method(name, [*DICTIONARY, *settings])
        losses = [method.loss(method.train(method.create(seed), method.steps)) for seed in SEEDS]
        print_row(name, *(f"{loss:.3f}" for loss in (*losses, statistics.mean(losses))))


def link(names: list[str]) -> None:
    with network.two_hosts() as hosts:
        worker = [sys.executable, "-m", "benchmarks.slow_links.link_worker"]
        network.run_on_both(hosts, [*worker, *names])


def train(name: str, steps: int) -> None:
    """The first `steps` of the run that `link` measures, under the schedule of the whole."""
    from benchmarks.slow_links.methods import Method

    length = [f"schedule.steps={Method(name, on_link(name)).steps}", f"run.steps={steps}"]
    with network.two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        for host in hosts:
            network.limit(100, host)
        command = [sys.executable, "-m", "fnpar", "train", PREFIX + name, "--out", folder]
        settings = [*on_link(name), *length, f"run.checkpoint_every={steps}"]
        network.run_on_both(hosts, [*command, *(f"--set={setting}" for setting in settings)])
        summary = json.loads(Path(folder, "summary.json").read_text())
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        counted = network.sent(hosts[1])[0] / steps
    print_header("Config", "Steps", "Seconds", "Accuracy", "bytes_per_step", "Counted, all told")
    score, payload = 100 * summary["eval"]["accuracy"], summary["bytes_per_step"]
    print_row(name, steps, last["seconds"], f"{score:.2f}", f"{payload:,}", f"{counted:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for command, names in {accuracy: MLPS, steps: MLPS, llama: LLAMAS, link: NAMES}.items():
        options = commands.add_parser(command.__name__)
        options.add_argument("names", nargs="*", default=names, help=", ".join(names))
        if command is llama:
            options.add_argument("--set", dest="settings", action="append", default=[])
        options.set_defaults(command=command)
    options = commands.add_parser("train")
    options.add_argument("name", choices=NAMES)
    options.add_argument("steps", type=int)
    options.set_defaults(command=train)
    arguments = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that namespaces are removed.
    arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
