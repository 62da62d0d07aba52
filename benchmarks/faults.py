"""Kills ranks of the digits job at random, and checks that the result does not change.

    python benchmarks/faults.py [--processes 2 4] [--runs 3] [--kills 5] [--seed 0]

For each process count there is one undisturbed run, and then `runs` runs that each suffer `kills`
SIGKILLs of a random rank: while it starts, while it trains, or while a checkpoint is being
written. Every run must end with the undisturbed run's `params_sha256` and losses. Also timed, from
each kill: until all ranks are gone, and until the first step after the restart is printed.
The exit code is 1 if a result differs. Needs Linux.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_PER_KILL, CHECKPOINT_EVERY = 60, 20
FNPAR = [sys.executable, "-m", "fnpar"]
STEP_LINE = re.compile(r"step \d+/\d+ +loss")


class Run:
    """`fnpar train digits` under the launcher."""

    def __init__(self, folder: Path, processes: int, kills: int) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        launch = ["launch", f"-n{processes}", f"--max-restarts={kills}", f"--log-dir={folder}-logs"]
        train = ["train", "digits", f"--out={folder}", f"--set=run.steps={STEPS_PER_KILL * kills}"]
        train.append(f"--set=run.checkpoint_every={CHECKPOINT_EVERY}")
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                [*FNPAR, *launch, "--", *FNPAR, *train], stdout=log, stderr=log
            )

    def wait_until(self, condition, pause: float = 0.02):
        while not (result := condition()):
            if self.launcher.poll() is not None:
                sys.exit(f"The job ended too soon:\n{self.log.read_text()}")
            time.sleep(pause)
        return result

    def ranks(self) -> list[int]:
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
                # Not by command line: until it execs, any child has the launcher's.
                if (
                    parent == self.launcher.pid
                    and b"FNPAR_RANK=" in (process / "environ").read_bytes()
                ):
                    found.append(int(process.name))
        return sorted(found)

    def is_training(self, attempt: int) -> bool:
        attempts = self.log.read_text().split("fnpar: Restart")
        return len(attempts) > attempt and bool(STEP_LINE.search(attempts[attempt]))

    def steps(self) -> int:
        return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")

    def drafts(self) -> set[str]:
        return {name for name in os.listdir(self.folder / "checkpoints") if not name.isdecimal()}

    def outcome(self) -> tuple[str, list[tuple[int, float]]]:
        if self.launcher.wait():
            sys.exit(f"The job failed:\n{self.log.read_text()}")
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        summary = json.loads((self.folder / "summary.json").read_text())
        return summary["params_sha256"], [(record["step"], record["loss"]) for record in records]


def disturb(run: Run, processes: int, kills: int, startup: float, rng: random.Random):
    """Yields each kill's moment and two times; the second is None if the next kill comes first."""
    moments = [*rng.choices(["starting", "training", "saving"], k=kills), "never"]
    for attempt, moment in enumerate(moments[:-1]):
        run.wait_until(lambda: len(run.ranks()) == processes)
        ranks = run.ranks()
        if moment == "starting":
            time.sleep(rng.uniform(0, 0.9 * startup))
        else:
            run.wait_until(lambda attempt=attempt: run.is_training(attempt))
            target = run.steps() + rng.randrange(STEPS_PER_KILL // 2)
            run.wait_until(lambda target=target: run.steps() >= target, 0.002)
        if moment == "saving":
            run.wait_until(run.drafts, 0.001)
            time.sleep(rng.uniform(0, 0.02))
        if run.ranks() != ranks:
            sys.exit(f"A rank ended without being killed:\n{run.log.read_text()}")
        os.kill(rng.choice(ranks), signal.SIGKILL)
        killed = time.monotonic()
        run.wait_until(lambda ranks=ranks: not set(ranks) & set(run.ranks()))
        stop, restart = time.monotonic() - killed, None
        if moments[attempt + 1] != "starting":
            run.wait_until(lambda attempt=attempt: run.is_training(attempt + 1))
            restart = time.monotonic() - killed
        yield moment, stop, restart


def measure(folder: Path, processes: int, args: argparse.Namespace) -> bool:
    rng = random.Random(f"{args.seed} {processes}")
    began = time.monotonic()
    calm = Run(folder / "calm", processes, args.kills)
    calm.wait_until(lambda: calm.is_training(0))
    startup = time.monotonic() - began
    expected = calm.outcome()
    kills, equal = [], 0
    for number in range(args.runs):
        run = Run(folder / f"run{number}", processes, args.kills)
        try:
            kills += disturb(run, processes, args.kills, startup, rng)
            equal += run.outcome() == expected
        finally:
            run.launcher.kill()
    moments, stops, restarts = zip(*kills, strict=True)
    restarts = [seconds for seconds in restarts if seconds is not None]
    print(
        f"{processes} processes: {len(kills)} kills {dict(collections.Counter(moments))}\n"
        f"  runs equal to the undisturbed one: {equal} of {args.runs}\n"
        f"  first start:     {startup:.1f} s\n"
        f"  all ranks gone:  median {statistics.median(stops):.2f} s, most {max(stops):.2f} s\n"
        f"  training again:  median {statistics.median(restarts):.1f} s, most {max(restarts):.1f} s"
        f" ({len(restarts)} timed)",
        flush=True,
    )
    return equal == args.runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kills", type=int, default=5, help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = []
    for processes in args.processes:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), processes, args))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
