"""Orthogonality by layer and step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fnpar.reporting import canvas, numbers
from fnpar.reporting.plots import Plot
from fnpar.reporting.runs import Column, Run
from fnpar.reporting.settings import Setting, natural
from fnpar.reporting.thinning import means

_CELLS = 200_000  # In all maps together, which bounds the page's size.
_ROWS_IN_A_PART = 56
_PIXELS = 720


def mean_over_layers(run: Run) -> Column | None:
    if not run.orthogonality:
        return None
    steps, values = np.concatenate(list(run.orthogonality.values()), axis=1)
    finite = np.isfinite(values)
    distinct, bins = np.unique(steps[finite], return_inverse=True)
    return distinct, means(bins, values[finite])


def heat_maps(settings: Sequence[Setting]) -> list[HeatMap]:
    logged = {s: {name for run in s.runs for name in run.orthogonality} for s in settings}
    columns = int(np.clip(_CELLS // sum(map(len, logged.values())), 6, 60))
    return [HeatMap(s, sorted(names, key=natural), columns) for s, names in logged.items() if names]


class HeatMap:
    """A row for each layer of a setting, with its seeds averaged."""

    def __init__(self, setting: Setting, names: list[str], columns: int) -> None:
        self.label, self.names = setting.label, names
        logs = [run.orthogonality for run in setting.runs]
        points = [np.concatenate([log[n] for log in logs if n in log], axis=1) for n in names]
        distinct = np.unique(np.concatenate([steps for steps, _ in points]))
        columns = min(columns, len(distinct))
        self._cells = np.empty((len(names), columns))
        for row, (steps, values) in zip(self._cells, points, strict=True):
            bins = np.digitize(steps, distinct, right=True) * columns // len(distinct)
            row[:] = means(bins, values, columns)
        # A column reaches from the step before its first measurement to its last.
        self._ends = distinct[(np.arange(1, columns + 1) * len(distinct) - 1) // columns]
        self.low = 1 / max(max(run.count("replicas") or 0 for run in setting.runs) or 64, 2)
        self.key = canvas.heat_map(np.geomspace(self.low, 1, 128)[None], self.low)

    def parts(self) -> Iterator[tuple[list[str], str, list[str]]]:
        """The names, the image and the last values of each part, which are set side by side."""
        columns = np.searchsorted(self._ends, (np.arange(_PIXELS) + 0.5) / _PIXELS * self._ends[-1])
        count = math.ceil(len(self.names) / _ROWS_IN_A_PART)
        for rows in np.array_split(np.arange(len(self.names)), count):
            cells = self._cells[rows]
            lasts = [f"{x:.2f}" if abs(x) < 100 else numbers.MISSING for x in cells[:, -1]]
            yield [self.names[i] for i in rows], canvas.heat_map(cells[:, columns], self.low), lasts

    def draw_axis(self, plot: Plot) -> None:
        plot.from_zero(self._ends[-1], "Step", numbers.tick, intervals=4)
