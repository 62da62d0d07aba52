"""The charts of a value over the course of training."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fnpar.reporting import numbers
from fnpar.reporting.plots import CROSS, PEAK, Chart, Plot
from fnpar.reporting.runs import Column, Run
from fnpar.reporting.settings import Member, Panel
from fnpar.reporting.thinning import Curve, thin

Pick = Callable[[Run], Column | None]

AXES = {"step": "Step", "examples": "Examples", "seconds": "Time", "bytes": "Bytes sent"}
_POINTS = 240
_MARKED_UP_TO = 16
_WINDOWS = 40
_HEADROOM = 100  # A loss of more times the first is off the scale, lest it flatten all others.


def metrics(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """The split and the name of each metric that was logged: loss and accuracy first."""
    splits = ("training", "validation")
    first = [(split, name) for name in ("loss", "accuracy") for split in splits]
    found = [(split, name) for split in splits[::-1] for r in runs for name in getattr(r, split)]
    return list(dict.fromkeys([metric for metric in first if metric in found] + found))


def validated_once(runs: Sequence[Run]) -> bool:
    return {len(steps) for run in runs for steps, _ in run.validation.values()} == {1}


def training(panel: Panel, axis: str, metrics: Sequence[tuple[str, str]]) -> Iterator[Chart]:
    """A chart for each of the metrics that the panel has."""
    firsts = [run.training["loss"][1][0] for run in panel.runs if "loss" in run.training]
    ceiling = _HEADROOM * max((first for first in firsts if first > 0), default=math.inf)
    for split, name in metrics:
        columns = {run: getattr(run, split).get(name) for run in panel.runs}
        scale = {"metric": name, "ceiling": ceiling if name == "loss" else math.inf}
        yield from _chart(
            f"{split.title()} {numbers.metric(name)}", panel, columns.get, axis, **scale
        )


def over_training(
    panels: Sequence[Panel], title: str, pick: Pick, *, zero: bool = False
) -> Iterator[Chart]:
    """A chart for each panel that has the value."""
    for panel in panels:
        axis = common_axis([run for run in panel.runs if pick(run) is not None])
        heading = f"{title}: {panel.title}" if panel.title else title
        yield from _chart(heading, panel, pick, axis, zero=zero)


def noise_scale(run: Run) -> Column | None:
    return run.noise_scale


def batch_size(run: Run) -> Column | None:
    return run.batch_size


def throughput(run: Run) -> Column | None:
    """Examples a second, over windows long enough that the queue of steps does not show."""
    windows = min(_WINDOWS, (len(run.steps) - 1) // 16 or 1)
    if not math.isfinite(run.throughput):
        return None
    edges = np.linspace(0, len(run.steps) - 1, windows + 1).astype(int)
    examples, seconds = (np.diff(run.axes[axis][edges]) for axis in ("examples", "seconds"))
    timed = seconds > 1e-9
    return run.steps[edges[1:]][timed], examples[timed] / seconds[timed]


def common_axis(runs: Sequence[Run]) -> str:
    """Steps, unless they are of different sizes, which would crowd the larger into a corner."""
    if any(lack(run, "examples") for run in runs):
        return "step"
    sizes = {round(run.total("examples") / max(run.last_step, 1)) for run in runs}
    return "examples" if len(sizes) > 1 else "step"


def lack(run: Run, axis: str) -> str | None:
    """Why the run cannot be drawn along the axis, if it cannot."""
    if not np.isfinite(run.axes[axis]).all():
        return f"did not record the {AXES[axis].lower()}"
    if axis == "bytes" and run.total(axis) == 0:
        return "sent 0 bytes: replicas that share a single device need no exchange"
    return None


def _chart(title: str, panel: Panel, pick: Pick, axis: str, **scale: Any) -> Iterator[Chart]:
    curves = {}
    for member in panel.members:
        points = [
            (column[0], np.interp(column[0], run.steps, run.axes[axis]), column[1])
            for run in member.setting.runs
            if (column := pick(run)) is not None and column[0].size and not lack(run, axis)
        ]
        if points:
            curves[member] = thin(points, _POINTS)
    if curves:
        yield Chart(title, list(curves), functools.partial(_draw, curves, axis, **scale))


def _draw(
    curves: dict[Member, Curve], axis: str, plot: Plot, ceiling: float = math.inf, **scale: Any
) -> None:
    values = np.concatenate([edge for curve in curves.values() for edge in (curve.low, curve.high)])
    shown = values[values <= ceiling].tolist()
    if shown and (values > ceiling).any():
        shown.append(min(ceiling, 2 * abs(max(shown))))
    plot.vertical(shown or values[np.isfinite(values)].tolist() or [0], **scale)
    end = max(curve.x[-1] for curve in curves.values())
    unit, length = numbers.time_unit(end) if axis == "seconds" else ("", 1)
    titles = AXES | {"seconds": f"Time, {unit}", "bytes": "Bytes sent by each device"}
    spell = numbers.size if axis == "bytes" else numbers.tick
    plot.from_zero(end / length, titles[axis], spell, whole=axis != "seconds")
    for member, curve in curves.items():
        _marks(plot, member, curve._replace(x=curve.x / length))


def _marks(plot: Plot, member: Member, curve: Curve) -> None:
    if (curve.high > curve.low).any():
        plot.band(member, curve.x, curve.low, curve.high)
    marked = np.flatnonzero(np.isfinite(curve.mean))
    if len(marked) > _MARKED_UP_TO:
        # The markers of dense lines are staggered, lest those of close lines cover each other.
        spread = marked[len(marked) * (member.colour + 1) // 27 :: len(marked) // 3 + 1]
        alone = np.setdiff1d(marked, [marked - 1, marked + 1])  # No stroke leads to these.
        marked = np.union1d(spread, alone)
    tips = {i: f"{member.label}: {plot.value(curve.mean[i])}" for i in marked.tolist()}
    plot.line(member, curve.x, curve.mean, tips)
    top, peak = plot.axes.get_ylim()[1], numbers.plain(np.fmax.reduce(curve.high))
    for flags, words, sign in (
        (curve.broken, "not finite", CROSS),
        (curve.high > top + 1e-6 * abs(top), f"up to {peak}", PEAK),
    ):
        onsets = curve.x[np.diff(flags.astype(int), prepend=0) > 0]
        plot.signs(member, onsets, top, f"{member.label}: {words}", sign)
