"""The scales and marks that all charts share, on Matplotlib's axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.path import Path

from fnpar.reporting import numbers

# Okabe and Ito's palette, with a violet and a grey for its yellow and black, which each vanish on
# one of a light and a dark page. Each colour also has a marker of its own shape.
COLOURS = ("#0f7cc2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8257d6", "#85888c")
_MARKERS = "os^dvP><"
CROSS = {"marker": "x", "markersize": 10, "markeredgewidth": 2}
PEAK = {"marker": Path([(-4, -3), (0, 3), (4, -3)]), "markeredgewidth": 2, "fillstyle": "none"}

STYLE = {
    "lines.linewidth": 1.6,
    "lines.markeredgewidth": 1.4,
    "lines.markersize": 7,
    "lines.solid_capstyle": "round",
    "svg.hashsalt": "fnpar",  # The same runs give the same bytes.
}
_ROUND = (1, 2, 5, 10)


@dataclasses.dataclass(frozen=True)
class Pen:
    """A line's name and look. `colour` is an index into the palette, and picks the marker too."""

    label: str
    colour: int
    dashed: bool = dataclasses.field(default=False, kw_only=True)


class Chart(NamedTuple):
    title: str
    pens: Sequence[Pen]
    draw: Callable[[Plot], None]


class Plot:
    """Draws on axes, whose scales must be set first. What lies beyond them is put on the edge.

    `names` gives, by the id of each artist, the label of its line and its markers' tooltips. Those
    hold users' text, which Matplotlib never gets to interpret.
    """

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.names: dict[str, tuple[str, Sequence[str]]] = {}
        self._spell: Callable[[float], str] = numbers.tick

    def from_zero(
        self,
        end: float,
        title: str,
        spell: Callable[[float], str],
        whole: bool = True,
        intervals: int = 5,
    ) -> None:
        """A horizontal axis up to `end` itself, so that curves fill the chart's width."""
        self.axes.set(xscale="linear", xlim=(0, end if end > 1e-100 else 1), xlabel=title)
        self.axes.xaxis.set_major_locator(
            ticker.MaxNLocator(intervals, steps=_ROUND, integer=whole)
        )
        self.axes.xaxis.set_major_formatter(lambda x, _: spell(x))

    def by_replicas(self, counts: Sequence[int]) -> None:
        """A logarithmic horizontal axis, with a tick at each count that has room for one."""
        low, high = min(counts), max(counts)
        margin, ticks = max((high / low) ** 0.04, 1.05), [low]
        for count in sorted(counts):
            if count / ticks[-1] > margin**1.9:
                ticks.append(count)
        self.axes.set(xlim=(low / margin, high * margin), xscale="log", xlabel="Replicas")
        self.axes.xaxis.set_major_locator(ticker.FixedLocator(ticks))
        self.axes.xaxis.set_major_formatter(lambda x, _: numbers.tick(x))

    def vertical(
        self, values: Sequence[float], metric: str = "", *, zero: bool = False, intervals: int = 5
    ) -> None:
        """In percent for an accuracy, and logarithmic for values that span over a factor of 10."""
        low, high = min(values), max(values)
        least = min((value for value in values if value > 1e-100), default=math.inf)
        if fraction := numbers.is_fraction(metric, low, high):
            low = min(low, 0.99)  # Or a flat 100% would have ticks above it.
            self._spell = lambda y: f"{numbers.tick(100 * y)}%"
        locator: ticker.Locator
        if not (fraction or zero) and low >= 0 and high > 10 * least:
            self.axes.set(ylim=(least / 1.15, high * 1.15), yscale="log")
            factors = (1, 2, 5) if high < 200 * least else (1, 3) if high < 3000 * least else (1,)
            locator = ticker.LogLocator(subs=factors, numticks=8)
        else:
            low = min(low, 0) if zero else low
            if high - low <= 1e-6 * max(abs(high), 1e-100):
                margin = 0.01 * abs(high) if abs(high) > 1e-100 else 1
                low, high = low - margin * (low != 0), high + margin
            ticks = ticker.MaxNLocator(intervals, steps=_ROUND).tick_values(low, high)
            self.axes.set(yscale="linear", ylim=(ticks[0], ticks[-1]))
            locator = ticker.FixedLocator(ticks)
        self.axes.yaxis.set_major_locator(locator)
        self.axes.yaxis.set_major_formatter(lambda y, _: self._spell(y))

    def value(self, y: float) -> str:
        """For a tooltip, in the manner of the vertical axis."""
        return self._spell(float(f"{y:.4g}"))

    def line(self, pen: Pen, xs: Any, ys: Any, tips: dict[int, str], **style: Any) -> Artist:
        """A line that breaks at a NaN. The points whose indices are in `tips` get a marker."""
        look: dict[str, Any] = {
            "color": COLOURS[pen.colour % len(COLOURS)],
            "marker": _MARKERS[pen.colour % len(COLOURS)],
            "linestyle": "--" if pen.dashed else "-",
            "fillstyle": "none" if pen.dashed else "full",
        }
        line = Line2D(*self._inside(xs, ys).T, markevery=list(tips), **look | style)
        return self._add(line, pen, list(tips.values()))

    def signs(self, pen: Pen, xs: Any, y: float, tip: str, look: dict[str, Any]) -> None:
        if count := len(xs):
            self.line(pen, xs, [y] * count, dict.fromkeys(range(count), tip), linestyle="", **look)

    def band(self, pen: Pen, xs: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
        """Outlined, so that a spike too narrow to be filled is still seen."""
        ink = COLOURS[pen.colour]
        for part in np.ma.clump_unmasked(np.ma.masked_invalid(lows)):
            edge = [*self._inside(xs[part], lows[part]), *self._inside(xs[part], highs[part])[::-1]]
            self._add(Polygon(edge, facecolor=(ink, 0.13), edgecolor=(ink, 0.3), lw=0.7), pen, [])

    def _inside(self, xs: Any, ys: Any) -> np.ndarray:
        return np.clip(np.column_stack([xs, ys]), self.axes.viewLim.min, self.axes.viewLim.max)

    def _add(self, artist: Artist, pen: Pen, tips: Sequence[str]) -> Artist:
        gid = f"mark{len(self.names)}"
        self.names[gid] = pen.label, tips
        artist.set_gid(gid)
        artist.set_clip_on(False)
        return self.axes.add_artist(artist)
