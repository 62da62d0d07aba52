"""Kills ranks of the digits job, to time its restarts and to see that its result does not change.

    python benchmarks/faults.py restarts [--processes 2 4] [--kills 5]
    python benchmarks/faults.py bits [--processes 2] [--kills 100] [--folder DIR --seconds S]

`restarts` times a first start, with an empty compilation cache, and then the way from each SIGKILL
to the next step that is printed. It kills only once the standbys have done their imports.

`bits` kills a random rank at a random moment: while it starts, while it trains, or while a
checkpoint is being written. The run must end with the parameters and losses of an undisturbed one,
or the exit code is 1. With `--seconds` it kills the launcher after that long, exits with 3, and the
same command goes on from `--folder`. Needs Linux.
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

import psutil

FNPAR = [sys.executable, "-m", "fnpar"]
STEP_LINE = re.compile(r"step \d+/\d+ +loss")
ENDLESS = 10**6


class Run:
    """`fnpar train digits` under the launcher, at a constant learning rate."""

    def __init__(
        self, folder: Path, processes: int, *, steps: int, every: int, until: float = float("inf")
    ) -> None:
        self.folder, self.processes, self.until = folder, processes, until
        self.log, self.logs = folder.with_suffix(".log"), Path(tempfile.mkdtemp(dir=folder.parent))
        self.cache = folder.with_suffix(".cache")
        launch = ["launch", f"-n{processes}", f"--max-restarts={ENDLESS}", f"--log-dir={self.logs}"]
        settings = [f"run.steps={steps}", f"run.checkpoint_every={every}"]
        settings += [f"run.eval_every={ENDLESS}", "schedule.warmup_fraction=0.0"]
        settings += ["schedule.decay=none"]
        train = ["train", "digits", f"--out={folder}", *(f"--set={x}" for x in settings)]
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                [*FNPAR, *launch, "--", *FNPAR, *train],
                stdout=log,
                stderr=log,
                env=os.environ | {"FNPAR_CACHE": str(self.cache)},
            )

    def close(self) -> None:
        self.launcher.kill()
        self.launcher.wait()

    def wait_until(self, condition, pause: float = 0.02):
        while not (result := condition()):
            if self.launcher.poll() is not None:
                sys.exit(f"The job ended too soon:\n{self.log.read_text()}")
            if time.monotonic() > self.until:
                raise TimeoutError
            time.sleep(pause)
        return result

    def ranks(self, attempt: int) -> list[int]:
        """Their process ids, once all have started."""

        def started() -> list[int] | None:
            logs = "".join(path.read_text() for path in sorted(self.logs.glob("rank-*.log")))
            found = re.findall(rf"--- attempt {attempt + 1}, .* process (\d+) ---", logs)
            return list(map(int, found)) if len(found) == self.processes else None

        return self.wait_until(started)

    def kill(self, attempt: int, rng: random.Random) -> None:
        ranks = self.ranks(attempt)
        if self.log.read_text().count("fnpar: Restart") > attempt:
            sys.exit(f"A rank ended without being killed:\n{self.log.read_text()}")
        os.kill(rng.choice(ranks), signal.SIGKILL)

    def wait_for_step(self, attempt: int) -> None:
        def is_training() -> bool:
            attempts = self.log.read_text().split("fnpar: Restart")
            return len(attempts) > attempt and bool(STEP_LINE.search(attempts[attempt]))

        self.wait_until(is_training)

    def wait_for_standbys(self, attempt: int) -> None:
        def are_idle() -> bool:
            children = psutil.Process(self.launcher.pid).children()
            standbys = [child for child in children if child.pid not in self.ranks(attempt)]
            with contextlib.suppress(psutil.Error):
                before = [standby.cpu_times() for standby in standbys]
                time.sleep(0.3)
                idle = before == [standby.cpu_times() for standby in standbys]
                return idle and len(standbys) == self.processes
            return False

        self.wait_until(are_idle)

    def steps(self) -> int:
        return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")

    def saved(self) -> list[str]:
        return os.listdir(self.folder / "checkpoints")

    def programs(self) -> set[Path]:
        return set(self.cache.glob("*/*"))

    def outcome(self) -> tuple[str, list[tuple[int, float]]]:
        if self.launcher.wait():
            sys.exit(f"The job failed:\n{self.log.read_text()}")
        records = list(map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines()))
        summary = json.loads((self.folder / "summary.json").read_text())
        return summary["params_sha256"], [(record["step"], record["loss"]) for record in records]


def time_restarts(folder: Path, processes: int, args: argparse.Namespace) -> int:
    rng, began, seconds = random.Random(args.seed), time.monotonic(), []
    with contextlib.closing(Run(folder / "run", processes, steps=ENDLESS, every=20)) as run:
        run.wait_for_step(0)
        first = time.monotonic() - began
        run.wait_until(lambda: any(map(str.isdecimal, run.saved())))
        run.wait_for_standbys(0)
        programs = run.programs()
        for attempt in range(args.kills or 5):
            run.wait_for_standbys(attempt)
            run.kill(attempt, rng)
            killed = time.monotonic()
            run.wait_for_step(attempt + 1)
            seconds.append(time.monotonic() - killed)
        compiled = len(run.programs() - programs)
    median = statistics.median(seconds)
    print(
        f"{processes} processes: a first start takes {first:.1f} s, and a restart {median:.2f} s "
        f"(median of {len(seconds)}, at most {max(seconds):.2f}), which is {median / first:.2f} of "
        f"it. Programs compiled in restarts: {compiled}",
        flush=True,
    )
    return 0


def kill_at_random(run: Run, moments: Path, args: argparse.Namespace) -> None:
    """Appends each kill's moment to a file, until that has enough."""
    attempt, startup = 0, 5.0
    while (done := len(moments.read_text().split())) < (args.kills or 100):
        rng = random.Random(f"{args.seed} {done}")
        moment = rng.choice(["starting", "training", "saving"])
        run.ranks(attempt)
        began = time.monotonic()
        if moment == "starting":
            then = began + rng.uniform(0, startup)
            run.wait_until(lambda then=then: time.monotonic() > then)
        else:
            run.wait_for_step(attempt)
            startup = time.monotonic() - began
            target = run.steps() + rng.randrange(5, 15)
            run.wait_until(lambda target=target: run.steps() >= target, 0.005)
        if moment == "saving":
            run.wait_until(lambda: not all(map(str.isdecimal, run.saved())), 0.002)
            time.sleep(rng.uniform(0, 0.02))
        run.kill(attempt, rng)
        attempt += 1
        with moments.open("a") as file:
            print(moment, file=file)


def compare_bits(folder: Path, processes: int, args: argparse.Namespace) -> int:
    (moments := folder / "kills.txt").touch()
    until = time.monotonic() + args.seconds
    run = Run(folder / "run", processes, steps=ENDLESS, every=5, until=until)
    try:
        kill_at_random(run, moments, args)
    except TimeoutError:
        print(f"{len(moments.read_text().split())} kills so far.")
        return 3
    finally:
        run.close()
    steps, outcomes = run.steps() + 10, []
    for name, every in ("run", 5), ("calm", ENDLESS):
        with contextlib.closing(Run(folder / name, processes, steps=steps, every=every)) as last:
            outcomes.append(last.outcome())
    counts = dict(collections.Counter(moments.read_text().split()))
    verdict = "equal" if outcomes[0] == outcomes[1] else "DIFFER FROM"
    print(
        f"{processes} processes, {steps} steps, kills {counts}: the parameters and losses "
        f"{verdict} those of the undisturbed run."
    )
    return int(outcomes[0] != outcomes[1])


def main() -> int:
    studies = {"restarts": (time_restarts, [2, 4]), "bits": (compare_bits, [2])}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--processes", type=int, nargs="+")
    parser.add_argument("--kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to work (default: a temporary folder)")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    args = parser.parse_args()
    study, sizes = studies[args.study]
    codes = []
    with tempfile.TemporaryDirectory() as temporary:
        for processes in args.processes or sizes:
            folder = Path(args.folder or temporary, str(processes)).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            codes.append(study(folder, processes, args))
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())
