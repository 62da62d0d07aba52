"""Making sure that ranks hold the same facts.

Every rank must make these calls in the same order, from one thread. Each is also a barrier.
"""

import collections
from collections.abc import Callable
from typing import Any

from fnpar._errors import UsageError
from fnpar.cluster import watchdog
from fnpar.cluster.console import name_ranks
from fnpar.cluster.job import Job
from fnpar.cluster.session import session

_SHOWN = 6
_WIDTH = 120


def require_same(facts: dict[str, str]) -> None:
    """Raises a `UsageError` on every rank unless all were given equal facts."""
    if difference := _meet(facts, describe_difference):
        raise UsageError(difference)


def broadcast(value: Any) -> Any:
    """Returns process 0's `value`, which must be JSON, on every process."""
    return _meet(value, lambda values: values[0])


def gather(value: Any) -> list[Any]:
    """Returns every process's `value`, which must be JSON, in order of `jax.process_index()`."""
    return _meet(value, list)


def describe_difference(facts: list[dict[str, str]]) -> str | None:
    """Names the ranks that differ from the majority, or from rank 0 in a tie, and in what."""
    lines = []
    for key in dict.fromkeys(key for own in facts for key in own):
        holders = collections.defaultdict(list)
        for rank, own in enumerate(facts):
            holders[own.get(key, "(not set)")].append(rank)
        usual = max(holders, key=lambda value: len(holders[value]))
        lines += [
            f"{key} is {_brief(value)} on {name_ranks(ranks)}, "
            f"but {_brief(usual)} on {name_ranks(holders[usual])}"
            for value, ranks in holders.items()
            if value != usual
        ]
    if not lines:
        return None
    more = f"; and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return (
        f"The ranks differ: {'; '.join(lines[:_SHOWN])}{more}. "
        "Start every rank with the same software, program, config and seed."
    )


def _brief(value: str) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def _meet(value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
    import jax

    from fnpar import _compat

    if not jax.distributed.is_initialized():
        return reduce([value])
    if session.meetings is None:
        _compat.leave_out_source_lines()  # Also in a job that did not start with `fnpar.init`.
        # A TPU numbers its processes by their place in the slice, whatever their ranks.
        client = _compat.coordinator_client()
        session.meetings = Job(client, jax.process_index(), jax.process_count())
    with watchdog.meeting():
        return session.meetings.gather("meet", value, reduce)
