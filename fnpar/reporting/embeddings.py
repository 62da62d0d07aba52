"""What a run's keyed tables have found, admitted and evicted."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fnpar.reporting import curves, numbers
from fnpar.reporting.plots import Chart
from fnpar.reporting.runs import COUNTS, Column, Run
from fnpar.reporting.settings import Panel


def charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    """Of all tables together."""
    yield from curves.over_training(panels, "Share of hits", _share_of_hits)
    for count in ("admissions", "evictions"):
        pick = functools.partial(_total, count)
        yield from curves.over_training(panels, f"{count.title()} a step", pick, zero=True)


def totals(run: Run) -> Iterator[tuple[str, list[str]]]:
    """Each table's name, with its `COUNTS` over the run."""
    for name, columns in run.tables.items():
        sums = (np.nansum(columns[x][1]) if x in columns else None for x in COUNTS)
        yield name, [numbers.MISSING if x is None else f"{x:,.0f}" for x in sums]


def _total(count: str, run: Run) -> Column | None:
    columns = [table[count] for table in run.tables.values() if count in table]
    if not columns:
        return None
    steps, values = np.concatenate(columns, 1)
    steps, places = np.unique(steps, return_inverse=True)
    return steps, np.bincount(places, values)


def _share_of_hits(run: Run) -> Column | None:
    hits, misses = _total("hits", run), _total("misses", run)
    if hits is None or misses is None:
        return None
    asked = hits[1] + np.interp(hits[0], *misses)
    return hits[0][asked > 0], hits[1][asked > 0] / asked[asked > 0]
