"""What ranks and launchers tell the user."""

import contextlib
import os
from collections.abc import Iterable

_MOST_NAMED = 8


def say(message: str) -> None:
    """Writes a line to standard error. Takes no lock, so it is safe in a signal handler."""
    with contextlib.suppress(OSError):  # A closed terminal must not keep a job from saving.
        os.write(2, f"fnpar: {message}\n".encode(errors="replace"))


def name_ranks(ranks: Iterable[int]) -> str:
    """Words such as "rank 3" or "ranks 0, 2", cut short for a large job."""
    return _name_all("rank", ranks)


def name_nodes(nodes: Iterable[int]) -> str:
    return _name_all("node", nodes)


def _name_all(kind: str, numbers: Iterable[int]) -> str:
    names = [str(number) for number in sorted(set(numbers))]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{kind}{'s' if len(names) > 1 else ''} {', '.join(names[:_MOST_NAMED])}{more}"
