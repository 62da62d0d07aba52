"""Sets the forecasts of `fnpar tune` on a slow link beside what `fnpar train` then takes.

    sudo python -m benchmarks.tune

It runs both commands on two processes in network namespaces, for the large MLP of
`benchmarks.slow_links`. Each forecast's config is made of the lines that were printed.
"""

import argparse
import itertools
import json
import re
import signal
import statistics
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import tomli_w

from benchmarks.slow_links import LARGE, network, print_header, print_row
from fnpar.experiments.config import find_config, read_tables

FNPAR = [sys.executable, "-m", "fnpar"]
SECONDS_OF_TRAINING, FEWEST_WINDOWS = 3.0, 5


def run(hosts: Sequence[str], command: Sequence[str], output: Path) -> None:
    network.run_on_both(hosts, ["sh", "-c", 'exec "$@" >> "$0"', str(output), *command])


def forecasts(printed: str) -> Iterator[tuple[dict, float]]:
    """The tables to replace, and the milliseconds for a step; first for the config as it is."""
    yield {}, float(re.findall(r"# Step +([\d.]+) ms", printed)[0])
    for time, lines in re.findall(r"# Forecast: ([\d.]+) ms.*\n((?:#   .*\n)+)", printed):
        yield tomllib.loads(lines.replace("#", "")), float(time)


def trained(hosts: Sequence[str], tables: dict, forecast: float, folder: Path) -> float:
    """The median milliseconds for a step in the log, over windows of whole periods."""
    window = max(tables["strategy"].get("period", 1), 8 if forecast < 100 else 2)  # For insight.
    windows = max(round(1000 * SECONDS_OF_TRAINING / forecast / window), FEWEST_WINDOWS)
    steps = (windows + 2) * window + 1  # The first compiles, and the last step evaluates.
    folder.mkdir()
    (folder / "in.toml").write_text(tomli_w.dumps(tables))
    length = [f"--set=run.{key}={steps}" for key in ("steps", "checkpoint_every")]
    command = [*FNPAR, "train", str(folder / "in.toml"), "--out", str(folder / "run"), *length]
    run(hosts, command, folder / "printed.txt")
    log = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    times = [json.loads(line)["seconds"] for line in log][2 * window - 1 : -1 : window]
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(times)) / window


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config", default="slow_links_mean")
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--seconds", default="300", help="for fnpar tune")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that namespaces are removed.
    tables = read_tables(
        find_config(args.config), [*LARGE, "schedule.steps=2000", "run.steps=2000"]
    )
    with network.two_hosts() as hosts, tempfile.TemporaryDirectory() as name:
        for host in hosts:
            network.limit(args.megabits, host)
        config, printed = Path(name, "config.toml"), Path(name, "printed.toml")
        config.write_text(tomli_w.dumps(tables))
        run(hosts, [*FNPAR, "tune", str(config), "--seconds", args.seconds], printed)
        print(printed.read_text(), flush=True)
        print_header("Strategy", "Forecast, ms", "Measured, ms", "Error")
        for number, (changes, forecast) in enumerate(forecasts(printed.read_text())):
            measured = trained(hosts, tables | changes, forecast, Path(name, str(number)))
            strategy, error = (tables | changes)["strategy"], forecast / measured - 1
            print_row(strategy, forecast, f"{measured:.3g}", f"{error:+.0%}")


if __name__ == "__main__":
    main()
