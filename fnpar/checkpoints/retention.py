"""Which steps to keep. A run deletes only steps that it wrote, and none that it marked to keep."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
import secrets
from collections.abc import Mapping

from fnpar._checks import is_number
from fnpar._errors import UsageError
from fnpar.checkpoints import manifest, paths
from fnpar.checkpoints.manifest import Damage, Manifest
from fnpar.checkpoints.store import Store

_LAUNCH = secrets.token_hex(8)  # Tells this process's steps from those of any other.
_EVERY, _BEST = "every", "best"


class Unset(int):
    """The default of `keep_last`, which gives way to what the run has used so far."""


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
        """The best step of the folder's newest run. Without a metric, the one that it marked."""
        steps = History(store).steps()
        if not steps:
            return None
        newest = steps[max(steps)]
        if self.keep_best is not None:
            return self.best_of(steps, newest.run)
        marked = [ranked[0] for why, ranked in newest.kept.items() if why.startswith(_BEST)]
        return max((step for step in marked if step in steps), default=None)

    def best_of(self, steps: Mapping[int, Manifest], run: str | None) -> int | None:
        """The earliest step with the best value of the metric, if any step has the metric."""
        values = {
            step: about.metrics[self.keep_best]
            for step, about in sorted(steps.items())
            if self.keep_best in about.metrics and about.run in (run, None)
        }
        choose = min if self.best_mode == "min" else max
        return choose(values, key=values.__getitem__, default=None)


class History:
    """The steps in a folder as its one writer sees them, which reads each manifest once."""

    def __init__(self, store: Store, *, restored: bool = False) -> None:
        self._store, self._restored = store, restored
        self._known: dict[int, Manifest] = {}

    def steps(self) -> dict[int, Manifest]:
        """Those with a sound manifest, oldest first, without their long lists."""
        for step in (present := self._store.candidates()):
            if step not in self._known:
                with contextlib.suppress(Damage):
                    self._known[step] = Manifest.read(self._store.folder(step)).brief()
        self._known = {step: self._known[step] for step in present if step in self._known}
        return self._known

    def marked(self, about: Manifest, retention: Retention) -> Manifest:
        """A new step's manifest, with its run and all that the run keeps from now on."""
        steps = self.steps()
        about = dataclasses.replace(about, run=secrets.token_hex(8), launch=_LAUNCH)
        keep_last, kept = retention.keep_last, {}
        if (last := steps[max(steps)] if steps else None) and self._continues(last, about):
            about = dataclasses.replace(about, run=last.run)
            kept = {why: there for why in last.kept if (there := _among(last.kept[why], steps))}
            if isinstance(keep_last, Unset):
                keep_last = last.keep_last
        steps = steps | {about.step: about}
        if every := retention.keep_every:
            due = (step for step in steps if step % every == 0)
            kept[_EVERY] = sorted({*kept.get(_EVERY, ()), *due})
        if (best := retention.best_of(steps, about.run)) is not None:
            kept[f"{_BEST} {retention.best_mode} {retention.keep_best}"] = [best]
        return dataclasses.replace(about, keep_last=keep_last and int(keep_last), kept=kept)

    def thin(self, newest: Manifest) -> None:
        """Deletes the steps that `newest`, which is now committed, does not keep."""
        self._known[newest.step] = newest.brief()
        if newest.keep_last is None:
            return
        kept = {step for steps in newest.kept.values() for step in steps}
        own = [step for step, about in self.steps().items() if about.run == newest.run]
        for step in own[: -newest.keep_last]:
            if step not in kept and self._holds_nothing_else(step):
                self._store.delete(step)

    def _continues(self, last: Manifest, about: Manifest) -> bool:
        """Format 1 names no run and does not say why a step was kept, so its steps all stay."""
        same = last.launch == _LAUNCH and last.model == about.model
        return last.run is not None and (self._restored or same)

    def _holds_nothing_else(self, step: int) -> bool:
        """A step that is a symbolic link, or has one that leads nowhere, is the user's doing."""
        if os.path.islink(folder := self._store.folder(step)):
            return False
        with contextlib.suppress(Damage, FileNotFoundError):
            own = {manifest.FILE, *Manifest.read(folder).files}
            return all(name in own or size is None for name, size in paths.entries(folder))
        return False


def _among(steps: list[int], present: Mapping[int, Manifest]) -> list[int]:
    return [step for step in steps if step in present]
