"""What the page's tables say of runs."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from fnpar.reporting import numbers
from fnpar.reporting.numbers import MISSING
from fnpar.reporting.runs import Run

_MOST_SCORES = 4


def score_names(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.evaluation if name != "examples")
    return sorted(names, key=lambda name: (name != "accuracy", name != "loss"))[:_MOST_SCORES]


def score(name: str, values: Sequence[float]) -> list[str]:
    """The mean, and the range if there is one."""
    finite = list(filter(math.isfinite, values))
    if not finite:
        return ["not finite" if values else MISSING]
    percent = numbers.is_fraction(name, min(finite), max(finite))
    spell = "{:.2%}".format if percent else numbers.plain
    spread = f"{spell(min(finite)).rstrip('%')} to {spell(max(finite))}"
    return [spell(statistics.fmean(finite)), *([spread] if finite[1:] else [])]


def final_score(name: str, seeds: Sequence[Run]) -> list[str]:
    """A single run's best checkpoint is the one that is exported, so its score shows too."""
    runs = _furthest(seeds)
    lines = score(name, [run.evaluation[name] for run in runs if name in run.evaluation])
    if len(runs) == 1 and runs[0].best and name in runs[0].best[1]:
        step, scores = runs[0].best
        lines += [f"kept: {score(name, [scores[name]])[0]}", f"at step {step:,}"]
    return lines


def figures(seeds: Sequence[Run]) -> dict[str, str]:
    """The summary's other cells, by their column's heading."""

    def distinct(name: str) -> str:
        counts = sorted({count for run in seeds if (count := run.count(name))})
        return ", ".join(f"{count:,}" for count in counts) or MISSING

    def mean(values: Iterable[float], spell: Callable[[float], str]) -> str:
        finite = list(filter(math.isfinite, values))
        return spell(statistics.fmean(finite)) if finite else MISSING

    runs = _furthest(seeds)
    return {
        "Replicas": distinct("replicas"),
        "Devices": distinct("devices"),
        "Steps": mean((run.last_step for run in runs), "{:,.0f}".format),
        "Examples": mean((run.total("examples") for run in runs), numbers.plain),
        "Time": mean((run.total("seconds") for run in runs), numbers.duration),
        "Examples/s": mean((run.throughput for run in runs), lambda x: numbers.plain(x, 3)),
        "Sent per device": mean((run.total("bytes") for run in runs), numbers.size),
    }


def restarts(run: Run) -> Iterator[str]:
    """The step that each resumed from, with what changed."""
    for before, start in itertools.pairwise(run.starts):
        changes = [
            f"{name} {before.get(name)} \u2192 {start.get(name)}"
            for name in ("replicas", "devices", "processes")
            if before.get(name) != start.get(name)
        ]
        yield f"{start['step']:,}" + (f" ({', '.join(changes)})" if changes else "")


def out_of_line(run: Run) -> list[tuple[int, list[int]]]:
    """Each replica that was an outlier, with the steps at which it was."""
    flagged = sorted(set().union(*run.outliers.values()))
    return [(x, [step for step, found in run.outliers.items() if x in found]) for x in flagged]


def places(steps: Iterable[int], end: int, width: int) -> list[int]:
    """The pixels of a timeline that the steps fall on."""
    return sorted({round(width * min(step / end, 1)) for step in steps})


def seeds(runs: Sequence[Run]) -> str:
    found = (str(run.config["run.seed"]) for run in runs if "run.seed" in run.config)
    return ", ".join(dict.fromkeys(found))


def _furthest(seeds: Sequence[Run]) -> list[Run]:
    """A setting's figures are those of the seeds that reached the end, if any did."""
    return [run for run in seeds if run.ended] or [run for run in seeds if run.steps.size]
