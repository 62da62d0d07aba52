"""Stopping when evaluations no longer improve, and keeping the best of them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal

from fnpar._checks import is_number
from fnpar._errors import UsageError
from fnpar.checkpoints import Retention
from fnpar.cluster import agreement


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Has `fit` end a run once a metric of its evaluations has stopped improving.

    `fit` then saves and returns the last state. The best is kept among the checkpoints:

    ```python
    best = checkpointer.restore(state, step=checkpointer.best_step()).for_evaluation()
    ```

    Attributes:
        metric: A name in the evaluation's result; in nested dicts, as in "validation/loss".
        patience: How many evaluations in a row without an improvement end the run.
        min_delta: An improvement must beat the last one by more than this. NaN and the infinities
            are never one.
        mode: Whether lower or higher values are better.
    """

    metric: str = "loss"
    _: dataclasses.KW_ONLY
    patience: int = 3
    min_delta: float = 0.0
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f"metric is {self.metric!r}; use a name that the evaluation returns.")
        if not is_number(self.patience, numbers.Integral) or self.patience < 1:
            raise UsageError(
                f"patience is {self.patience!r}; use a whole number of evaluations from 1 up."
            )
        if not is_number(self.min_delta, numbers.Real) or not 0 <= self.min_delta < math.inf:
            raise UsageError(f"min_delta is {self.min_delta!r}; use a finite number from 0 up.")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is {self.mode!r}; use 'min' or 'max'.")


@dataclasses.dataclass
class _Streak:
    """A metric's last improvement, and the evaluations since."""

    metric: str
    mode: str
    value: float | None = None
    step: int | None = None
    waited: int = 0

    def add(self, value: float, step: int, min_delta: float = 0.0) -> bool:
        sign = 1 if self.mode == "max" else -1
        gain = math.inf if self.value is None else sign * (value - self.value)
        if math.isfinite(value) and gain > min_delta:
            self.value, self.step, self.waited = value, step, 0
        else:
            self.waited += 1
        return not self.waited

    @classmethod
    def resumed(cls, metric: str, mode: str, saved: dict[str, Any] | None) -> _Streak:
        same = saved is not None and (saved["metric"], saved["mode"]) == (metric, mode)
        return cls(**saved) if saved and same else cls(metric, mode)


class Referee:
    """Judges a run's evaluations: which to save as the best so far, and when to stop."""

    def __init__(
        self,
        rule: EarlyStopping | None,
        kept: Retention | None,
        saved: Mapping[str, Any],
    ) -> None:
        self._rule = rule
        self._streak = rule and _Streak.resumed(rule.metric, rule.mode, saved.get("patience"))
        self._best = None
        if kept is None or kept.keep_best is None:
            return
        if rule and kept.keep_best == rule.metric and kept.best_mode != rule.mode:
            raise UsageError(
                f"Early stopping seeks the {rule.mode} of {rule.metric!r}, but the checkpointer "
                f"keeps its {kept.best_mode}; give mode and best_mode the same value."
            )
        self._best = _Streak.resumed(kept.keep_best, kept.best_mode, saved.get("best"))

    @property
    def out_of_patience(self) -> bool:
        return bool(self._rule and self._streak and self._streak.waited >= self._rule.patience)

    def renew_patience(self) -> None:
        """For new data, on which the earlier scores say nothing."""
        self._streak = self._rule and _Streak(self._rule.metric, self._rule.mode)

    def judge(self, values: Mapping[str, float], step: int, *, scheduled: bool) -> bool:
        """Takes in an evaluation, and tells whether it is the best so far. All processes call it.

        One that is not `scheduled`, and is there only because the run ends, tries no patience: a
        run that is extended later must stop where a longer one would have.
        """
        if not (self._rule or self._best):
            return False
        values = agreement.broadcast(values)  # Each process may have measured something else.
        if self._rule and self._streak:
            if self._rule.metric not in values:
                raise UsageError(
                    f"Early stopping watches {self._rule.metric!r}, but the numbers that the "
                    f"evaluation returns are {list(values)}; name one of those as its metric."
                )
            if scheduled:
                self._streak.add(values[self._rule.metric], step, self._rule.min_delta)
        if self._best is None:
            return False
        return self._best.add(values.get(self._best.metric, math.nan), step)

    def explain(self) -> str:
        streak = self._streak
        assert streak
        evaluations = f"{streak.waited} evaluation{'s' * (streak.waited != 1)}"
        if streak.value is None:
            return f"{streak.metric!r} was not finite in {evaluations}"
        return (
            f"{streak.metric!r} has not improved on {streak.value:.4g}, at step {streak.step}, "
            f"in {evaluations}"
        )

    def to_json(self) -> dict[str, Any]:
        streaks = {"patience": self._streak, "best": self._best}
        return {name: dataclasses.asdict(streak) for name, streak in streaks.items() if streak}
