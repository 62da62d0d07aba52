"""How far a run has come, as its checkpoints record it."""

from __future__ import annotations

import dataclasses
import fractions
from typing import Any

from fnpar import _formats
from fnpar._checks import MOST_STEPS
from fnpar._errors import UsageError


@dataclasses.dataclass
class Position:
    """Steps taken, examples consumed, and seconds spent on them.

    The examples are not derived from the step, since the batch size may have changed on the way.
    """

    step: int
    examples: int
    seconds: float = 0.0
    earlier: int = 0  # Those of the examples that came from other data, before the present.
    listed: bool = False  # The order is that of format 1, which lists an epoch of any size.

    @property
    def in_data(self) -> int:
        return self.examples - self.earlier

    def to_record(self) -> dict[str, Any]:
        return {"step": self.step, "examples": self.examples, "seconds": self.seconds}

    def to_extra(self, epoch_size: int | None, **more: Any) -> dict[str, Any]:
        """A checkpoint's `extra`. An iterable has no `epoch_size`."""
        own = {"format": _formats.POSITION, "epoch_size": epoch_size, **dataclasses.asdict(self)}
        return {"fit": own | more}

    @classmethod
    def from_extra(cls, extra: Any) -> Position | None:
        """The position in a checkpoint's `extra`, or None if `fit` did not write that."""
        if not isinstance(extra, dict) or "fit" not in extra:
            return None
        saved = extra["fit"]
        _formats.require_known("The checkpoint's data position", saved["format"], _formats.POSITION)
        later = saved.get("earlier", 0), saved.get("listed", True)
        return cls(saved["step"], saved["examples"], saved["seconds"], *later)

    def last_step(
        self, *, steps: int | None, epochs: float | None, epoch_size: int, batch_size: int
    ) -> int:
        """The step at which a run of `steps`, or else of the whole batches in `epochs`, ends."""
        if steps is None:
            # Through its decimal form, so that 0.29 epochs of 100 examples are 29 and not 28.
            examples = int(fractions.Fraction(str(epochs)) * epoch_size)
            last = self.step + (examples - self.in_data) // batch_size
        else:
            last = steps
        if last < self.step:
            asked = f"epochs={epochs}" if steps is None else f"steps={steps}"
            raise UsageError(
                f"The run is already at step {self.step} ({self.in_data / epoch_size:.4g} "
                f"epochs), beyond {asked}; ask for at least that, or start in a new folder."
            )
        if last > MOST_STEPS:
            raise UsageError(
                f"{epochs:g} epochs take more than {MOST_STEPS:,} steps, which is as far as a "
                "state counts; use fewer."
            )
        if last == 0:
            raise UsageError(
                f"{epochs} epochs of {epoch_size} examples do not fill one batch of {batch_size}; "
                "use more epochs, fewer replicas or a smaller batch."
            )
        return last
