"""What a user says of how the batch is to grow."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from fnpar._checks import is_number, positive_int, step_count, whole_number
from fnpar._errors import UsageError
from fnpar.step import nearest_multiples


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchGrowth:
    """Has `fit` grow the batch, by trial or by a schedule, and so exchange less often.

    A step keeps its examples. Each replica averages the gradients of k steps by itself, and the
    last of them makes the one exchange and update. So `steps`, all intervals and Optax's schedules
    go on measuring examples, and nothing is compiled again. The steps of an unfinished batch wait
    in the state, for a longer run to use.

    The update is multiplied by k where it is proportional to the gradient, as SGD's is, and by the
    square root of k elsewhere, as for Adam. Adasum and AdaScale add their gain to that. Weight
    decay is multiplied by k, but only follows the update where that depends on the weights in other
    ways too, as in LAMB and Adafactor. A momentum, a period, an outer optimizer and a rule's
    warm-up count updates. Sparse tables are still updated at every step.

    A trial, as in CNTK, takes the coming steps at twice the batch, and is then undone. The run
    takes them again, and doubles its batch unless the trial did worse in their second half. Trials
    wait for the end of a warm-up and for step 240, last up to 500 steps, and never take more than
    5% of the examples so far. After a doubling, the next waits until the examples over the learning
    rate are four times as many. A trial cannot see harm that takes longer than itself to show.

    Each replica holds one more gradient, in checkpoints too, and the exchange no longer overlaps
    the backward pass. During a trial, a copy of the state waits in the host's memory, and so do
    all the trial's batches if they come from an iterable.

    Attributes:
        up_to: Grow by trial, to at most this many times the examples of a step.
        schedule: In place of `up_to`: pairs of the examples seen and the batch size from then on.
            Both count all replicas, and each size must be a multiple of a step's examples.
        metric: The step's metric that trials compare. Lower must be better.
        tolerance: The share by which a trial may be worse, beyond the noise of the comparison.
    """

    up_to: int | None = None
    schedule: Sequence[Sequence[int]] | None = None
    metric: str = "loss"
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        if (self.up_to is None) == (self.schedule is None):
            raise UsageError("Say how the batch grows with either up_to or schedule, and not both.")
        if self.up_to is not None:
            step_count("up_to", self.up_to, least=1)
        else:
            object.__setattr__(self, "schedule", _checked(self.schedule))
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f"metric is {self.metric!r}; use a name that the step returns.")
        if not is_number(self.tolerance) or not 0 <= self.tolerance < math.inf:
            raise UsageError(f"tolerance is {self.tolerance!r}; use a finite number from 0 up.")


def scheduled_lengths(options: BatchGrowth, rows: int) -> list[tuple[int, int]]:
    """The schedule in steps to an update, if a step has `rows` examples."""
    for _, size in options.schedule or ():
        step_count("The steps in a batch of the schedule", size // rows)
        if size % rows:
            raise UsageError(
                f"The schedule has a batch of {size}, which is not made of whole steps of {rows} "
                f"examples; use {nearest_multiples(size, rows)}, or another batch for a step."
            )
    return [(0, 1), *((examples, size // rows) for examples, size in options.schedule or ())]


def _checked(schedule: object) -> tuple[tuple[int, int], ...]:
    def is_list(x: object) -> bool:
        return isinstance(x, list | tuple) and len(x) > 0

    items: Sequence[Sequence[int]] = schedule  # type: ignore[assignment]
    if not (is_list(items) and all(is_list(x) and len(x) == 2 for x in items)):
        raise UsageError(
            f"schedule is {schedule!r}; use pairs of the examples seen and the batch size, such as "
            "[[50000, 512], [200000, 1024]]."
        )
    pairs = tuple(
        (whole_number("The schedule's examples", seen), positive_int("The schedule's size", size))
        for seen, size in items
    )
    for (before, _), (seen, _) in itertools.pairwise(pairs):
        if seen <= before:
            raise UsageError(f"The schedule has {seen} examples after {before}; list them rising.")
    return pairs
