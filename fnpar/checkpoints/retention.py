"""Which steps to keep."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers

from fnpar._checks import is_number
from fnpar._errors import UsageError
from fnpar.checkpoints.manifest import Damage, Manifest
from fnpar.checkpoints.store import Store


@dataclasses.dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_every: int | None
    keep_best: str | None
    best_mode: str

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every"):
            value = getattr(self, name)
            if value is not None and not (is_number(value, numbers.Integral) and value > 0):
                raise UsageError(f"{name} is {value!r}; use a whole number from 1 up, or None.")
        if not isinstance(self.keep_best, str | None):
            raise UsageError(f"keep_best is {self.keep_best!r}; use a metric's name, or None.")
        if self.best_mode not in ("min", "max"):
            raise UsageError(f"best_mode is {self.best_mode!r}; use 'min' or 'max'.")

    def best(self, store: Store) -> int | None:
        """The earliest step with the best value of the metric, if any step has the metric."""
        if self.keep_best is None:
            return None
        values = {}
        for step in store.steps():
            with contextlib.suppress(Damage, KeyError):
                values[step] = Manifest.read(store.folder(step)).metrics[self.keep_best]
        choose = min if self.best_mode == "min" else max
        return choose(values, key=values.__getitem__, default=None)

    def apply(self, store: Store) -> None:
        if self.keep_last is None:
            return
        best = self.best(store)
        for step in store.steps()[: -self.keep_last]:
            if step != best and not (self.keep_every and step % self.keep_every == 0):
                store.delete(step)
