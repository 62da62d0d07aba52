"""The order in which rows are moved and reduced. Plain arithmetic on sizes; no arrays.

A row is one replica's vector, or the result of a subtree of replicas. Adasum's tree has a subtree
for every aligned run of a power of two of rows, and for the ragged run at the very end, so only
those may be reduced before the rest have arrived.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

# A Gram matrix of n rows costs n / 2 multiplications a value, which outgrows the cost of reading
# the value at about 16. Where more rows are at hand, runs of 8 keep the first pass at memory speed.
MAX_ROWS = 16
RUN = 8


class Reduction(NamedTuple):
    """Turns each run of `rows` consecutive rows into one."""

    kind: Literal["mean", "adasum"]
    rows: int


class Stage(NamedTuple):
    """Groups of `devices` devices deal out their rows by columns, and reduce what they get."""

    devices: int
    reductions: tuple[Reduction, ...]


def plan(rows: int, devices: int, group_size: int = 1) -> tuple[Stage, ...]:
    """The stages that leave one row, from `rows` on each of `devices`.

    The first stage is local (`devices == 1`). Runs of `group_size` rows are averaged, and Adasum
    combines the averages.
    """
    stages = []
    dealt, to_average = 1, group_size
    while True:
        rows *= dealt
        devices //= dealt
        reductions = []
        if (run := math.gcd(rows, to_average)) > 1:
            reductions.append(Reduction("mean", run))
            rows, to_average = rows // run, to_average // run
        while to_average == 1 and (run := _adasum_run(rows, all_here=devices == 1)) > 1:
            reductions.append(Reduction("adasum", run))
            rows = -(-rows // run)
        stages.append(Stage(dealt, tuple(reductions)))
        if devices == 1:
            return tuple(stages)
        dealt = to_average if to_average > 1 else _next_group(rows, devices)


def _adasum_run(rows: int, *, all_here: bool) -> int:
    whole = rows if all_here else _power_of_two_in(rows)
    return whole if whole <= MAX_ROWS else RUN


def _next_group(rows: int, devices: int) -> int:
    even = _power_of_two_in(devices)
    if rows * devices <= MAX_ROWS or even == 1:
        return devices
    return min(even, MAX_ROWS)


def _power_of_two_in(count: int) -> int:
    return count & -count
