"""What the loop asks of the source of its batches."""

from __future__ import annotations

import abc
from collections.abc import Generator
from typing import Any

from fnpar._trees import PyTree

OTHER_DATA = (
    "Resume with the same data, start in a new folder, or pass new_data=True (--new-data) to go on "
    "with this data."
)


class Feed(abc.ABC):
    """The batches of a run, from its position on. All processes make the same calls."""

    last: int | None  # The step at which the run is to end, if that is known.
    epoch_size: int | None = None  # The number of examples, unless they come from an iterable.
    shapes: PyTree = None  # Those of the first global batch, if `more` has said that there is one.

    @abc.abstractmethod
    def more(self) -> bool:
        """Whether there is another batch to take."""

    @abc.abstractmethod
    def take(self) -> PyTree:
        """The next global batch."""

    @abc.abstractmethod
    def ahead(self, count: int) -> Generator[PyTree, None, None] | None:
        """The next `count` batches, which `take` will still give; or None if there are fewer."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops reading."""

    def place(self) -> dict[str, Any] | None:
        """What a checkpoint needs, besides the position, to go on after the batch last taken."""
        return None

    def conclude(self) -> None:  # noqa: B027
        """Reports on the data, after its last batch."""
