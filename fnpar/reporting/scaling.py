"""How each strategy's final score depends on the number of replicas."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from fnpar.reporting import files, numbers
from fnpar.reporting.plots import CROSS, Chart, Pen, Plot
from fnpar.reporting.runs import Run
from fnpar.reporting.settings import RATE, REPLICAS, Setting, grouped, labels

_WHISKER = {"marker": "_", "linestyle": "-", "linewidth": 1.2}


@dataclasses.dataclass(frozen=True)
class Point:
    """The scores of the seeds that finished, and how many more diverged."""

    replicas: int
    values: Sequence[float]
    diverged: int = 0
    rate: float | None = None

    @property
    def mean(self) -> float:
        return math.fsum(self.values) / len(self.values) if self.values else math.nan


@dataclasses.dataclass(frozen=True)
class Series(Pen):
    points: Sequence[Point]


def choose_metric(settings: Sequence[Setting]) -> str:
    """A recommender is judged by its AUC, since most of its examples are often of one class."""
    runs = [run for setting in settings for run in setting.runs if run.ended]
    if runs and all("auc" in run.evaluation and "tables.width" in run.config for run in runs):
        return "auc"
    return "accuracy" if any("accuracy" in run.evaluation for run in runs) else "loss"


def find_series(settings: Sequence[Setting], metric: str) -> list[Series]:
    """A line for each strategy; for one tried at several rates, its best rate and its lowest.

    A rate at which seeds diverged is the best only if more did at every other.
    """
    strategies = grouped(settings, lambda setting: setting.apart_from(REPLICAS, RATE))
    names = labels([dict(strategy) for strategy in strategies])
    sign = -1 if metric == "loss" else 1
    series = []
    for index, (name, members) in enumerate(zip(names, strategies.values(), strict=True)):
        traits = members[0].traits
        name = name or traits.get("strategy") or traits.get("strategy.name") or members[0].label
        runs = [run for setting in members for run in setting.runs if run.count("replicas")]
        points = [
            point
            for (replicas, rate), seeds in grouped(runs, _place).items()
            if (point := _point(replicas, rate, seeds, metric)).values or point.diverged
        ]
        tried = list(grouped(points, lambda point: point.replicas).values())
        if len(points) > len(tried):
            best = [max(rates, key=lambda point: _merit(point, sign)) for rates in tried]
            lowest = [min(rates, key=lambda point: point.rate or 0) for rates in tried]
            series.append(Series(f"{name}, best rate", index, best))
            series.append(Series(f"{name}, lowest rate", index, lowest, dashed=True))
        elif points:
            series.append(Series(name, index, points))
    return series


def charts(settings: Sequence[Setting]) -> Iterator[tuple[str, Chart]]:
    """A metric's name and its chart, for each comparison and for the other runs together."""
    groups = grouped(settings, lambda setting: setting.traits.get("comparison"))
    for comparison, members in groups.items():
        metric = choose_metric(members)
        series = find_series(members, metric)
        worthwhile = comparison or any(len(line.points) > 1 for line in series)
        if worthwhile and any(point.values for line in series for point in line.points):
            title = f"Final validation {numbers.metric(metric)}" + (
                f": {comparison}" if comparison else ""
            )
            yield metric, Chart(title, series, functools.partial(draw, series, metric))


def draw(series: Sequence[Series], metric: str, plot: Plot) -> None:
    """Lines through the means, with a whisker from the worst seed to the best."""
    points = [point for line in series for point in line.points]
    plot.vertical([value for point in points for value in point.values], metric, intervals=7)
    plot.by_replicas([point.replicas for point in points])
    worst = plot.axes.get_ylim()[metric == "loss"]
    for line in series[::-1]:
        points, tips = sorted(line.points, key=lambda point: point.replicas), {}
        for index, point in enumerate(points):
            x, where = point.replicas, f"{line.label}, {numbers.counted(point.replicas, 'replica')}"
            if point.diverged:
                tip = f"{where}: {numbers.counted(point.diverged, 'seed')} diverged"
                plot.signs(line, [x], worst, tip, CROSS)
            if len(point.values) > 1:
                ends = min(point.values), max(point.values)
                plot.line(line, [x, x], ends, {0: where, 1: where}, **_WHISKER)
            if point.values:
                tips[index] = f"{where}: {plot.value(point.mean)}"
        plot.line(line, [p.replicas for p in points], [p.mean for p in points], tips, linewidth=2)


def _place(run: Run) -> tuple[int, float | None]:
    rate = files.number(run.entry.learning_rate if run.entry else run.config.get(RATE))
    return run.count("replicas") or 1, rate if math.isfinite(rate) else None


def _point(replicas: int, rate: float | None, runs: Sequence[Run], metric: str) -> Point:
    scores = [run.evaluation.get(metric, math.nan) for run in runs if run.ended]
    diverged = sum(run.status == "diverged" for run in runs)
    return Point(replicas, list(filter(math.isfinite, scores)), diverged, rate)


def _merit(point: Point, sign: int) -> tuple[float, float]:
    survived = len(point.values) / (len(point.values) + point.diverged)
    return survived, sign * point.mean if point.values else 0
