"""How far a run has come, as its checkpoints record it."""

from __future__ import annotations

import dataclasses
import fractions
from typing import Any

from fnpar import _formats
from fnpar._errors import UsageError


@dataclasses.dataclass
class Position:
    """Steps taken, examples consumed, and seconds spent on them.

    The examples are not derived from the step, since the batch size may have changed on the way.
    """

    step: int
    examples: int
    seconds: float = 0.0

    def to_extra(self, epoch_size: int | None, **more: Any) -> dict[str, Any]:
        """A checkpoint's `extra`. An iterable has no `epoch_size`."""
        own = {"format": _formats.POSITION, "epoch_size": epoch_size, **dataclasses.asdict(self)}
        return {"fit": own | more}

    @classmethod
    def from_extra(cls, extra: Any, epoch_size: int | None) -> Position | None:
        """The position in a checkpoint's `extra`, or None if `fit` did not write that."""
        if not isinstance(extra, dict) or "fit" not in extra:
            return None
        saved = extra["fit"]
        _formats.require_known("The checkpoint's data position", saved["format"], _formats.POSITION)
        if saved["epoch_size"] != epoch_size:
            before = f"{saved['epoch_size']} examples" if saved["epoch_size"] else "an iterable"
            now = f"has {epoch_size} examples" if epoch_size else "is an iterable"
            raise UsageError(
                f"The checkpoint was trained on {before}, but the data now "
                f"{now}; resume with the same data, or start in a new folder."
            )
        return cls(saved["step"], saved["examples"], saved["seconds"])

    def last_step(
        self, *, steps: int | None, epochs: float | None, epoch_size: int, batch_size: int
    ) -> int:
        """The step at which a run of `steps`, or else of the whole batches in `epochs`, ends."""
        if steps is None:
            # Through its decimal form, so that 0.29 epochs of 100 examples are 29 and not 28.
            examples = int(fractions.Fraction(str(epochs)) * epoch_size)
            last = self.step + (examples - self.examples) // batch_size
        else:
            last = steps
        if last < self.step:
            asked = f"epochs={epochs}" if steps is None else f"steps={steps}"
            raise UsageError(
                f"The run is already at step {self.step} ({self.examples / epoch_size:.4g} "
                f"epochs), beyond {asked}; ask for at least that, or start in a new folder."
            )
        if last == 0:
            raise UsageError(
                f"{epochs} epochs of {epoch_size} examples do not fill one batch of {batch_size}; "
                "use more epochs, fewer replicas or a smaller batch."
            )
        return last
